"""The same as `megatrain distill`, as a script for the deepspeed and torchrun launchers."""

import sys

from megatrain.cli.main import main

if __name__ == "__main__":
    main(["distill", *sys.argv[1:]])
