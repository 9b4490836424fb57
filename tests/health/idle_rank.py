"""A rank that only watches for a reason to stop, writes it down, and then "saves" for so many seconds.

It imports no PyTorch, which makes it cheap to start under a real launcher.
"""

import os
import sys
import time
from pathlib import Path

from megatrain.health.stopping import StopWatcher

if __name__ == "__main__":
    folder, saving_s, rank = Path(sys.argv[-2]), float(sys.argv[-1]), os.environ["RANK"]
    watcher = StopWatcher(None, None)
    with watcher.catching_signals():
        watcher.stop_request()
        (folder / f"{rank}.ready").touch()
        while not (reason := watcher.stop_request()):
            time.sleep(0.02)
        (folder / f"{rank}.reason").write_text(reason)
        time.sleep(saving_s)
