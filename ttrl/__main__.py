from ttrl.commands.cli import main

main()
