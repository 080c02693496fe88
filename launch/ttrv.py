"""`accelerate launch launch/ttrv.py ...` is `ttrl train ...` on the processes that accelerate starts."""

import sys

from ttrl.commands.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
