"""Convert checkpoints in and out: the same as `megatrain export`, `import`, `average` and `inspect`.

python tools/convert_checkpoint.py export runs/example exported --dtype bf16
python tools/convert_checkpoint.py import trainer/checkpoint-500 imported --model.path MODEL
python tools/convert_checkpoint.py average STEP_FOLDER STEP_FOLDER averaged
python tools/convert_checkpoint.py inspect runs/example --verify
"""

import argparse
import sys

from megatrain.cli.main import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["export", "import", "average", "inspect"])
    parser.parse_args(sys.argv[1:2])
    main()
