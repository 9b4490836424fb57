"""Asking `math_worker.py` whether a reply's answer equals a record's."""

import atexit
import json
import logging
import re
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from megatrain.tasks.rl.rewards.answers import BOX, marked_answer

logger = logging.getLogger(__name__)
_PROSE_OR_DELIMITED = re.compile(r"(?<![\\\w{])[A-Za-z]{2,}:? [A-Za-z]{2,}|(?<!\\)\$.*\$|\\[(\[]|\n")


class MathChecker:
    """The worker starts when it is first needed, and again after a reply has ended it."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def check(self, answer: Any, reply: str, limit_s: float) -> float | None:
        """The verdict is 1 or 0, or None if the record has no answer that can be read."""
        text = format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer)
        if answer is None or text.strip() in ("", "NaN"):
            return None
        try:
            line = self._ask([_delimited(text), _delimited(reply.rpartition("</think>")[2]), limit_s])
        except BaseException:  # Or its late verdict would be taken for the next reply's.
            self._stop()
            raise
        if line:
            return json.loads(line)
        self._stop()
        logger.warning("The math reward gave up on a reply that ends in %r; it gets 0.", reply[-80:])
        return 0.0

    def _ask(self, request: list[Any]) -> str:
        if self._worker is None:
            command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
            self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            if not (self._worker.stdout and self._worker.stdout.readline()):
                raise RuntimeError("math_verify didn't start; its error is above")
        assert self._worker.stdout
        print(json.dumps(request), file=self._worker.stdin, flush=True)
        return self._worker.stdout.readline()

    def _stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            with suppress(BrokenPipeError), worker:
                worker.kill()


def _delimited(text: str) -> str:
    """`math_verify` finds LaTeX only between delimiters, and would read a bare `5\\sqrt{7}` as a digit."""
    mark, answer = marked_answer(text)
    if mark == BOX:
        return text
    answer = answer.strip().partition("\n")[0] if mark == "####" else answer.strip()
    return answer if _PROSE_OR_DELIMITED.search(answer) else f"{BOX}{answer.removesuffix('.')}}}"
