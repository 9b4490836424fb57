"""The linear layers of compiled blocks: which of them share a matmul, and how their gradients are summed.

The traced graph is rewritten and not the model, so weights keep their names and shapes, and hooks, adapters
and splits have had their say. Shapes: T tokens, I inputs, O the outputs of all the layers together.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from megatrain.kernels.cpu import onednn
from megatrain.kernels.trials import Kernel, Operation, Unavailable

MATMULS: dict[str, Callable[..., Tensor]] = {"plain": torch.mm, "onednn": onednn.matmul}
# Below so many multiplications in a product, timing shows the machine's noise.
_SMALLEST_TIMED = 2**28

# By the address of the working weights, which is all that an operator sees of a parameter.
_MASTERS: dict[int, Tensor] = {}


@contextmanager
def summing_into(masters: Mapping[int, Tensor]) -> Iterator[None]:
    """A context for an engine's backward pass, in which gradients may go past autograd to `master.grad`.

    Any other backward pass, such as a task's own for a gradient by the inputs, leaves the masters alone.
    """
    _MASTERS.update(masters)
    try:
        yield
    finally:
        _MASTERS.clear()


@dataclass(frozen=True)
class Linears:
    """The kernels that a run chose for its linear layers."""

    matmul: str = "plain"
    fused: bool = False
    """Layers that read the same input, such as q, k and v, share one matmul."""
    sums_gradients: bool = False
    """The matmul adds a weight's gradient to its master's. The engine must use `summing_into`."""

    def rewrite(self, traced: fx.GraphModule) -> None:
        if self == Linears():
            return
        for module in traced.modules():  # A recomputed block is a graph within the graph.
            if isinstance(module, fx.GraphModule):
                for nodes in self._groups(module.graph):
                    self._replace(module.graph, nodes)
                module.recompile()

    def _groups(self, graph: fx.Graph) -> list[list[fx.Node]]:
        groups: dict[Any, list[fx.Node]] = {}
        for node in filter(_is_plain_linear, graph.nodes):
            inputs, weight = map(_value, node.args[:2])
            # An input that is ever changed in place may differ from one layer to the next.
            shared = node.args[0] if self.fused and not inputs._version else node
            groups.setdefault((shared, weight.requires_grad, _value(node).requires_grad), []).append(node)
        return list(groups.values())

    def _replace(self, graph: fx.Graph, nodes: list[fx.Node]) -> None:
        inputs, weights = nodes[0].args[0], [node.args[1] for node in nodes]
        with graph.inserting_before(nodes[0]):
            outputs = graph.call_function(linears, (inputs, weights, self.matmul, self.sums_gradients))
        for index, node in enumerate(nodes):
            with graph.inserting_before(node):
                output = graph.call_function(getitem, (outputs, index))
                if len(node.args) > 2 and node.args[2] is not None:
                    output = graph.call_function(torch.add, (output, node.args[2]))
            output.meta = node.meta
            node.replace_all_uses_with(output)
            graph.erase_node(node)


def _value(node: Any) -> Any:
    return node.meta.get("example_value")


def _is_plain_linear(node: fx.Node) -> bool:
    """Whether it multiplies by a parameter as stored: not dequantized, in float8 or under autocast."""
    if node.target is not F.linear or node.kwargs:
        return False
    stored: Any = node.args[1]
    tensors = [_value(each) for each in (node, *node.args) if each is not None]
    is_parameter = (
        stored.op == "placeholder" and isinstance(tensors[2], nn.Parameter) and tensors[2].ndim == 2
    )
    is_plain = not any(hasattr(each, "__tensor_flatten__") for each in tensors)
    return is_parameter and is_plain and len({each.dtype for each in tensors}) == 1


def linears(inputs: Tensor, weights: Sequence[Tensor], matmul: str, sums_gradients: bool) -> list[Tensor]:
    """Each weight's `F.linear`, from one matmul."""
    joined = project(inputs.reshape(-1, inputs.shape[-1]), list(weights), matmul, sums_gradients)
    parts = joined.view(*inputs.shape[:-1], joined.shape[1]).split([len(each) for each in weights], -1)
    # A model may view or overwrite them as tensors of their own. The compiler drops the needless copies.
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]


def _joined(weights: list[Tensor]) -> Tensor:
    return torch.cat(weights) if len(weights) > 1 else weights[0]


# An operator, or the compiler would keep the joined weights for backward, which undoes their sharding.
@torch.library.custom_op("megatrain::project", mutates_args=())
def project(inputs_TI: Tensor, weights: list[Tensor], matmul: str, sums_gradients: bool) -> Tensor:
    return MATMULS[matmul](inputs_TI, _joined(weights).T)


@project.register_fake
def _(inputs_TI: Tensor, weights: list[Tensor], matmul: str, sums_gradients: bool) -> Tensor:
    return inputs_TI.new_empty(inputs_TI.shape[0], sum(each.shape[0] for each in weights))


