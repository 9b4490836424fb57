"""The same as `megatrain pretrain`, as a script for the deepspeed and torchrun launchers."""

import sys

from megatrain.cli.main import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
