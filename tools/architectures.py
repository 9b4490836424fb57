"""Check a tiny copy of each language model of `transformers`, with its towers.

    python -m tools.architectures [NAME ...] [--only CHECK] [--ranks N] [--section.key VALUE ...]

`step` trains for a step, and compares with plain PyTorch. `round-trip` trains at rate 0, in full and with
LoRA, in fp32 and bf16, and compares the result with the source. Verdicts are added to the file --results.
Without names, only those that it lacks for these settings are run, so a sweep can be stopped and go on.

With --splits, it prints the main families' path and memory, and the splits that their start-up check accepts.
"""

import argparse
import json
import os
import random
import re
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForCausalLM
from transformers.models.auto import modeling_auto

from megatrain.cli.main import main as command
from tests.ranks import started_ranks
from tools.families import MAIN_FAMILIES, print_splits
from tools.round_trip import built_whole, run_and_compare, save_sources
from tools.shrinking import POSITIONS, VOCABULARY, shrunken_config

FAST, SLOWER, REFUSED, NOT_PLAINLY, FAILED = "fast", "slower", "refused", "plain PyTorch fails", "FAILED"
EQUAL = "equal"
_FALLBACKS = {"with a mask": "masked", "padded batch": "padded", "full logits": "full logits"}
_WORDS_IN_REPLIES = (3, 40, 11, 27, 18)
_TOLERANCE = 1e-3
_MOST_BYTES, _MOST_SECONDS = 4 * 2**30, 300
# After this one step, each weight has moved by exactly its gradient.
_ONE_STEP = (
    f"--device cpu --precision fp32 --data.seq_len {POSITIONS} --train.batch_size {len(_WORDS_IN_REPLIES)} "
    "--train.max_steps 1 --optim.name sgd --optim.lr 1 --optim.warmup 0 --optim.schedule constant "
    "--optim.clip null --optim.weight_decay 0 --log.tensorboard false"
)


class Verdict(NamedTuple):
    outcome: str
    detail: str = ""


class Launch(NamedTuple):
    status: int | None
    """None if the time ran out."""
    output: str

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:400] or f"exit status {self.status}"

    @property
    def failure(self) -> Verdict | None:
        if refusals := re.findall(r"(?m)^(?:error|megatrain.errors.UserError): (.*)", self.output):
            return Verdict(REFUSED, refusals[0])
        return None if self.status == 0 else Verdict(FAILED, self.last_line)


def prepare(folder: Path) -> None:
    """What all architectures share: conversations, a tokenizer, and the rows that they make."""
    generator = random.Random(0)
    words = ["".join(generator.choices("etaoinshr", k=4)) for _ in range(20)]
    replies = [" ".join(generator.choices(words, k=count)) for count in _WORDS_IN_REPLIES]
    chats = [
        [{"role": "user", "content": text[:9]}, {"role": "assistant", "content": text}] for text in replies
    ]
    data, tokenizer = folder / "chats.jsonl", folder / "tokenizer"
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        command(
            ["tokenizer", "train", str(data), "--vocab_size", str(VOCABULARY - 60), "--out", str(tokenizer)]
        )
    shrunken_config("llama").save_pretrained(folder / "any")
    model = ["--model.path", str(folder / "any"), "--model.tokenizer", str(tokenizer)]
    with (folder / "rows.jsonl").open("w") as rows, redirect_stdout(rows):
        command(["data", "show", "sft", "--json", *model, "--data.train", str(data), *_ONE_STEP.split()])


def check(name: str, shared: Path, ranks: int = 1, flags: Sequence[str] = ()) -> Verdict:
    """`shared` has been prepared. The work and `output.txt` stay in its folder `name`."""
    folder = shared / name
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(shared / "tokenizer", folder / "start")
    plain = _launch(1, folder, _step_plainly, name, folder)
    if plain.status != 0:
        return Verdict(NOT_PLAINLY, plain.last_line)
    ours = _launch(ranks, folder, _step_and_compare, folder, flags)
    slower = [way for words, way in _FALLBACKS.items() if words in ours.output]
    return ours.failure or Verdict(SLOWER if slower else FAST, ", ".join(slower))


def check_round_trip(name: str, shared: Path, ranks: int = 1, flags: Sequence[str] = ()) -> Verdict:
    shutil.rmtree(folder := shared / name, ignore_errors=True)
    folder.mkdir()
    if (plain := _launch(1, folder, save_sources, name, shared)).status != 0:
        return Verdict(NOT_PLAINLY, plain.last_line)
    changes = {key[2:]: yaml.safe_load(value) for key, value in zip(flags[::2], flags[1::2], strict=True)}
    return _launch(ranks, folder, run_and_compare, name, shared, changes).failure or Verdict(EQUAL)


def _launch(ranks: int, folder: Path, function: Callable[..., None], *arguments: Any) -> Launch:
    with started_ranks(ranks, _limited, function, *arguments) as (processes, logs):
        deadline = time.monotonic() + _MOST_SECONDS
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        status = next((process.exitcode for process in processes if process.exitcode != 0), 0)
        output = "".join(path.read_text() for path in (logs / "0.output", *sorted(logs.glob("*.error"))[:1]))
    (folder / "output.txt").write_text(output)
    return Launch(status, output)


def _limited(function: Callable[..., None], *arguments: Any) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    transformers.logging.disable_progress_bar()
    function(*arguments)


