"""Hold this checkout to what another one does.

python tools/released.py compare OTHER_CHECKOUT [--only dpo ppo]   # is every stage bit-equal on this machine?
python tools/released.py write RELEASED_CHECKOUT --commit ec1fad6  # the fixtures of tests/released
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
_MOST_SHOWN = 6


def under(checkout: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a new process, whose `megatrain` is the checkout's and whose `tests` are ours."""
    with tempfile.TemporaryDirectory() as links:
        for name in ("megatrain", "ds_configs"):
            Path(links, name).symlink_to(checkout / name)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_from, (links,)) as pool:
            return pool.submit(function, *arguments).result()


def _import_from(links: str) -> None:
    os.chdir(links)
    sys.path[:0] = [links, str(ROOT)]
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path[:2])
    import megatrain

    assert megatrain.__file__.startswith(links), megatrain.__file__


def write_runs(commit: str) -> None:
    """The stopped runs, and what each logged and exported when it wasn't stopped."""
    from tests.ranks import run_on_ranks
    from tests.released.archive import STORED, pack
    from tests.released.inputs import write_inputs
    from tests.released.runs import RELEASES, STOP, train_all

    finished, runs = RELEASES[commit]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        run_on_ranks(1, write_inputs, folder)
        stopped = {name: run.but({"train.stop_after": STOP}) for name, run in runs.items()}
        train_all(folder, finished | stopped | {f"unbroken/{name}": run for name, run in runs.items()})
        for unbroken in (folder / "runs/unbroken").iterdir():
            shutil.rmtree(unbroken / "checkpoints")
        (folder / "runs/unbroken").rename(folder / "unbroken")
        run_on_ranks(1, _export, folder, list(runs))
        (STORED / commit).mkdir(exist_ok=True)
        pack(folder, STORED / commit / "runs.tar.xz")


def _export(folder: Path, names: list[str]) -> None:
    from megatrain.cli.main import main as megatrain

    for name in names:
        megatrain(["export", str(folder / "runs" / name), str(folder / "exports" / name)])


def write_surface(checkout: Path, commit: str) -> None:
    """The files that users copy, and what they and the commands led to."""
    from tests.released.archive import STORED, pack, unpack_runs
    from tests.released.surface import SHIPPED, observe

    with tempfile.TemporaryDirectory() as temporary:
        kept, folder = (Path(temporary, name).resolve() for name in ("kept", "work"))
        for name in SHIPPED:
            shutil.copytree(checkout / name, kept / name)
        shutil.copytree(kept, unpack_runs(folder), dirs_exist_ok=True)
        recorded = observe(folder)
        if failed := [f"{name}: {result}" for name, result in recorded.items() if isinstance(result, str)]:
            raise RuntimeError("\n".join(failed))
        (kept / "recorded.json").write_text(json.dumps(recorded, indent=1))
        pack(kept, STORED / commit / "shipped.tar.xz")


def compare(other: Path, only: list[str]) -> bool:
    """Train from step 0 under both checkouts. The other's runs are kept for as long as they stay valid."""
    from tests.released.runs import sweep

    runs = {name: run for name, run in sweep().items() if not only or any(word in name for word in only)}
    if not runs:
        raise SystemExit(f"--only matches none of {', '.join(sweep())}")
    cache = Path("~/.cache/megatrain/compare").expanduser() / _digest(other)
    theirs = {
        name: cache / f"{name}-{hashlib.sha256(repr(run).encode()).hexdigest()[:8]}"
        for name, run in runs.items()
    }
    if missing := [name for name in runs if not theirs[name].exists()]:
        print(f"Training {len(missing)} runs under {other}", flush=True)
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            under(other, _train, Path(folder), {name: runs[name] for name in missing})
            for name in missing:
                if not theirs[name].exists():
                    Path(folder, "runs", name).rename(theirs[name])
    print(f"Training {len(runs)} runs under {ROOT}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        under(ROOT, _train, Path(folder), runs)
        found = {name: list(_differences(Path(folder, "runs", name), theirs[name])) for name in runs}
    for name, lines in found.items():
        if lines:
            print(f"{name}: {len(lines)} differences", *lines[:_MOST_SHOWN], sep="\n  ")
    print(f"{sum(not lines for lines in found.values())} of {len(runs)} runs are bit-equal")
    return not any(found.values())


def _digest(checkout: Path) -> str:
    """Of all that decides a run but its settings: the code, the inputs, the libraries and the machine."""
    from tests.released.archive import STORED

    code = sorted(path for path in checkout.glob("megatrain/**/*.*") if path.suffix != ".pyc")
    content = b"".join(path.read_bytes() for path in (*code, STORED / "d111625/runs.tar.xz"))
    libraries = [version(name) for name in ("torch", "deepspeed", "transformers", "peft")]
    return hashlib.sha256(content + repr((libraries, platform.node())).encode()).hexdigest()[:16]


def _train(folder: Path, runs: dict[str, Any]) -> None:
    from tests.released.archive import unpack_runs
    from tests.released.runs import train_all

    train_all(unpack_runs(folder), runs)


def _differences(ours: Path, theirs: Path) -> Iterator[str]:
    """What only our run logs is no difference."""
    from tests.released.runs import figures, read_lines, weights

    logged = figures(ours)
    for key, value in figures(theirs).items():
        if logged.get(key, "nothing") != value:
            yield f"step {key}: {logged.get(key, 'nothing')}, was {value}"
    samples: list[Any] = [
        read_lines(path) if (path := run / "samples.jsonl").exists() else [] for run in (ours, theirs)
    ]
    for new, old in zip_longest(*samples, fillvalue={}):
        if not (old and new.items() >= old.items()):
            yield f"sample: {new}, was {old}"
    now, before = weights(ours / "final"), weights(theirs / "final")
    for name in sorted(now.keys() | before.keys()):
        kinds = [(each[name].shape, each[name].dtype) if name in each else None for each in (now, before)]
        if kinds[0] != kinds[1]:
            yield f"{name}: {kinds[0]}, was {kinds[1]}"
        elif not now[name].equal(before[name]):
            yield f"{name}: off by up to {(now[name] - before[name]).abs().max():.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=["compare", "write"])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--commit", default="ec1fad6", help="which release the checkout is, for `write`")
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        help="parts of the names of runs to compare; or `runs` or `surface` to write",
    )
    options = parser.parse_args()
    if not (options.checkout / "megatrain").is_dir():
        parser.error(f"{options.checkout} is not a checkout of megatrain")
    checkout = options.checkout.resolve()
    sys.path.insert(0, str(ROOT))
    if options.job == "compare":
        raise SystemExit(not compare(checkout, options.only))
    if not options.only or "runs" in options.only:
        under(checkout, write_runs, options.commit)
    if not options.only or "surface" in options.only:
        under(checkout, write_surface, checkout, options.commit)


if __name__ == "__main__":
    main()
