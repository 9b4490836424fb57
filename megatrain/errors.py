"""The errors that users are meant to read, and users' text made fit for a message."""

from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the configuration, the data or the environment.

    It is shown without a traceback, so the message names the key, path or `file:line` and what to do.
    """


def one_line(text: str) -> str:
    """Control characters are spelled out, and can't act."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable(text: str) -> str:
    """Line ends and tabs are kept."""
    return "".join(c if c in "\n\t" else one_line(c) for c in text)


def listed(items: Iterable[str], most: int = 12) -> str:
    shown = [item if item.isprintable() else repr(item) for item in items]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def in_lines(items: Iterable[str], most: int = 12) -> str:
    """Each on an indented line of its own."""
    lines = list(items)
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {one_line(line)}" for line in lines[:most] + more)
