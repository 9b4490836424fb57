"""SIGKILL at a chosen change to the file system."""

import itertools
import os
import signal
import sys


def survives(command, root, changes):
    """Run it, but with SIGKILL before so many changes under `root` are made. Whether it got to its end."""
    if changes is None:
        command()
        return True
    made = itertools.count()

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.rmdir", "os.symlink"):
            path = str(arguments[0])
            if path.startswith(str(root)) and not path.endswith("lock") and next(made) == changes:
                os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            sys.addaudithook(watch)
            command()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code == 0
