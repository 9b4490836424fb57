"""Users' text and names, made fit for a message. Control characters are spelled out and can't act."""

from collections.abc import Iterable


def one_line(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable(text: str) -> str:
    """Line ends and tabs are kept."""
    return "".join(c if c in "\n\t" else one_line(c) for c in text)


def listed(items: Iterable[str], most: int = 12) -> str:
    shown = [item if item.isprintable() else repr(item) for item in items]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
