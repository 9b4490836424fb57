"""The errors that users are meant to read, and users' text made fit for a message."""

import re
from collections.abc import Iterable
from typing import Any

REDACTED = "REDACTED"
_URL_START = re.compile(r"://|url: /")  # `requests` names only the path and the query.
# What precedes `@` in a URL. A password may hold a slash, but then it doesn't read as a port.
_LOGIN = re.compile(r'(?<=://)(?:[^\s/"]+|[^\s/:"[]*:(?!\d*(?:[/?#\s"]|$))[^\s"]{0,512})@')
_SCHEMES_WITHOUT_LOGIN = ("hf://", "abfs://", "abfss://", "az://", "wasb://", "wasbs://", "oci://")
_QUERY = re.compile(r"""(?<=[?#])[^\s"<>]*[^\s"<>'.,:;)\]}]""")
_PUBLIC_PARAMETERS = {
    "config",
    "dl",
    "download",
    "format",
    "raw",
    "ref",
    "rev",
    "revision",
    "split",
    "version",
}


class UserError(Exception):
    """A mistake in the configuration, the data or the environment.

    It is shown without a traceback, so the message names the key, path or `file:line` and what to do.
    """

    def __str__(self) -> str:
        return str(without_secrets(super().__str__()))


def without_secrets(value: Any) -> Any:
    """A text or a JSON value with the logins and query values of its URLs replaced by `REDACTED`."""
    if isinstance(value, dict):
        return {
            key: each if _is_template(key, each) else without_secrets(each) for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_secrets(each) for each in value]
    if not (isinstance(value, str) and (start := _URL_START.search(value))):
        return value
    text = _LOGIN.sub(_masked_login, value)
    return text[: start.start()] + _QUERY.sub(_masked_query, text[start.start() :])


def _is_template(key: object, value: Any) -> bool:
    """A template makes the rows, so a stored run must keep it to the letter."""
    return key == "template_kwargs" or (key == "template" and isinstance(value, str) and "{" in value)


def _masked_login(found: re.Match[str]) -> str:
    """Under some schemes a lone name before `@` is a container or a repository. Elsewhere it is a token."""
    is_name = ":" not in found[0] and found.string.endswith(_SCHEMES_WITHOUT_LOGIN, 0, found.start())
    return found[0] if is_name else f"{REDACTED}@"


def _masked_query(found: re.Match[str]) -> str:
    if "=" not in found[0]:  # A bare token, unless it is a glob's `?` or an anchor.
        is_token = found.string[found.start() - 1] == "?" and re.fullmatch(
            r"[\w%+~-][\w%+~.-]{15,}", found[0]
        )
        return REDACTED if is_token else found[0]
    return "&".join(map(_masked_parameter, found[0].split("&")))


def _masked_parameter(pair: str) -> str:
    key, _, value = pair.partition("=")
    if key in _PUBLIC_PARAMETERS and re.fullmatch(r"[\w.-]*", value):
        return f"{key}={value}"
    return f"{key}={REDACTED}" if value.strip("=") else REDACTED


def shown(text: str) -> str:
    """Any message as it may reach a terminal or a log."""
    return printable(without_secrets(text))


def one_line(text: str) -> str:
    """Control characters are spelled out, and can't act."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable(text: str) -> str:
    """Line ends and tabs are kept."""
    return "".join(c if c in "\n\t" else one_line(c) for c in text)


def listed(items: Iterable[str], most: int = 12) -> str:
    names = [item if item.isprintable() else repr(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def in_lines(items: Iterable[str], most: int = 12) -> str:
    """Each item gets an indented line of its own."""
    lines = list(items)
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {one_line(line)}" for line in lines[:most] + more)