def _step_plainly(name: str, folder: Path) -> None:
    """Save the starting model as its makers would, and its gradient on one document at a time."""
    built = built_whole(name)
    built.save_pretrained(folder / "start")

    model, documents = _load(folder / "start").train(), _documents(folder)
    frozen = {name for name, parameter in built.named_parameters() if not parameter.requires_grad}
    for key, parameter in model.named_parameters():  # Loading forgets that sinusoids are fixed.
        parameter.requires_grad_(parameter.requires_grad and key not in frozen)
    balancing = getattr(model, "router_aux_loss_coef", 0)
    for ids, mask in documents:
        outputs = model(
            input_ids=ids[None], use_cache=False, **({"output_router_logits": True} if balancing else {})
        )
        loss = F.cross_entropy(outputs.logits[0, :-1][mask[1:]], ids[1:][mask[1:]])
        loss += balancing * outputs.aux_loss if balancing and torch.is_tensor(outputs.aux_loss) else 0
        (loss * mask.sum() / sum(each.sum() for _, each in documents)).backward()
    gradients = {
        name: each.grad.contiguous() for name, each in model.named_parameters() if each.grad is not None
    }
    assert gradients and all(each.isfinite().all() for each in gradients.values()), "no finite gradient"
    save_file(gradients, folder / "gradients.safetensors")


def _step_and_compare(folder: Path, flags: Sequence[str]) -> None:
    paths = ["--model.path", folder / "start", "--data.train", folder.parent / "chats.jsonl"]
    paths += ["--model.tokenizer", folder.parent / "tokenizer"]
    if getattr(_load(folder / "start"), "router_aux_loss_coef", 0):
        paths += ["--moe.balance", "row"]  # The loss that `transformers` adds.
    command(["sft", *map(str, paths), "--output_dir", str(folder / "run"), *_ONE_STEP.split(), *flags])
    if os.environ["RANK"] != "0":
        return
    plain, exported = _load(folder / "start"), _load(folder / "run" / "final")
    before, after, gradients = (
        plain.state_dict(),
        exported.state_dict(),
        load_file(folder / "gradients.safetensors"),
    )
    assert before.keys() == after.keys(), (
        f"the export's weights differ: {sorted(before.keys() ^ after.keys())}"
    )
    whole = torch.stack([each.norm() for each in gradients.values()]).norm()
    for name, start in [
        *plain.named_parameters(),
        *((n, b) for n, b in plain.named_buffers() if n in before),
    ]:
        expected = gradients.get(name, torch.zeros(()))
        error = (start.detach().double() - after[name].double() - expected).norm()
        rounding = 1e-6 * (whole + start.detach().double().norm())
        assert error <= _TOLERANCE * expected.norm() + rounding, (
            f"the update of {name} is off by {error:.2g}, where the gradient's norm is {expected.norm():.2g}"
        )
    plain.load_state_dict(after)
    with torch.no_grad():
        ids = max((ids for ids, _ in _documents(folder)), key=len)[None]
        logits = [model(input_ids=ids, use_cache=False).logits for model in (plain, exported)]
    assert torch.allclose(logits[0], logits[1], atol=1e-4), "the export's config gives other logits"


def _load(folder: Path) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], f"{folder.name} lacks {sorted(report['missing_keys'])[:3]}"
    return model


def _documents(folder: Path) -> list[tuple[Tensor, Tensor]]:
    rows = map(json.loads, (folder.parent / "rows.jsonl").read_text().splitlines())
    return [(torch.tensor(row["input_ids"]), torch.tensor(row["loss_mask"]).bool()) for row in rows]


def _read_results(path: Path, settings: str) -> dict[str, Verdict]:
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {each["name"]: Verdict(*each["verdict"]) for each in lines if each["settings"] == settings}


def _sweep(kind: str, names: list[str], options: argparse.Namespace, flags: list[str], shared: Path) -> bool:
    """Whether no architecture fails this check."""
    settings = " ".join([f"{kind} transformers {transformers.__version__} --ranks {options.ranks}", *flags])
    results = _read_results(options.results, settings)
    for name in options.names or [name for name in names if name not in results]:
        verdict = results[name] = _CHECKS[kind](name, shared, options.ranks, flags)
        with options.results.open("a") as file:
            print(json.dumps({"name": name, "settings": settings, "verdict": verdict}), file=file)
        print(f"{kind:<12}{name:<28}{verdict.outcome:<21}{verdict.detail}", flush=True)
        if verdict.outcome not in (FAST, SLOWER, EQUAL):
            shutil.copy(shared / name / "output.txt", options.results.with_name(f"{name}.{kind}.txt"))
        shutil.rmtree(shared / name)
    groups: dict[str, list[str]] = {}
    for name, verdict in sorted(results.items()):
        outcome = f"{SLOWER} ({verdict.detail})" if verdict.outcome == SLOWER else verdict.outcome
        groups.setdefault(outcome, []).append(name)
    for outcome, group in sorted(groups.items()):
        print(f"\n{kind}: {outcome}, {len(group)}: {', '.join(group)}")
    return FAILED not in groups


_CHECKS = {"step": check, "round-trip": check_round_trip}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a `model_type`; give these first")
    parser.add_argument("--only", choices=_CHECKS)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--splits", action="store_true")
    parser.add_argument("--results", type=Path, default=Path("runs/architectures/results.jsonl"))
    options, flags = parser.parse_known_args()
    causal = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    every = list(dict.fromkeys([*causal, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES]))
    if unknown := [name for name in options.names if name not in every]:
        parser.error(f"transformers has no language model called {unknown[0]}")
    os.nice(10)
    if options.splits:
        return print_splits(options.names or MAIN_FAMILIES)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        prepare(shared := Path(temporary))
        names = {"step": causal, "round-trip": every}
        passed = [
            _sweep(kind, names[kind], options, flags, shared)
            for kind in _CHECKS
            if options.only in (None, kind)
        ]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
