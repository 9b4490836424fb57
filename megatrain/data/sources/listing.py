"""The files of a path, glob, folder or URL, in a fixed order."""

import functools
import glob
import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from megatrain.config.data import SourceConfig
from megatrain.data.formats.choice import format_by_name
from megatrain.data.sources.sharing import Listing
from megatrain.errors import UserError, listed, one_line
from megatrain.io.hub_file import HubFile
from megatrain.io.owned import is_run_folder
from megatrain.io.storage import File, describe, open_file_system, shown_path, storage_errors, with_retries

EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json|_SUCCESS|_(common_)?metadata|_(started|committed)_\d+",
    re.IGNORECASE,
)
_LOOKUP_RETRIES = 2
_VERSION_KEYS = ("ETag", "etag", "blob_id", "md5Hash")
_RUN = "written by a run"
_RUN_ENTRY = re.compile(
    r"(metrics|samples|skipped|bad_rows|layers)\.jsonl|status\.json|config\.yaml|train\.log|report\.html"
    r"|checkpoints|final|tensorboard|wandb|profile|(earlier|kept)_\d+|expert_loads\.json|(wandb|aim)_id\.txt"
    r"|(base|value_base|teacher|reward_model)(_\d+)?"
)

Unread = list[tuple[str, str]]
"""The name of each file or folder that is passed over, and the reason."""


def list_files(source: SourceConfig, evaluation: bool, evaluated: Collection[object] = ()) -> Listing:
    """`evaluated` has the `identity_of` each file of `data.eval`, which may lie beside the training files."""
    path = source.path.removeprefix("file://")
    unread: Unread = []
    files, is_folder = list_remote(path) if "://" in path else _list_local(os.path.expanduser(path), unread)
    if is_folder:
        files = _data_in_folder(files, source, evaluation, evaluated, unread)
    elif source.split is not None:
        files = _named_for_split(files, source.split, source.path, unread)
    if not files:
        others = f", only {listed(name for name, _ in unread)}" if unread else ""
        raise UserError(f"the source {shown_path(source.path)} has no data file{others}; check the path")
    return Listing(files, unread=unread)


