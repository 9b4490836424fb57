"""Which parameters FSDP gathers and reduces together, when, and over which ranks."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_map_only

from megatrain.distributed.agreement import Ranks
from megatrain.distributed.mesh import Mesh
from megatrain.engines.root import Root
from megatrain.models.hf.architecture import base_model
from megatrain.models.hf.mtp import prediction_layers
from megatrain.models.spec import ModelSpec

T = TypeVar("T")


class Grid(NamedTuple):
    """The ranks that hold one slice of a parameter, as replicas of so many shards."""

    mesh: DeviceMesh
    replicas: Ranks

    @classmethod
    def of(cls, mesh: Mesh, shards: int) -> "Grid":
        """Collective."""
        return cls(mesh.sharding(shards), mesh.hybrid(shards)[0])

    @property
    def shards(self) -> int:
        return self.mesh["shard"].size()


class _Around(nn.Module):
    """It has FSDP gather a module's parameters around any call, without a change to the model's tree."""

    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        self.owner = owner

    def forward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)


class Units:
    """A block is a unit, or two if it has a share of experts. So may the embeddings and the output layer be.

    The root has all other parameters.
    """

    def __init__(
        self, spec: ModelSpec, dense: Grid, of_experts: Grid, reshards: bool, trains: bool, **options: Any
    ) -> None:
        self._options, self._is_on_gpu = options, dense.mesh.device_type == "cuda"
        self._tables: list[Any] = [_Around(each) for each in spec.tables if reshards and trains]
        self.root: Any = Root(spec.module, [*spec.blocks, *self._tables], in_graph=False)
        self.root.model = spec.module
        experts = {
            parameter
            for name, parameter in spec.module.named_parameters()
            if of_experts.mesh.size() < dense.mesh.size()
            and spec.placements
            and spec.placements[name].is_expert
        }
        self.of_block: dict[nn.Module, list[Any]] = {}
        for block in spec.blocks:
            if own := experts.intersection(block.parameters()):
                # Experts go outside: a reduction waits for the one before it, which should be the small one.
                inner = self._shard(_Around(block), dense, reshards, own)
                self._shard(block, of_experts, reshards, set(block.parameters()) - own)
                self.of_block[block], block.forward = [block, inner], partial(inner, block.forward)
            else:
                self.of_block[block] = [self._shard(block, dense, reshards)]
        for table in self._tables:
            self._shard(table, dense, reshards=False)
        self.root.around = nn.ModuleList(
            [*self._tables, *(u for some in self.of_block.values() for u in some[1:])]
        )
        self._shard(self.root, dense, False, [each for table in self._tables for each in table.parameters()])
        self.all: list[Any] = [
            *(unit for some in self.of_block.values() for unit in some),
            *self._tables,
            self.root,
        ]
        # Not every pass runs the prediction layers, and a gather that none uses would go stale.
        further = prediction_layers(spec.module)
        chain = [units for block, units in self.of_block.items() if block not in further]
        if self._tables:
            self._gather_tables_while_needed(spec.module, chain[-1][0])
        self._prefetch(chain, ends_with_head=bool(self._tables and not further))

    def training(self, compute: Callable[[], Tensor]) -> Tensor:
        """`compute`'s loss, with each unit gathered as it comes."""
        return self.root(partial(self._with_embeddings, compute))

    def inferring(self, compute: Callable[[], T]) -> T:
        """Within the root's call, for code that may read the tables at any time."""
        for table in self._tables:
            table.unshard()
        return compute()

    def _with_embeddings(self, compute: Callable[[], Tensor]) -> Tensor:
        for embeddings in self._tables[:1]:
            embeddings(lambda: None)
        return compute()

    def _shard(self, module: nn.Module, grid: Grid, reshards: bool, ignored: Collection[Any] = ()) -> Any:
        return fully_shard(
            module,
            mesh=grid.mesh,
            reshard_after_forward=reshards,
            shard_placement_fn=lambda each: Shard(shard_axis(each.shape, grid.shards)),
            ignored_params=set(ignored),
            **self._options,
        )

    def _gather_tables_while_needed(self, model: Any, last_block: nn.Module) -> None:
        """The embeddings are whole before the blocks, and the output layer until backward reaches them."""
        embeddings, head = self._tables

        def free_embeddings(*_: Any) -> None:
            if torch.is_grad_enabled():
                embeddings.reshard()

        def gather_head(_: nn.Module, __: Any, output: Any) -> Any:
            return (
                head(partial(tree_map_only, Tensor, Tensor.clone), output)
                if torch.is_grad_enabled()
                else None
            )

        embeddings.set_unshard_in_backward(False)
        embeddings.owner.register_forward_pre_hook(lambda *_: embeddings.unshard())  # For prediction layers.
        for block in self.of_block:
            block.register_forward_pre_hook(free_embeddings, prepend=True)
        last_block.register_forward_hook(gather_head)
        # Text may not reach the last block, which can be a layer for images or sound.
        base_model(model).register_forward_hook(lambda *_: head.unshard())

    def _prefetch(self, chain: list[list[Any]], ends_with_head: bool) -> None:
        for earlier, later in pairwise([self._tables[:1], *chain, self._tables[1:]]):
            for unit in earlier[-1:] if self._is_on_gpu else ():
                unit.set_modules_to_forward_prefetch(later)
        # Backward, FSDP by itself fetches just the unit before, which may be needed at once or be whole.
        for earlier, later in pairwise(chain):
            for unit in later if len(earlier + later) > 2 else ():
                unit.set_modules_to_backward_prefetch(earlier)
        if ends_with_head:
            self.root.set_modules_to_backward_prefetch(chain[-1])


def shard_axis(shape: Sequence[int], shards: int) -> int:
    """FSDP pads the first axis to a multiple of the ranks, which would multiply a short stack of experts."""
    return int(len(shape) == 3 and shape[0] % shards != 0 and shape[1] % shards == 0)
