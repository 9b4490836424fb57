"""What commands, configs and scripts lead to, as a record that one version writes and another repeats."""

import io
import json
import os
import re
import runpy
import shlex
import shutil
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import yaml

from megatrain.cli.main import main
from tests.ranks import run_on_ranks

SHIPPED = ("configs", "ds_configs", "examples", "launch")
"""Users copy these, so the archive has them as they were released."""

_TEXT = "--model.path models/llama --data.train data/text.jsonl"
_CHATS = "--model.path models/llama --data.train data/chats.jsonl"
_PAIRS = "--model.path models/llama --data.train data/pairs.jsonl"
_PROMPTS = "--model.path models/toy --data.train data/prompts.jsonl --chat.plain_text"
_RL = f"{_PROMPTS} --rl.reward '{{function: user_code.py:score}}'"
_STAGES = {"pretrain": _TEXT, "sft": _CHATS, "dpo": _PAIRS, "reward": _PAIRS, "rl": _RL}
_SMALL = "--data.seq_len 128 --train.batch_size 2 --train.epochs null --train.max_steps 1 --precision fp32"
_OWN_TEXT = f"{_TEXT} --model.tokenizer null --data.held_out 0.1 {_SMALL}"
_OWN_SUMS = f"--model.path models/llama --data.train data/sums.jsonl --data.held_out 0.3 {_SMALL}"
_OWN_PAIRS = f"{_PAIRS} --data.held_out 0.2 {_SMALL}"
_SHORT_REPLIES = "--rl.max_new_tokens 2"
_BASE_OPTIONS = "--model.trust_remote_code --model.allow_pickle false"

TRAINING = {
    # Each stage's defaults, and those that other keys change.
    **{stage: f"launch/{stage}.py {inputs}" for stage, inputs in _STAGES.items()},
    **{f"{stage}-lora": f"{stage} {inputs} --lora.rank 2 {_SMALL}" for stage, inputs in _STAGES.items()},
    **{name: f"rl {_RL} --rl.algorithm {name} {_SMALL}" for name in ("dr_grpo", "dapo", "rloo", "ppo")},
    "simpo": f"dpo {_PAIRS} --dpo.loss simpo {_SMALL}",
    "sgd": f"pretrain {_TEXT} --data.train '{{path: data/text.jsonl}}' --optim.name sgd {_SMALL}",
    # The shipped files, with small inputs in place of those from the hub.
    **{
        f"{name}.yaml": f"launch/{stage}.py --config configs/{name}.yaml {inputs}"
        for name, stage, inputs in (
            ("pretrain", "pretrain", _OWN_TEXT),
            ("sft", "sft", _OWN_SUMS),
            ("dpo", "dpo", _OWN_PAIRS),
            ("reward", "reward", _OWN_PAIRS),
            ("grpo", "rl", f"{_OWN_SUMS} {_SHORT_REPLIES}"),
            ("recipes/pretrain-135m", "pretrain", _OWN_TEXT),
            ("recipes/pretrain-1b", "pretrain", _OWN_TEXT),
            ("recipes/pretrain-8b", "pretrain", f"{_OWN_TEXT} --fsdp.shard_size 1"),
            ("recipes/sft-70b-lora", "sft", f"{_CHATS} --data.held_out 0.2 {_SMALL}"),
            ("recipes/grpo-8b", "rl", f"{_OWN_SUMS} {_SHORT_REPLIES}"),
        )
    },
    # With the flags that the deepspeed launcher and its users add.
    **{
        f"zero{name}": f"launch/pretrain.py --local_rank=0 {_TEXT} {_SMALL} {flag} ds_configs/zero{name}.json"
        for name, flag in (
            ("0", "--deepspeed"),
            ("1", "--deepspeed --deepspeed_config"),
            *((name, "--ds_config") for name in ("2", "2_offload", "3", "3_offload")),
        )
    },
    **{
        name: f"examples/{name}.py --train.max_steps 2 --eval.max_batches 1 --precision fp32"
        for name in ("captioner", "denoiser", "looped")
    },
}

# Between them these use every flag. What a command prints for programs to read is recorded.
COMMANDS = {
    "plan": "plan sft --gpus 4 --gpu_memory 40GB --gpus_per_host 2 --tflops 100 --model.path models/llama",
    "run": "run configs/pipeline.yaml --check --output_dir out/pipeline --redo sft",
    "eval": "eval runs/start --data.eval data/text_eval.jsonl --precision fp32",
    "eval-stage": "eval reward runs/judge --precision fp32",
    "generate": "generate runs/start --prompt the --system red --max_new_tokens 3 --temperature 0.5 --top_k 9"
    f" --top_p 0.9 --seed 1 --device cpu --precision fp32 --model.revision main {_BASE_OPTIONS}",
    "generate-plain": "generate --model.path runs/ppo --plain --prompt 'a b'"
    " --max_new_tokens 6 --precision fp32",
    "export": f"export runs/mix out/export --dtype bf16 --shard_size 10KB {_BASE_OPTIONS}",
    "export-adapter": "export runs/sft_lora out/export-adapter --adapter",
    "import": "import foreign out/import --model.path models/llama --model.revision main"
    " --model.trust_remote_code",
    "average": f"average runs/mix runs/muon out/average {_BASE_OPTIONS}",
    "inspect": "inspect runs/ppo --verify",
    "data-show": f"data show sft --rows 1 --json {_CHATS} --data.shuffle false",
    "data-stats": f"data stats dpo --json {_PAIRS}",
    "tokenizer": "tokenizer train data/code.parquet --vocab_size 285 --out out/tokenizer --model_type bpe"
    " --text content --sample_chars 100000 --seed 1 --max_bad_rows 1",
    "report": "report runs/mix runs/ppo --out out/report/page.html --x tokens",
    "doctor": "doctor --device cpu --timeout 60",
}

