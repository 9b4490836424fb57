"""Hold this checkout to what another one does.

python tools/released.py write RELEASED_CHECKOUT    # the fixtures of tests/released
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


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


def write_runs() -> None:
    """The stopped runs, and what each logged and exported when it wasn't stopped."""
    from tests.ranks import run_on_ranks
    from tests.released.archive import STORED, pack
    from tests.released.inputs import write_inputs
    from tests.released.runs import FINISHED, STOP, STOPPED, train_all

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        run_on_ranks(1, write_inputs, folder)
        stopped = {name: run.but({"train.stop_after": STOP}) for name, run in STOPPED.items()}
        train_all(folder, FINISHED | stopped | {f"unbroken/{name}": run for name, run in STOPPED.items()})
        for unbroken in (folder / "runs/unbroken").iterdir():
            shutil.rmtree(unbroken / "checkpoints")
        (folder / "runs/unbroken").rename(folder / "unbroken")
        run_on_ranks(1, _export, folder, list(STOPPED))
        STORED.mkdir(exist_ok=True)
        pack(folder, STORED / "runs.tar.xz")


def _export(folder: Path, names: list[str]) -> None:
    from megatrain.cli.main import main as megatrain

    for name in names:
        megatrain(["export", str(folder / "runs" / name), str(folder / "exports" / name)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=["write"])
    parser.add_argument("checkout", type=Path)
    options = parser.parse_args()
    under(options.checkout.resolve(), write_runs)


if __name__ == "__main__":
    main()
