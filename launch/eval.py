"""`accelerate launch launch/eval.py ...` is `ttrl eval ...` on the processes that accelerate starts."""

import sys

from ttrl.commands.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
