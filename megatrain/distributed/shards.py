"""A rank's part of a tensor, described in the tensor's true shape."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from megatrain.distributed.agreement import Ranks


@dataclass(frozen=True)
class Box:
    """A rectangular region. `values` is a view of live memory, so writing to it loads the region."""

    offsets: tuple[int, ...]
    values: torch.Tensor

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offsets, self.values.shape, strict=True))


@dataclass(frozen=True)
class Shard:
    """Every rank has a shard of every tensor, though perhaps one without boxes."""

    shape: tuple[int, ...]
    boxes: tuple[Box, ...]
    is_replica: bool = False
    """Another rank holds the same boxes, and is the one that saves them."""

    @classmethod
    def whole(cls, tensor: torch.Tensor, is_replica: bool = False) -> "Shard":
        return cls(tuple(tensor.shape), (Box((0,) * tensor.ndim, tensor.detach()),), is_replica)

    @classmethod
    def from_flat_range(cls, shape: tuple[int, ...], start: int, values: torch.Tensor) -> "Shard":
        """The shard that is `values` at `start` of the flattened tensor: at most 2·ndim - 1 boxes."""
        return cls(shape, tuple(_boxes_of_range(shape, start, values.detach())))

    def fill_from(self, whole: torch.Tensor) -> None:
        for box in self.boxes:
            box.values.copy_(whole[box.slices])

    def fill_rows(self, first: int, rows: torch.Tensor) -> None:
        """Fill what lies in some rows of the whole tensor. A scalar is one row."""
        for box in self.boxes:
            values, (own, *others) = torch.atleast_1d(box.values), box.slices or (slice(0, 1),)
            start, stop = max(own.start, first), min(own.stop, first + len(rows))
            if start < stop:
                region = (slice(start - first, stop - first), *others)
                values[start - own.start : stop - own.start].copy_(rows[region])


@dataclass(frozen=True)
class Placement:
    """The slice of a parameter that a split model has in its place, and that an engine then shards."""

    shape: tuple[int, ...]
    """The parameter's true one."""
    region: tuple[range, ...]
    copies: Ranks
    """They hold the same slice, each with a part of its gradient."""
    is_trained: bool
    is_held: bool
    """Whether this pipeline stage has the parameter."""
    dtype: torch.dtype | None = None
    """The type of a quantized parameter."""
    is_expert: bool = False
    """It is a share of a layer's experts. FSDP shards any other slice over the expert ranks too."""

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(side.start, side.stop) for side in self.region)


@dataclass(frozen=True)
class LocalShard:
    """This rank's boxes of a parameter, and where an engine keeps their values."""

    layout: Shard
    """Its boxes view one flat tensor on the meta device."""
    holder: torch.Tensor
    """The tensor that the optimizer updates, which may hold many parameters' shards."""
    extent: slice
    """That flat tensor's place in the flattened holder."""

    @classmethod
    def of_range(
        cls,
        shape: tuple[int, ...],
        start: int,
        length: int,
        holder: torch.Tensor,
        offset: int = 0,
        is_replica: bool = False,
    ) -> "LocalShard":
        """`length` values from `start` of the flattened parameter, kept from `offset` of the holder."""
        layout = Shard.from_flat_range(shape, start, torch.empty(length, device="meta"))
        return cls(replace(layout, is_replica=is_replica), holder, slice(offset, offset + length))

    @classmethod
    def of_box(
        cls, shape: tuple[int, ...], offsets: tuple[int, ...], holder: torch.Tensor, is_replica: bool
    ) -> "LocalShard":
        box = Box(offsets, torch.empty(holder.shape, device="meta"))
        return cls(Shard(shape, (box,), is_replica), holder, slice(0, holder.numel()))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def placed(self, placement: Placement | None) -> "LocalShard":
        """This shard of a slice, as a shard of the parameter."""
        if placement is None:
            return self
        boxes = tuple(
            Box(tuple(side[at] for side, at in zip(placement.region, box.offsets, strict=True)), box.values)
            for box in self.layout.boxes
        )
        is_replica = self.layout.is_replica or not placement.copies.is_first
        return replace(self, layout=Shard(placement.shape, boxes, is_replica))

    def within(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its values, flat, in the holder or in a tensor like it: its gradient or optimizer state."""
        return tensor.detach().view(-1)[self.extent]

    def boxed(self, flat: torch.Tensor) -> Shard:
        """Views of values that are ordered as `within` gives them."""

        def view(like: torch.Tensor) -> torch.Tensor:
            return flat.as_strided(like.shape, like.stride(), flat.storage_offset() + like.storage_offset())

        return replace(self.layout, boxes=tuple(Box(b.offsets, view(b.values)) for b in self.layout.boxes))

    def shard_of(self, tensor: torch.Tensor) -> Shard:
        return self.boxed(self.within(tensor))


def _boxes_of_range(shape: tuple[int, ...], start: int, values: torch.Tensor) -> Iterator[Box]:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not shape and values.numel():
        yield Box((), values.view(()))
    while shape and values.numel():
        offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(a for a, stride in enumerate(strides) if start % stride == 0 and stride <= values.numel())
        count = min(shape[axis] - offsets[axis], values.numel() // strides[axis])
        length = count * strides[axis]
        yield Box(offsets, values[:length].view(*[1] * axis, count, *shape[axis + 1 :]))
        start, values = start + length, values[length:]
