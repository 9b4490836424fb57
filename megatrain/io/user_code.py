"""Importing what a setting names as `FILE.py:NAME` or `MODULE:NAME`."""

import difflib
import hashlib
import importlib
import importlib.machinery
import importlib.util
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from megatrain.errors import UserError, one_line

_NOT_THE_USERS = ("<", sys.prefix, sys.base_prefix, f"{Path(__file__).parents[1]}/")

_files: dict[tuple[Path, bytes], ModuleType] = {}
_importing = threading.RLock()


def import_object(reference: str, key: str) -> Any:
    """`key` names the setting, for errors. A file is run once, and again only if it has changed."""
    module = import_source(reference, key)
    source, _, name = reference.rpartition(":")
    if not hasattr(module, name):
        nearest = difflib.get_close_matches(name, dir(module), n=1)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise UserError(f"{key}: {one_line(source)} defines no {name!r}{hint}")
    return getattr(module, name)


def import_function(reference: str, key: str) -> Callable[..., Any]:
    if not callable(found := import_object(reference, key)):
        raise UserError(f"{key}: {one_line(reference)} is not a function, but of type {type(found).__name__}")
    return found


def import_source(reference: str, key: str) -> ModuleType:
    """The file or module before the colon."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UserError(f"{key}: write {reference!r} as FILE.py:NAME or MODULE:NAME")
    path = Path(source).expanduser().resolve()
    is_file = path.is_file()
    if not is_file and (source.endswith(".py") or "/" in source):
        raise UserError(
            f"{key}: there is no file {one_line(str(path))}; a relative path starts in the working folder"
        )
    with _importing:
        # As for a script, its neighbours can be imported. They come last, so that they hide no library.
        if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
            sys.path.append(folder)
        try:
            return _run_file(path, path.read_bytes()) if is_file else importlib.import_module(source)
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{key}: importing {one_line(source)} raised {explain_exception(error)}"
            ) from error


def explain_exception(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    place = f" at {one_line(own[-1].filename)}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}({str(error)[:500]!r}){place}"


def _run_file(path: Path, code: bytes) -> ModuleType:
    if (path, code) not in _files:
        # Under its own name where that is free, so that worker processes which it starts can import it.
        name = path.stem.replace(".", "_")
        known = sys.modules.get(name)
        found = getattr(known, "__spec__", None) if known else importlib.util.find_spec(name)
        if not found or found.origin != str(path):
            name = f"megatrain_user_{hashlib.sha256(bytes(path) + code).hexdigest()[:12]}"
        spec = importlib.machinery.ModuleSpec(name, None, origin=str(path))
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        module.__file__ = str(path)
        # Not through Python's bytecode cache, which misses an edit made within the same second.
        exec(compile(code, path, "exec"), module.__dict__)
        _files[path, code] = module
    return _files[path, code]
