"""CUDA graphs, which launch all the kernels of a forward pass in one call."""

import logging
import warnings
from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)

Forward = Callable[[], Tensor]

_not_capturable: WeakSet[nn.Module] = WeakSet()


def can_capture(model: nn.Module, device: torch.device) -> bool:
    return device.type in CAPTURES and model not in _not_capturable


def captured(forward: Forward, model: nn.Module, device: torch.device) -> tuple[Tensor, Forward | None]:
    """Returns the result of `forward`, and a replay that gave the same.

    A second run must change nothing, and the caller must keep alive all that `forward` reads.
    """
    expected = forward()
    try:
        replay = CAPTURES[device.type](forward)
        first, second = (each.float().nan_to_num(0, 0, 0) for each in (expected, replay()))
        error = float((second - first).norm() / first.norm().clamp(min=1e-30))
        if error < 4 * torch.finfo(expected.dtype).eps + 1e-5:  # Some kernels sum in any order.
            return expected, replay
        problem = f"the replay is off by {error:.1e}"
    except RuntimeError as failure:
        problem = str(failure).splitlines()[0]
    _not_capturable.add(model)
    logger.warning("This model samples without CUDA graphs, which is slower: %s.", problem)
    return expected, None


def _capture_on_cuda(forward: Forward) -> Forward:
    # A capture that fails midway leaves the random generator unusable, so look for the usual cause first.
    if _waits_for_device(forward):
        raise RuntimeError("its forward pass waits for the device")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = forward()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def _waits_for_device(forward: Forward) -> bool:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            forward()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught or ())


CAPTURES: dict[str, Callable[[Forward], Forward]] = {"cuda": _capture_on_cuda}
