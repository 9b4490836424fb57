"""Distillation against SFT: one small student trained each way on the same rows, and scored on others."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import megatrain
from megatrain.config.loading import nest
from megatrain.monitor.records import METRICS, read_records
from megatrain.tasks.scoring import score_model
from tools.benchmarks.trial import INSTRUCT

_BATCH_SIZE, _HELD_OUT = 4, 32


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("benchmark.py students", description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[3] / "shared" / "data")
    parser.add_argument("--layers", type=int, default=2, help="the student starts as the teacher's first")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args(arguments)
    if not (file := options.data / "gsm8k_train.jsonl").is_file():
        raise SystemExit(f"{file} is missing; docs/benchmarks.md says what --data holds")
    with tempfile.TemporaryDirectory() as folder:
        scores = _compare(file, Path(folder), options.layers, options.steps)
    print(f"| Student | KL from the teacher | Cross-entropy on the answers |\n{'|---' * 3}|")
    for name, each in scores.items():
        print(f"| {name} | {each['eval_loss']:.3f} | {each['eval_cross_entropy']:.3f} |")
    if not scores["distill"]["eval_loss"] < scores["sft"]["eval_loss"]:
        raise SystemExit("The distilled student is no closer to its teacher.")


def _compare(file: Path, folder: Path, layers: int, steps: int) -> dict[str, Any]:
    records = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    for name, part in (("train", records[:-_HELD_OUT]), ("eval", records[-_HELD_OUT:])):
        rows = ({"prompt": each["question"], "completion": each["answer"]} for each in part)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    student, teacher = {"model.overrides.num_hidden_layers": layers}, {"distill.teacher": INSTRUCT}
    shared = {"data.seq_len": 512, "train.batch_size": _BATCH_SIZE, "compile": False}
    training = shared | student | {"model.path": INSTRUCT, "data.train": folder / "train.jsonl"}
    training |= {"train.max_steps": steps, "optim.lr": 1e-3, "optim.warmup": "10%", "log.tensorboard": False}

    def score(model: str, changes: dict[str, Any]) -> Any:
        # A weight only makes the cross-entropy appear: `eval_loss` stays the divergence.
        held_out = {"data.eval": str(folder / "eval.jsonl"), "distill.sft_weight": 1}
        return score_model("distill", model, nest(shared | teacher | held_out | changes))

    scores, batches = {"untrained": score(INSTRUCT, student)}, []
    for stage, own in (("sft", {}), ("distill", teacher)):
        outcome = megatrain.train(stage, training, own, {"output_dir": folder / stage, "log.every": 1})
        batches.append([line.get("batch_hash") for line in read_records(folder / stage / METRICS)])
        scores[stage] = score(str(outcome.final), {})
    if batches[0] != batches[1]:
        raise SystemExit("The two students were trained on different rows.")
    return scores
