"""Messages and the progress bar, on the terminal and in `train.log`."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from megatrain.errors import shown

_PACKAGE_LOGGER = logging.getLogger("megatrain")


class _PlainText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return shown(super().format(record))


class _LogLine(_PlainText):
    def format(self, record: logging.LogRecord) -> str:
        """Further lines are indented, so that no name with a line end can pass for an entry."""
        return re.sub(r"\n(?=\S)", "\n  ", super().format(record))


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            try:
                tqdm.write(prefix + self.format(record), file=sys.stdout)
                sys.stdout.flush()
            except OSError:  # The launcher that read our output may be gone; the run must still save.
                pass


class _LogFile(logging.FileHandler):
    """Silent about a full disk, which the run reports once, at its next record or save."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def _handling(handler: logging.Handler) -> Iterator[None]:
    _PACKAGE_LOGGER.setLevel(logging.INFO)
    _PACKAGE_LOGGER.addHandler(handler)
    try:
        yield
    finally:
        _PACKAGE_LOGGER.removeHandler(handler)
        handler.close()


@contextmanager
def messages_on_terminal(speaks: bool) -> Iterator[None]:
    """Ranks that don't speak stay silent, since all ranks have the same things to say."""
    handler = _AboveTheBar() if speaks else logging.NullHandler()
    handler.setFormatter(_PlainText("%(message)s"))
    with _handling(handler):
        yield


def clean_warnings_outside_a_run() -> None:
    """Python's handler of last resort prints them, and would do so with their secrets and escape codes."""
    if logging.lastResort:
        logging.lastResort.setFormatter(_PlainText())


@contextmanager
def messages_in_file(path: Path) -> Iterator[None]:
    handler = _LogFile(path, encoding="utf-8")
    handler.setFormatter(_LogLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    with _handling(handler):
        yield


class ProgressBar:
    """Follows the share of the run that is done, which is known even where the step count isn't."""

    def __init__(self, share: float, visible: bool) -> None:
        layout = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"
        hidden = None if visible else True  # None hides it unless it goes to a terminal.
        self._bar = tqdm(desc="starting", total=1.0, initial=share, bar_format=layout, disable=hidden)

    def show(self, share: float, text: str) -> None:
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(max(0.0, min(share, 1 - 1e-9) - self._bar.n))

    def close(self) -> None:
        self._bar.close()
