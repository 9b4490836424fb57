"""Running the installed programs as a user would."""

import os
import subprocess
import sys
from pathlib import Path

from tests.ranks import ENVIRONMENT


def run_command(words, folder, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | ENVIRONMENT | {"PATH": path} | variables
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
