"""The share of a step in which each recipe's GPU idles, on the timeline of `tools/trace_step.py`."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_TUNED = "--stage {} --model.path configs/recipes/architectures/{}"
# A pipeline's rank is in a middle stage, which has messages on both sides.
RECIPES = {
    "pretrain-135m": "--gpus 1",
    "pretrain-1b": "--gpus 8",
    "pretrain-8b": "--gpus 64",
    "pretrain-8b-256k": "--gpus 64",
    "pretrain-qwen3.5-9b-256k": "--gpus 64",
    "pretrain-70b-64k": "--gpus 512",
    "pretrain-405b": "--gpus 1024 --rank 512",
    "pretrain-qwen3-30b-a3b": "--gpus 64",
    "pretrain-deepseek-v3": "--gpus 1024 --rank 512",
    "sft-70b-lora": f"--gpus 16 {_TUNED.format('sft', 'llama-70b')}",
    "sft-70b-qlora": f"--gpus 2 --gpu_memory 48GB {_TUNED.format('sft', 'llama-70b')}",
    "sft-gpt-oss-20b": f"--gpus 16 {_TUNED.format('sft', 'gpt-oss-20b')}",
    "grpo-8b": f"--gpus 8 {_TUNED.format('rl', 'llama-8b')}",
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    options, more = parser.parse_known_args(arguments)
    print("| Recipe | Idle | If all else were fused | Step | Planned | Largest causes |\n" + "|---" * 6 + "|")
    for name in options.recipes:
        flags = ["--config", f"configs/recipes/{name}.yaml", *RECIPES[name].split(), "--json", *more]
        command = [sys.executable, "tools/trace_step.py", *flags]
        output = subprocess.run(command, cwd=_ROOT, check=True, text=True, stdout=subprocess.PIPE).stdout
        step = json.loads(output.splitlines()[-1])
        causes = ", ".join(f"{cause} {share:.1%}" for cause, share in [*step["idle_by_cause"].items()][:3])
        shares = f"{step['idle_share']:.1%} | {step['idle_share_if_fused']:.1%}"
        print(
            f"| {name} | {shares} | {step['step_s']:.1f} s | {step['planned_s']:.1f} s | {causes} |",
            flush=True,
        )
