"""The GPU's benchmarks and tests in parts, the most valuable first. Each leaves its results in a file.

It needs no network, DeepSpeed, `datasets` or TRL. A part that has passed isn't run again, unless it is named.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_LIMIT_S = 570


def _benchmark(sides: str) -> list[str]:
    return ["tools/benchmark.py", "llama1b", "--repeats", "1", "--sides", sides, "--json", "{stem}.json"]


def _tests(*selection: str) -> list[str]:
    workers = ["-n", "auto", "--maxprocesses", "12", "--dist", "worksteal"]
    return ["-m", "pytest", "-q", "-m", "gpu", *workers, "--junitxml", "{stem}.xml", *selection]


def parts() -> dict[str, list[str]]:
    marked = sorted(path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text())
    own = [f"tests/gpu/test_{name}.py" for name in ("pretraining", "stages", "splits", "families")]
    pretraining, stages, splits, families = own
    others = [name for path in marked if (name := str(path.relative_to(ROOT))) not in own]
    return {
        "doctor": ["-m", "megatrain", "doctor", "--kernels"],
        "speed": _benchmark("Trainer, compiled|megatrain, FSDP"),
        "kernels": _tests(*(name for name in others if name.startswith("tests/kernels"))),
        "update": _tests(pretraining, "-k", "every_layout or moves"),
        "stages": _tests(stages),
        "sampler": ["tools/benchmark.py", "sampler"],
        "options": _tests(pretraining, "-k", "not every_layout and not moves"),
        "splits": _tests(splits),
        "families": _tests(families),
        "rest": _tests(*(name for name in others if not name.startswith("tests/kernels"))),
        "other-sides": _benchmark("Trainer, defaults|ZeRO"),
    }


def run_part(command: list[str], stem: Path) -> str:
    """Its outcome. One that runs over the limit is stopped, with all of its ranks."""
    words = [sys.executable, *(word.replace("{stem}", str(stem)) for word in command)]
    with stem.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(words, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        try:
            return "failed" if process.wait(_LIMIT_S) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    known = parts()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(known)}")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu-check")
    options = parser.parse_args()
    if unknown := set(options.parts) - known.keys():
        parser.error(f"there is no part {min(unknown)!r}; they are {', '.join(known)}")
    options.out.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for name in options.parts or known:
        stem, began = options.out.resolve() / name, time.monotonic()
        passed = stem.with_suffix(".passed")
        outcome = "passed" if passed.exists() and not options.parts else run_part(known[name], stem)
        passed.touch() if outcome == "passed" else passed.unlink(missing_ok=True)
        print(f"{name}: {outcome} in {time.monotonic() - began:.0f} s; see {stem}.log", flush=True)
        if name == "doctor":
            print(stem.with_suffix(".log").read_text(), flush=True)
        outcomes.append(outcome)
    raise SystemExit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
