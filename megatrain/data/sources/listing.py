"""From a path, glob, folder or URL to files in a fixed order."""

import functools
import glob
import json
import logging
import os
import posixpath
import re
from collections.abc import Collection

from megatrain.config.data import SourceConfig
from megatrain.data.formats.choice import format_by_name
from megatrain.errors import UserError, one_line
from megatrain.io.hub_file import HubFile
from megatrain.io.storage import File, describe, open_file_system, shown_path, with_retries

EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_NOT_DATA = re.compile(
    r"(^|/)([._][^/]*/|[._][^/]*$|(readme|licen[cs]e)(\.\w+)?$|(dataset_infos?|dataset_dict|state)\.json$)",
    re.IGNORECASE,
)
_LOOKUP_RETRIES = 2

_log = logging.getLogger(__name__)


def list_files(source: SourceConfig, evaluation: bool) -> list[File]:
    path = source.path.removeprefix("file://")
    files, is_folder = list_remote(path) if "://" in path else _list_local(os.path.expanduser(path))
    if is_folder:
        files = _data_in_folder(files, source, evaluation)
    elif source.split is not None:
        files = _named_for_split(files, source.split, source.path)
    if not files:
        raise UserError(f"the source {shown_path(source.path)} has no data file; check the path")
    return files


def choose_split(available: Collection[str], wanted: str | None, evaluation: bool, path: str) -> str:
    for name in (wanted,) if wanted else EVAL_SPLITS if evaluation else ("train",):
        if name in available:
            return name
    missing = repr(wanted) if wanted else "for evaluation" if evaluation else "'train'"
    raise UserError(f"{shown_path(path)} has no split {missing}; set split to one of {sorted(available)}")


def _list_local(path: str) -> tuple[list[File], bool]:
    is_folder = os.path.isdir(path)
    if is_folder:
        root, paths = path, glob.glob(os.path.join(glob.escape(path), "**"), recursive=True)
    elif os.path.isfile(path):
        root, paths = os.path.dirname(path), [path]
    elif os.path.exists(path):
        raise UserError(f"{shown_path(path)} is a pipe or device, which can't be read twice; give a file")
    elif re.search(r"[*?[]", path):
        root, paths = _glob_root(path), glob.glob(path, recursive=True)
        if "**" not in path and (folder := next(filter(os.path.isdir, sorted(paths)), None)):
            _log.warning(
                "%s also matches folders, such as %s, which aren't read", *map(shown_path, (path, folder))
            )
    else:
        hint = "; a dataset on the hub is written hf://NAME" if re.fullmatch(r"[\w-]+/[\w-]+", path) else ""
        raise UserError(f"the source {shown_path(path)} doesn't exist (looked from {os.getcwd()}){hint}")
    try:
        sizes = {each: os.path.getsize(each) for each in paths if not os.path.isdir(each)}
    except OSError as error:
        raise UserError(f"can't read {shown_path(error.filename)}: {error.strerror}") from error
    return [File(each, sizes[each], _label(each, root)) for each in sorted(sizes)], is_folder


def list_remote(url: str) -> tuple[list[File], bool]:
    """The files at a URL, and whether it is a folder."""
    name = shown_path(url)
    if "::" in url:
        raise UserError(f"{name}: chained URLs can't be read in parts; unpack the archive first")
    system, path = open_file_system(url)
    is_http = url.startswith(("http://", "https://"))
    is_folder = False
    if re.search(r"[*]" if is_http else r"[*?[]", path.partition("?")[0] if is_http else path):
        root = _glob_root(path)
        found = with_retries(lambda: system.glob(path, detail=True), name, _LOOKUP_RETRIES)
    else:
        root = posixpath.dirname(path.partition("?")[0])
        found = {path: with_retries(lambda: system.info(path), name, _LOOKUP_RETRIES)}
        if is_folder := found[path]["type"] == "directory" or path.endswith("/"):
            root, found = path, with_retries(lambda: system.find(path, detail=True), name, _LOOKUP_RETRIES)
    files = [
        File(each, found[each].get("size") or 0, _label(each.partition("?")[0], root), system)
        for each in sorted(found)
        if found[each]["type"] != "directory"
    ]
    for file in files:
        if is_http and not file.size:
            _measure(file)
        if url.startswith("hf://"):
            file.remote = HubFile(
                with_retries(functools.partial(system.url, file.path), name, _LOOKUP_RETRIES)
            )
    return files, is_folder


def _measure(file: File) -> None:
    """Web listings give no sizes, and some servers none at all."""
    file.size = with_retries(lambda: file.remote.size(file.path), file.name, _LOOKUP_RETRIES) or 0
    if not file.size:
        file.content = with_retries(lambda: file.remote.cat_file(file.path), file.name)
        file.size = len(file.content)


def _glob_root(pattern: str) -> str:
    return posixpath.dirname(re.split(r"[*?[]", pattern)[0])


def _label(path: str, root: str) -> str:
    return path.removeprefix(root).lstrip("/")


def _data_in_folder(files: list[File], source: SourceConfig, evaluation: bool) -> list[File]:
    by_label = {file.label: file for file in files}
    if "dataset_dict.json" in by_label:
        splits = {label.split("/")[0] for label in by_label if label.endswith("/state.json")}
        return _saved_dataset(by_label, choose_split(splits, source.split, evaluation, source.path) + "/")
    if "state.json" in by_label and "dataset_info.json" in by_label and source.split is None:
        return _saved_dataset(by_label, "")
    files = [file for file in files if not _NOT_DATA.search(file.label)]
    if source.format is None:
        if unknown := [file.name for file in files if format_by_name(file.label) is None]:
            _log.warning("left out %d files of no known format, such as %s", len(unknown), unknown[0])
        files = [file for file in files if format_by_name(file.label) is not None]
    if source.split is not None:
        return _named_for_split(files, source.split, source.path)
    words = {word for file in files for word in _words(file.label)}
    if "train" in words and (others := words.intersection(EVAL_SPLITS)):
        raise UserError(
            f"{shown_path(source.path)} has files named for both train and {min(others)}; "
            "set the source's split, or choose the files with a glob"
        )
    return files


def _saved_dataset(by_label: dict[str, File], folder: str) -> list[File]:
    """The shards that `save_to_disk` lists, without the caches that `map` leaves beside them."""
    state = by_label[folder + "state.json"]
    try:
        shards = json.loads(state.read(0, state.size))["_data_files"]
        return [by_label[folder + shard["filename"]] for shard in shards]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"the dataset of {state.name} is incomplete ({describe(error)}); save it again"
        ) from None


def _named_for_split(files: list[File], split: str, path: str) -> list[File]:
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    if chosen := [file for file in files if word.search(file.label)]:
        return chosen
    raise UserError(f"no file of {shown_path(path)} has the split's name, {one_line(split)}, in its path")


def _words(label: str) -> list[str]:
    return re.findall(r"[a-z]+", label.lower())
