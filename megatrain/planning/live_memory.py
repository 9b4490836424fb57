"""Counting the bytes of live tensors, real or fake. Every use of PyTorch's private tracing names is here."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type


def fake_tensors() -> FakeTensorMode:
    """A mode in which new tensors have shapes and storages but no memory, and operators compute nothing."""
    return FakeTensorMode(allow_non_fake_inputs=True)


class LiveMemory(TorchDispatchMode):
    """Counts each storage that an operator returns, until it is freed. An operator's scratch is unseen."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._ignored: list[torch.UntypedStorage] = []

    def ignore(self, tensors: Sequence[Tensor]) -> None:
        """These would otherwise count as soon as an operator returned a view of them."""
        self._ignored += [tensor.untyped_storage() for tensor in tensors]
        self._sizes |= {id(storage): storage.nbytes() for storage in self._ignored}

    def note(self, holder: object, size: int) -> None:
        """A storage or an opaque tensor has that many bytes now."""
        key = id(holder)
        if key not in self._sizes:
            weakref.finalize(holder, self._release, key).atexit = False
        change, self._sizes[key] = size - self._sizes.get(key, 0), size
        self.now += change
        self.peak = max(self.peak, self.now)

    def _release(self, key: int) -> None:
        size = self._sizes.pop(key)
        self.now -= size

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(is_traceable_wrapper_subclass_type(kind) for kind in types):
            return NotImplemented  # A DTensor comes back as operators on its local tensors.
        if function is torch.ops._c10d_functional.wait_tensor.default and isinstance(args[0], FakeTensor):
            return args[0]  # As the real one does.
        result = function(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if not isinstance(tensor, Tensor):
                continue
            if not isinstance(tensor, FakeTensor) and tensor.is_mkldnn:
                self.note(tensor, tensor.numel() * tensor.element_size())
            elif isinstance(tensor, FakeTensor) or not tensor.is_meta:
                storage = tensor.untyped_storage()
                self.note(storage, storage.nbytes())
        return result
