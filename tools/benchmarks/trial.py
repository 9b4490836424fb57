"""One side of a comparison, run in a process of its own: `python -m tools.benchmarks.trial TRIAL.json`."""

import importlib
import json
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

GROUP_SIZE, NEW_TOKENS = 8, 64
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Trial:
    runner: str
    """`module:function` in this package."""
    stage: str
    model: str
    folder: str
    """Holds `records.jsonl` for us and `rows.json`, the same rows as token ids, for the peers."""
    batch_size: int
    seq_len: int
    steps: int
    lr: float
    bf16: bool
    settings: dict[str, Any] = field(default_factory=dict)
    """Our dotted keys, or the peer's training arguments."""
    ranks: int = 1
    samples: bool = False
    has_tools: bool = False
    cpu_time: bool = False

    @property
    def output_dir(self) -> str:
        return str(Path(self.folder, "run"))

    def rows(self) -> list[dict[str, Any]]:
        return json.loads(Path(self.folder, "rows.json").read_text())


class Recorder:
    """Ends the process at the last step, so that neither side's saving counts in time or memory."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._steps: list[dict[str, float]] = []

    def step(self, loss: float, generated_tokens: float = 0) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = time.process_time() if self._trial.cpu_time else time.perf_counter()
        self._steps.append({"ended": now, "loss": loss, "generated_tokens": generated_tokens})
        if len(self._steps) < self._trial.steps:
            return
        result = {"steps": self._steps, "peak_bytes": peak_bytes()}
        Path(self._trial.folder, f"result{os.environ.get('RANK', 0)}.json").write_text(json.dumps(result))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        os._exit(0)


def peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    # Unlike getrusage, this doesn't start from the parent process's peak.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def distinct_share(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """GRPO's reward on both sides. It differs within every group, so no group can be skipped."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def used_tool(completions: list[list[dict[str, Any]]], **_: Any) -> list[float]:
    """Its mean shows whether both sides make as many calls. With the small term, no group is skipped."""
    return [
        any(message["role"] == "tool" for message in episode) + index % 2 / 100
        for index, episode in enumerate(completions)
    ]


def main() -> None:
    trial = Trial(**json.loads(Path(sys.argv[1]).read_text()))
    module, function = trial.runner.split(":")
    getattr(importlib.import_module(f"tools.benchmarks.{module}"), function)(trial, Recorder(trial))


if __name__ == "__main__":
    main()