_CHOICES = {
    "resume": "auto never required",
    "compile": "auto true false",
    "device": "auto cpu cuda",
    "engine": "fsdp deepspeed",
    "ds_config": "zero0.json zero1.json zero2.json zero2_offload.json zero3.json zero3_offload.json",
    "precision": "auto fp32 amp_bf16 amp_fp16 pure_bf16 bf16 fp16",
    "model.activation_checkpointing": "none full selective",
    "chat.template": "chatml",
    "chat.train_on": "assistant last all",
    "optim.name": "adamw muon sgd adam nadam radam adamax adadelta adagrad rmsprop",
    "optim.schedule": "cosine linear constant inverse_sqrt wsd",
    "eval.every": "500 2% 0.25epochs 30min 90s 4h",
    "log.trackers": "wandb aim",
    "fsdp.sharding": "full hybrid replicate",
    "dpo.loss": "sigmoid ipo simpo",
    "rl.algorithm": "grpo dr_grpo dapo rloo ppo",
    "rl.average": "sequence token constant",
    "rl.sampler": "gathered sharded",
}


def observe(folder):
    """In a folder with both archives: a flat mapping for each case, or its traceback."""
    cases = {
        **{name: partial(_train, name, line) for name, line in TRAINING.items()},
        **{name: partial(_command, name, line) for name, line in COMMANDS.items()},
        "help": _help,
        "choices": _choices,
    }
    # A program leaves its process group at its end, and DeepSpeed can't join another in the same process.
    alone = [{name: cases.pop(name)} for name in TRAINING if re.search("zero|1b|70b", name)]
    launches = [{"inputs": _write_more_inputs, **cases}, *alone]
    found = (run_on_ranks(1, _attempt_all, folder, each, timeout_s=900)[0] for each in launches)
    return {name: result for each in found for name, result in each.items()}


def _attempt_all(folder, cases):
    os.chdir(folder)
    return {name: _attempt(case) for name, case in cases.items()}


def _attempt(case):
    with redirect_stderr(io.StringIO()) as messages:
        try:
            return case()
        except (Exception, SystemExit):
            return messages.getvalue()[-1000:] + traceback.format_exc(limit=-3)


def run(line):
    """A command of `megatrain`, or a script with its arguments. Returns what it printed."""
    words = shlex.split(line)
    with redirect_stdout(io.StringIO()) as printed, patch.object(sys, "argv", words):
        try:
            runpy.run_path(words[0], run_name="__main__") if words[0].endswith(".py") else main(words)
        except SystemExit as ending:
            if ending.code:
                raise
    return printed.getvalue()


def _write_more_inputs():
    import torch.distributed.checkpoint as dcp
    from transformers import AutoModelForCausalLM

    sums = (json.dumps({"question": f"{n} + 1?", "answer": f"#### {n + 1}"}) + "\n" for n in range(12))
    Path("data/sums.jsonl").write_text("".join(sums))
    Path("out/report").mkdir(parents=True)
    dcp.save(
        {"model": AutoModelForCausalLM.from_pretrained("models/llama").state_dict()}, checkpoint_id="foreign"
    )


def _train(name, line):
    folder = Path("runs" if name in _STAGES else "out", name)
    shutil.rmtree(folder, ignore_errors=True)
    run(f"{line} --train.stop_after 2" + ("" if name in _STAGES else f" --output_dir {folder}"))
    config = re.sub(r"\d{4}-\d\d-\d\d", "today", (folder / "config.yaml").read_text())
    status = json.loads((folder / "status.json").read_text())
    return _flat(
        {
            "config": yaml.safe_load(config),
            "status": status | {"reason": bool(status["reason"])},
            "files": _files(folder),
        }
    )


def _command(name, line):
    printed = run(line)
    found = {"files": _files(Path("out", name))}
    if name.startswith(("eval", "data")):
        found["printed"] = json.loads(printed)
    elif name == "generate-plain":
        found["printed"] = printed
    return _flat(found)


def _help():
    found = {}
    for command in re.findall(r"(?m)^  ([a-z]+) ", run("--help")):
        text = run(f"{command} {'train' * (command == 'tokenizer')} --help")
        found[command] = dict.fromkeys(["--help", *re.findall(r"(?m)^  (--[\w.]+)", text)], True)
    return _flat(found)


def _choices():
    choices = [(key, value) for key, values in _CHOICES.items() for value in values.split()]
    for key, value in choices:
        stage = next((stage for stage in ("rl", "dpo") if key.startswith(stage)), "sft")
        run(f"data show {stage} --rows 1 {_STAGES[stage]} --{key} {value}")
    return {f"{key}={value}": True for key, value in choices}


def _files(folder):
    names = (str(path.relative_to(folder)) for path in folder.rglob("*"))
    return {re.sub(r"(tfevents|rank_).*", r"\1", name): True for name in sorted(names)}


def _flat(value, prefix=""):
    """So that a later version's new keys can be told from changed ones."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not (isinstance(value, dict) and value):
        return {prefix[:-1]: value}
    return {
        key: leaf for name, inner in value.items() for key, leaf in _flat(inner, f"{prefix}{name}.").items()
    }
