"""Whether the best learning rate carries from a base model to wider and deeper ones under µP."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from tools.benchmarks import tiny


class Case(NamedTuple):
    family: str
    own: dict[str, Any]
    optim: dict[str, Any]
    sizes: list[tuple[int, int]]
    """Multiples of the base width and depth."""


_ADAMW = {"name": "adamw", "schedule": "linear", "warmup": "5%"}
_TIED = {"tie_word_embeddings": True, "query_pre_attn_scalar": tiny.HEAD_SIZE}
CASES = {
    "llama-muon": Case("llama", {}, tiny.RECIPE, [(8, 1), (1, 4)]),
    "llama-adamw": Case("llama", {}, _ADAMW, [(8, 1), (1, 4)]),
    "gemma3": Case("gemma3_text", _TIED, tiny.RECIPE, [(4, 1)]),
    "mixture": Case("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}, tiny.RECIPE, [(4, 1)]),
}
_DEPTH, _FIRST_RATE = 2, 0.032
# The first seed alone doesn't rank rates whose losses are this close.
_CLOSE = 1.005


def loss_of(options: argparse.Namespace, name: str, size: tuple[int, int]) -> tiny.Loss:
    case = CASES[name]
    model = tiny.architecture(
        options.folder, case.family, options.width * size[0], _DEPTH * size[1], **case.own
    )

    def loss(rate: float, seed: int) -> float:
        def train(run: Path) -> Path:
            optim = case.optim | {"lr": rate, "base_width": options.width, "base_depth": _DEPTH}
            return tiny.pretrain(run, model, optim, options.steps, seed)

        run = f"{name}-{options.width}-{model.name}-{options.steps}-{rate:g}-{seed}"
        return tiny.held_out_loss(options.folder, run, train)

    return loss


def measure(options: argparse.Namespace, name: str) -> None:
    carried = None
    for size in [(1, 1), *CASES[name].sizes]:
        loss = loss_of(options, name, size)
        first = tiny.bracket(loss, carried or _FIRST_RATE)
        rivals = [rate for rate in first if first[rate] <= _CLOSE * min(first.values()) or rate == carried]
        means = {rate: tiny.mean(loss, rate) for rate in rivals} if rivals[1:] else first
        best = min(means, key=means.__getitem__)
        carried = carried or best
        cells = [name, options.width * size[0], _DEPTH * size[1], f"{best:g}", f"{means[best]:.3f}"]
        tried = ", ".join(f"{rate:g}: {each:.3f}" for rate, each in sorted(first.items()))
        tiny.print_row([*cells, f"{means[carried] / means[best] - 1:.2%}", tried])


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--width", type=int, default=32, help="the base width")
    parser.add_argument("--steps", type=int, default=150)
    options = tiny.parse(parser, arguments)
    tiny.print_row(["Case", "Width", "Blocks", "Best rate", "Its loss", "Cost of carrying", "The first seed"])
    for name in options.cases:
        measure(options, name)
