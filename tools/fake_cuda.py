"""Makes this process one rank of a GPU cluster that isn't there. It can't be undone.

Tensors on the host stay real. Those on the device have no values, and collectives on them move nothing.
"""

import itertools
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # It registers them.
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type

from megatrain.distributed.agreement import Ranks
from megatrain.distributed.mesh import Mesh
from megatrain.kernels.cpu.build import load_native
from tools.timeline.recording import Streams

CUDA = torch.device("cuda", 0)
_H100 = SimpleNamespace(major=9, minor=0, memory_bus_width=5120, memory_clock_rate=2_619_000)
_aten = torch.ops.aten


class FakeDevice(TorchDispatchMode):
    """An operator whose result's shape depends on values, which would wait too, raises."""

    def __init__(self) -> None:
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.operators: Counter[str] = Counter()
        self.waits: list[str] = []
        """The function of ours in which the host would wait for the device, each time."""
        self.streams = Streams()

    def wait(self, *_: Any) -> None:
        ours = (frame for frame, _ in traceback.walk_stack(None))
        codes = (frame.f_code for frame in ours if frame.f_globals["__name__"].startswith("megatrain."))
        self.waits.append(next((code.co_qualname for code in codes), "elsewhere"))
        self.streams.synchronize(self.waits[-1])

    def read(self, tensor: FakeTensor) -> Any:
        self.wait()
        return torch.ones(tensor.shape, dtype=tensor.dtype).tolist()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(is_traceable_wrapper_subclass_type(kind) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if operator is torch.ops.prim.device.default:
            return args[0].device
        if torch._C._get_dispatch_mode(
            torch._C._TorchDispatchModeKey.FAKE
        ):  # DTensor is working out a shape.
            return operator(*args, **kwargs)
        if operator is _aten._pin_memory.default:
            return args[0].clone()
        if operator is _aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return self.read(args[0])
        self.operators[operator.name()] += 1
        if _is_blocking_copy(operator, args, kwargs):
            self.wait()
        with self._fake if kwargs.get("device", torch.device("cpu")).type == "cuda" else nullcontext():
            return operator(*args, **kwargs)


def _is_blocking_copy(operator: Any, args: Any, kwargs: Any) -> bool:
    if operator is _aten._to_copy.default:
        ends, is_queued = (args[0].device, kwargs.get("device") or args[0].device), kwargs.get("non_blocking")
    elif operator is _aten.copy_.default:
        ends, is_queued = (args[1].device, args[0].device), any(args[2:])
    else:
        return False
    kinds = tuple(end.type for end in ends)
    return kinds == ("cuda", "cpu") or (kinds == ("cpu", "cuda") and not is_queued)


@contextmanager
def fake_cluster(rank: int, ranks: int, ranks_per_host: int) -> Iterator[tuple[Mesh, FakeDevice]]:
    device, subgroups = FakeDevice(), dist.new_subgroups_by_enumeration
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    _stand_in_for_cuda(device)
    with (
        patch.object(dist, "new_subgroups_by_enumeration", lambda lists, backend=None: subgroups(lists)),
        patch.object(FakeTensor, "tolist", lambda tensor: device.read(tensor)),
        patch("weakref.getweakrefs", lambda _: []),  # A fake tensor has one, which would bar `set_storage`.
        torch.autograd.set_multithreading_enabled(False),
        device,
    ):
        world = Ranks(rank, ranks, dist.group.WORLD, dist.group.WORLD)
        yield Mesh.data_parallel(world, CUDA, ranks_per_host), device


def onto_fake_device(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Inside `fake_cluster`, for a model that runs without an engine."""
    for module in model.modules():
        for name, each in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.empty(each.shape, dtype=dtype, device=CUDA)))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device=CUDA))


def _stand_in_for_cuda(device: FakeDevice) -> None:
    installed = Path(torch.__file__).parent
    flags = ["-O0", f"-I{installed}/include", f"-L{installed}/lib", "-lc10", "-ltorch_cpu"]
    library = load_native(Path(__file__).with_suffix(".cpp"), flags)
    assert library, "it needs g++"
    library.install()
    torch._C._set_only_lift_cpu_tensors(True)

    streams, numbers = device.streams, itertools.count(1)

    class Event(torch.cpu.Event):
        synchronize, after = device.wait, frozenset[int]()

        def record(self, stream: Any = None) -> None:
            self.after = streams.event((stream or current_stream()).name)

        def wait(self, stream: Any = None) -> None:
            (stream or current_stream()).wait_event(self)

    class Stream(torch.cpu.Stream):
        synchronize = device.wait

        def __init__(self, *_: Any, name: str = "", **__: Any) -> None:
            self.name = name or f"stream {next(numbers)}"

        def record_event(self) -> Any:
            (event := Event()).record(self)
            return event

        def wait_event(self, event: Any) -> None:
            streams.wait(self.name, event.after)

        def wait_stream(self, stream: Any) -> None:
            self.wait_event(stream.record_event())

    def current_stream(*_: Any) -> Any:
        return Stream(name=streams.current)

    torch.accelerator.current_stream = current_stream
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        Event=Event,
        Stream=Stream,
        current_stream=current_stream,
        stream=lambda stream: streams.on(stream.name) if stream else nullcontext(),
        synchronize=device.wait,
        current_device=lambda: 0,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda **_: True,
        get_device_properties=lambda *_: _H100,
        get_device_capability=lambda *_: (9, 0),
    )