def identity_of(file: File) -> object:
    """What is equal for two paths of one file, through links too."""
    if file.remote is not None:
        return file.name
    status = os.stat(file.path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(file.path)


def choose_split(available: Collection[str], wanted: str | None, evaluation: bool, path: str) -> str:
    for name in (wanted,) if wanted else EVAL_SPLITS if evaluation else ("train",):
        if name in available:
            return name
    missing = repr(wanted) if wanted else "for evaluation" if evaluation else "'train'"
    raise UserError(f"{shown_path(path)} has no split {missing}; set split to one of {sorted(available)}")


def _list_local(path: str, unread: Unread) -> tuple[list[File], bool]:
    is_folder = os.path.isdir(path)
    if is_folder:
        root, paths = path, list(_walk(path, unread, set()))
    elif os.path.isfile(path):
        root, paths = os.path.dirname(path), [path]
    elif os.path.exists(path):
        raise UserError(f"{shown_path(path)} is a pipe or device, which can't be read twice; give a file")
    elif re.search(r"[*?[]", path):
        root, paths = _glob_root(path), glob.glob(path, recursive=True)
        if "**" not in path:
            unread += [
                (each, "a folder, which this glob doesn't enter") for each in paths if os.path.isdir(each)
            ]
        paths = _outside_runs(paths, root, unread)
    else:
        hint = "; a dataset on the hub is written hf://NAME" if re.fullmatch(r"[\w-]+/[\w-]+", path) else ""
        raise UserError(f"the source {shown_path(path)} doesn't exist (looked from {os.getcwd()}){hint}")
    try:
        found = {each: os.stat(each) for each in sorted(paths) if not os.path.isdir(each)}
    except OSError as error:
        raise UserError(f"can't read {shown_path(error.filename)}: {error.strerror}") from error
    files = [
        File(each, s.st_size, _label(each, root), version=str(s.st_mtime_ns)) for each, s in found.items()
    ]
    return files, is_folder


def _walk(folder: str, unread: Unread, above: set[str]) -> Iterator[str]:
    """A folder's files at any depth, through links but not round in a circle."""
    with storage_errors(f"list {shown_path(folder)}"):
        names = sorted(os.listdir(folder))
    if above and is_run_folder(names):
        unread.append((folder, _RUN))
        return
    above, own = above | {os.path.realpath(folder)}, _written_by_run(names)
    for name, path in ((name, os.path.join(folder, name)) for name in names):
        if name.startswith(".") or name in own:
            unread.append((path, _RUN if name in own else "hidden"))
        elif not os.path.isdir(path):
            yield path
        elif os.path.realpath(path) not in above:
            yield from _walk(path, unread, above)


def _outside_runs(paths: list[str], root: str, unread: Unread) -> list[str]:
    """A glob's matches, without the run folders under its root."""

    @functools.cache
    def run_around(folder: str) -> str | None:
        if len(folder.rstrip("/")) <= len(root.rstrip("/")):
            return None
        return run_around(os.path.dirname(folder)) or (folder if is_run_folder(os.listdir(folder)) else None)

    own = _written_by_run(os.listdir(root or ".")) if paths else ()
    runs = {path: run_around(os.path.dirname(path)) for path in paths}
    runs |= {path: path for path in paths if _label(path, root).partition("/")[0] in own}
    unread += [(run, _RUN) for run in sorted(set(filter(None, runs.values())))]
    return [path for path in paths if runs[path] is None]


def _written_by_run(names: list[str]) -> set[str]:
    """The entries that are a run's, if it writes into the data's own folder."""
    return set(filter(_RUN_ENTRY.fullmatch, names)) if is_run_folder(names) else set()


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
        file.version = next(
            (str(found[file.path][key]) for key in _VERSION_KEYS if found[file.path].get(key)), None
        )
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


def _data_in_folder(
    files: list[File], source: SourceConfig, evaluation: bool, evaluated: Collection[object], unread: Unread
) -> list[File]:
    by_label = {file.label: file for file in files}
    if "dataset_dict.json" in by_label:
        splits = {label.split("/")[0] for label in by_label if label.endswith("/state.json")}
        split = choose_split(splits, source.split, evaluation, source.path)
        return _kept(
            files, _saved_dataset(by_label, split + "/"), "no shard of the saved dataset's split", unread
        )
    if "state.json" in by_label and "dataset_info.json" in by_label and source.split is None:
        return _kept(files, _saved_dataset(by_label, ""), "no shard of the saved dataset", unread)
    entries: dict[str, set[str]] = defaultdict(set)
    for label in by_label:
        steps = label.split("/")
        for depth in range(1, len(steps)):
            entries["/".join(steps[:depth])].add(steps[depth])
    runs = tuple(f"{folder}/" for folder, names in entries.items() if is_run_folder(names))

    def reason_against(label: str) -> str | None:
        folder, name = posixpath.split(label)
        # `_walk` has left these out of a local folder.
        if re.search(r"(^|/)\.", label) or label.startswith(runs):
            return _RUN if label.startswith(runs) else "hidden"
        if _NOT_DATA.fullmatch(name) or (name == "state.json" and "dataset_info.json" in entries[folder]):
            return "a README, licence or marker"
        return None if source.format or format_by_name(label) else "no known format; set the source's format"

    reasons = [reason_against(file.label) for file in files]
    unread += [(file.name, reason) for file, reason in zip(files, reasons, strict=True) if reason]
    files = [file for file, reason in zip(files, reasons, strict=True) if not reason]
    if source.split is not None:
        return _named_for_split(files, source.split, source.path, unread)
    trained = (file for file in files if not evaluated or identity_of(file) not in evaluated)
    words = {word for file in trained for word in _words(file.label)}
    if "train" in words and (others := words.intersection(EVAL_SPLITS)):
        raise UserError(
            f"{shown_path(source.path)} has files named for both train and {min(others)}; "
            "set the source's split, or choose the files with a glob"
        )
    return files


def _kept(files: list[File], chosen: list[File], reason: str, unread: Unread) -> list[File]:
    labels = {file.label for file in chosen}
    unread += [(file.name, reason) for file in files if file.label not in labels]
    return chosen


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


def _named_for_split(files: list[File], split: str, path: str, unread: Unread) -> list[File]:
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    if chosen := [file for file in files if word.search(file.label)]:
        return _kept(files, chosen, "of another split", unread)
    raise UserError(f"no file of {shown_path(path)} has the split's name, {one_line(split)}, in its path")


def _words(label: str) -> list[str]:
    return re.findall(r"[a-z]+", label.lower())