@torch.library.custom_op("megatrain::project_backward", mutates_args=())
def _input_gradient(grad_TO: Tensor, weights: list[Tensor], matmul: str, inputs_TI: Tensor | None) -> Tensor:
    """Given the inputs, it also adds the weights' gradients to their masters'."""
    if inputs_TI is not None and _MASTERS:
        for weight, grad in zip(weights, grad_TO.split([len(each) for each in weights], 1), strict=True):
            master = _MASTERS[weight.data_ptr()]
            master.grad = _add_product(master.grad, grad.T, inputs_TI, master.dtype)
    return MATMULS[matmul](grad_TO, _joined(weights))


@_input_gradient.register_fake
def _(grad_TO: Tensor, weights: list[Tensor], matmul: str, inputs_TI: Tensor | None) -> Tensor:
    return grad_TO.new_empty(grad_TO.shape[0], weights[0].shape[1])


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    wider: dict[str, Any] = {} if left.dtype == dtype else {"out_dtype": dtype}
    if total is None:
        return torch.mm(left, right, **wider)
    return torch.addmm(total, left, right, out=total, **wider)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    inputs_TI, weights, ctx.matmul, sums_gradients = inputs
    ctx.needs_input, ctx.trains = inputs_TI.requires_grad, any(each.requires_grad for each in weights)
    # The sums are a side effect, which the compiler keeps only where the operator's result is used.
    ctx.sums = sums_gradients and ctx.trains and ctx.needs_input
    ctx.save_for_backward(inputs_TI if ctx.trains else None, *weights)


def _backward(ctx: Any, grad_TO: Tensor) -> tuple[Any, ...]:
    inputs_TI, *weights = ctx.saved_tensors
    by_inputs, by_weights = None, [None] * len(weights)
    if ctx.needs_input:
        by_inputs = _input_gradient(grad_TO, weights, ctx.matmul, inputs_TI if ctx.sums else None)
    if ctx.trains and not ctx.sums:
        by_weights = list(project(grad_TO.T, [inputs_TI.T], ctx.matmul, False).split(list(map(len, weights))))
    return by_inputs, by_weights, None, None


project.register_autograd(_backward, setup_context=_save)


def _separately(inputs: Tensor, *weights: Tensor) -> list[Tensor]:
    return [F.linear(inputs, weight) for weight in weights]


def _together(matmul: str, inputs: Tensor, *weights: Tensor) -> list[Tensor]:
    return linears(inputs, weights, matmul, False)


@dataclass(frozen=True)
class Projections:
    """Linear layers that read one input, as the example on which candidates are tried."""

    tokens: int
    width: int
    outputs: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def matmul(self, obstacle: str | None = None) -> Operation:
        if self.device.type != "cpu" or self.dtype != torch.float32:
            obstacle = obstacle or "is for fp32 on a CPU"
        other = Unavailable(obstacle) if obstacle else partial(_together, "onednn")
        return self._operation("matmul", {"plain": partial(_together, "plain"), "onednn": other})

    def fusion(self, matmul: str = "plain", obstacle: str | None = None) -> Operation:
        def plain(inputs: Tensor, *weights: Tensor) -> list[Tensor]:
            return [_together(matmul, inputs, weight)[0] for weight in weights]

        fused = Unavailable(obstacle) if obstacle else partial(_together, matmul)
        return self._operation("projections", {"fused": fused, "plain": plain})

    def weight_gradient(
        self, master: torch.dtype = torch.float32, matmul: str = "plain", obstacle: str | None = None
    ) -> Operation:
        def example() -> list[Tensor]:
            total = torch.randn(self.outputs[0], self.width, dtype=master, device=self.device)
            return [total, self._random(self.tokens, self.outputs[0]), self._random(self.tokens, self.width)]

        def in_matmul(total: Tensor, grad: Tensor, inputs: Tensor) -> list[Tensor]:
            return [_add_product(total, grad.T, inputs, master)]

        def plain(total: Tensor, grad: Tensor, inputs: Tensor) -> list[Tensor]:
            return [total.add_(MATMULS[matmul](grad.T, inputs))]

        if self.device.type == "cpu" and self.dtype != master:
            obstacle = obstacle or "needs a GPU for 16-bit weights"
        candidates: dict[str, Kernel | Unavailable] = {
            "in_matmul": Unavailable(obstacle) if obstacle else in_matmul,
            "plain": plain,
        }
        return Operation("weight_gradient", candidates, plain, example, str(self), self.dtype, self._is_small)

    def __str__(self) -> str:
        return f"{self.tokens} tokens from {self.width} to {' + '.join(map(str, self.outputs))} features"

    @property
    def _is_small(self) -> bool:
        return self.tokens * self.width * sum(self.outputs) < _SMALLEST_TIMED

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _operation(self, name: str, candidates: dict[str, Kernel | Unavailable]) -> Operation:
        def example() -> list[Tensor]:
            return [self._random(rows, self.width).requires_grad_() for rows in (self.tokens, *self.outputs)]

        return Operation(name, candidates, _separately, example, str(self), self.dtype, self._is_small)
