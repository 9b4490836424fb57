"""What each rank is doing when a run stands still, and which of them holds up the others."""

import gc
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from megatrain.distributed.internals import Collective, recent_collectives
from megatrain.distributed.tree import parent_of
from megatrain.errors import listed

_COLLECTIVES = (
    "torch.distributed",
    "deepspeed.comm",
    "megatrain.distributed",
    "megatrain.parallel.pipeline",
    "megatrain.parallel.collectives",
)
_PASSED_THROUGH = ("threading", "concurrent", "contextlib", "torch._ops")
# Code that may rightly wait for minutes on end.
_PATIENT = (
    *("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch._inductor.async_compile"),
    *("triton.compiler", "triton.runtime.autotuner", "torch.utils.cpp_extension", "subprocess"),
    *("megatrain.inference", "megatrain.tasks.rl.rollout", "megatrain.tasks.rl.rewards"),
    *("megatrain.tasks.rl.tools", "megatrain.tasks.rl.overlap", "megatrain.checkpoint", "megatrain.io"),
    *("huggingface_hub", "fsspec", "bdb", "_pydevd"),
)
_SHOWN_FRAMES = 25

Answer = dict[str, Any]


class Stall(NamedTuple):
    who: str
    stack: str = ""
    is_hang: bool = True
    """Otherwise the rank that the others wait for is at work that may take any time."""


class Call(NamedTuple):
    module: str
    code: CodeType
    line: int


Stack = tuple[Call, ...]
"""A thread's calls, the innermost first."""


def stacks_of(loop: int) -> list[Stack]:
    """Where the loop's thread is, and then where any of autograd's threads for the GPUs is."""
    known = {each.ident for each in threading.enumerate() if not each.name.startswith("Dummy-")} | {loop}
    # On Python 3.11 a garbage collection can let a thread leave the very frame that is being read.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        tops = sys._current_frames()
        stacks = [_stack(tops[each]) for each in (loop, *sorted(tops.keys() - known)) if each in tops]
        tops.clear()  # With this very frame among them, they would keep tensors alive in a cycle.
        return stacks
    finally:
        if was_collecting:
            gc.enable()


def _stack(top: FrameType) -> Stack:
    frames = traceback.walk_stack(top)
    return tuple(Call(each.f_globals.get("__name__") or "", each.f_code, line) for each, line in frames)


def place_of(stacks: Sequence[Stack]) -> int:
    return hash(tuple((id(call.code), call.line) for stack in stacks for call in stack))


def is_in_collective(stack: Stack) -> bool:
    call = next((each for each in stack if not each.module.startswith(_PASSED_THROUGH)), None)
    if call is None:
        return False
    is_deepspeeds_wait = call.module.startswith("deepspeed") and "wait" in call.code.co_name
    return call.module.startswith(_COLLECTIVES) or is_deepspeeds_wait


def is_in_operation(stack: Stack) -> bool:
    """Whether PyTorch has the thread. A whole backward pass may run there without a line of Python."""
    return stack[0].module.startswith("torch.") and not is_in_collective(stack)


def own_answer(loop: int, is_in_step: bool) -> Answer:
    """Between steps, the user's code and the storage take what time they take, but no forward pass does."""
    stacks, collectives = stacks_of(loop), recent_collectives()
    modules = {call.module for stack in stacks for call in stack}
    computes = is_in_step or "torch.nn.modules.module" in modules
    return {
        "called": {each.group: each.number for each in collectives if each.number},
        "unfinished": [each for each in collectives if not each.has_finished][:16],
        "is_in_call": any(map(is_in_collective, stacks)),
        "is_patient": not computes or any(module.startswith(_PATIENT) for module in modules),
        "stack": "".join(map(_shown, stacks)),
    }


def is_at_work(answer: Answer) -> bool:
    return answer["is_patient"] and not (answer["is_in_call"] or answer["unfinished"])


def judge(answers: Mapping[int, Answer], hosts: Sequence[str]) -> Stall:
    """A rank inside a collective waits for another, so the fault lies with those that are inside none.

    Under NCCL a stack doesn't tell which those are, since a call returns before its collective has begun.
    """

    def named(ranks: list[int]) -> str:
        return listed([f"rank {rank} on {hosts[rank]}" for rank in sorted(ranks)], 8)

    # Those below a silent rank in the tree couldn't be asked.
    if silent := [rank for rank in range(len(hosts)) if rank not in answers and parent_of(rank) in answers]:
        return Stall(f"No answer from {named(silent)}: the process is frozen, or its host is cut off.")
    unfinished = {rank: [Collective(*each) for each in answers[rank]["unfinished"]] for rank in answers}
    is_timed = any(each.has_started for own in unfinished.values() for each in own)
    inside = {rank: [c for c in own if c.has_started or not is_timed] for rank, own in unfinished.items()}
    if idle := [rank for rank in answers if unfinished[rank] and not inside[rank]]:
        return Stall(f"Stuck: the GPU of {named(idle)}, which hasn't reached {unfinished[idle[0]][0].name}.")

    newest: Counter[str] = Counter()
    for own in inside.values():
        newest |= Counter({each.group: each.number for each in own})
    suspects = [rank for rank, answer in answers.items() if not (inside[rank] or answer["is_in_call"])]
    is_hang = not suspects or not all(is_at_work(answers[rank]) for rank in suspects)
    suspects = [rank for rank in suspects if not (is_hang and is_at_work(answers[rank]))]
    # If all wait, then some may have called another collective than the one that the rest are in.
    suspects = suspects or [
        rank
        for rank, answer in answers.items()
        if any(number < newest[group] for group, number in answer["called"].items())
    ]
    if not suspects and len(hosts) > 1:
        names = listed(sorted({own[0].name for own in inside.values() if own}) or ["a message"])
        return Stall(f"Every rank waits for {names}, so look at the network.", answers[0]["stack"])
    places = Counter(answers[rank]["stack"] for rank in suspects or answers)
    stack = min(places, key=places.__getitem__)
    stuck = [rank for rank in suspects or answers if answers[rank]["stack"] == stack]
    return Stall(f"Stuck: {'every rank' if len(stuck) == len(hosts) > 1 else named(stuck)}.", stack, is_hang)


def _shown(stack: Stack) -> str:
    calls = reversed(stack[:_SHOWN_FRAMES])
    return "".join(
        traceback.format_list([(code.co_filename, line, code.co_name, None) for _, code, line in calls])
    )
