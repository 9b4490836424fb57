"""A program that compares answers with `math_verify`: a JSON request on each line in, a verdict on each out.

It is a process of its own because sympy can compute for ever on a short reply, where no exception reaches
it. It imports nothing of megatrain, so that it starts quickly.
"""

import json
import logging
import re
import resource
import signal
import sys
from typing import Any

_MEMORY_BYTES = 4 * 2**30
_ARITHMETIC_OR_NAME = re.compile(r"[\d\s.,+\-*/()eE]*|[A-Za-z]\w*")


def refuse_code() -> None:
    """sympy reads a string by evaluating it as Python. Let it read only arithmetic and single names."""
    from sympy.parsing import sympy_parser

    stringify = sympy_parser.stringify_expr

    def checked(text: str, *rest: Any) -> str:
        if not _ARITHMETIC_OR_NAME.fullmatch(text):
            raise ValueError("not arithmetic")
        return stringify(text, *rest)

    sympy_parser.stringify_expr = checked


def main() -> None:
    from math_verify import parse, verify

    verdicts, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # The run still ends its step after these.
        signal.signal(stop, signal.SIG_IGN)
    refuse_code()
    parse(r"\boxed{\frac{\sqrt{2}}{2}}")  # The parser's start-up is no reply's fault.
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print(json.dumps("ready"), file=verdicts, flush=True)
    for line in sys.stdin:
        answer, reply, limit_s = json.loads(line)
        # Ends the process. It counts CPU time, so that a busy machine gives the same rewards.
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        expected = parse(answer, parsing_timeout=None)
        verdict = None
        if expected:
            verdict = float(verify(expected, parse(reply, parsing_timeout=None), timeout_seconds=None))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=verdicts, flush=True)


if __name__ == "__main__":
    main()
