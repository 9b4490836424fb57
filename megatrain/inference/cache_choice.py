"""Which KV cache, and so which kernel, a run decodes with.

Shapes: P prompts of S tokens, B sequences of N new tokens, H query heads, K key heads, D head size.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import current_flash_attention_impl
from torch.nn.attention.varlen import varlen_attn

from megatrain.inference.graphs import CAPTURES
from megatrain.inference.kv_cache import KvCache, Scoring
from megatrain.inference.paged_cache import PagedCache
from megatrain.inference.shared_cache import SharedCache
from megatrain.kernels.choice import Kernels
from megatrain.kernels.trials import Kernel, Operation, Unavailable
from megatrain.models.hf.flops import AttentionShape, attention_shapes
from megatrain.models.language_model import LanguageModel

_CACHES: dict[str, type[KvCache]] = {"paged": PagedCache, "matmuls": SharedCache}


class Load(NamedTuple):
    """A typical batch in the middle of decoding."""

    prompts: int = 32
    samples: int = 8
    prompt_length: int = 512
    new_tokens: int = 512


def choose_cache(model: LanguageModel, kernels: Kernels, dtype: torch.dtype, load: Load) -> type[KvCache]:
    """Collective."""
    config = model.model.config.get_text_config()
    if model.path.isolation != "packed" or not (shapes := attention_shapes(config)):
        return SharedCache
    has_sinks = any("sink" in name for name, _ in model.model.named_parameters())
    is_latent = any(each.key_and_value_size != 2 * each.key_size for each in shapes)
    is_unusual = has_sinks or is_latent or bool(getattr(config, "attn_logit_softcapping", None))
    shape = max(shapes, key=lambda each: (each.key_size, bool(each.window)))
    return _CACHES[kernels.choose(decoding_operation(kernels.device, dtype, shape, load, is_unusual))]


def decoding_operation(
    device: torch.device,
    dtype: torch.dtype,
    shape: AttentionShape | None = None,
    load: Load | None = None,
    is_unusual: bool = False,
) -> Operation:
    heads, key_heads, _, window, size = shape or AttentionShape(32, 8, 256, None, 128)
    scoring, missing = Scoring(size**-0.5, window), _paged_is_missing(device, dtype, is_unusual)
    limits = Load(2, 2, 8, 4) if missing or device.type == "cpu" else Load(64, 16, 2048, 1024)
    load = Load(*(max(1, min(pair)) for pair in zip(load or Load(), limits, strict=True)))
    rows, tokens = load.prompts * load.samples, load.prompts * load.prompt_length

    def example() -> list[Tensor]:
        shapes = [
            (key_heads, tokens),
            (key_heads, tokens),
            (rows, heads),
            (rows, key_heads),
            (rows, key_heads),
        ]
        return [torch.randn(*each, size, device=device, dtype=dtype) for each in shapes]

    def reference(keys_KTD: Tensor, values_KTD: Tensor, query_BHD: Tensor, *new_BKD: Tensor) -> Tensor:
        outputs = []
        for row, query_HD in enumerate(query_BHD):
            keys, values = (
                torch.cat([old.chunk(load.prompts, 1)[row // load.samples], _tokens(new[row], load)], 1)
                for old, new in zip((keys_KTD, values_KTD), new_BKD, strict=True)
            )
            seen = keys[:, -(window or 0) :], values[:, -(window or 0) :]
            outputs.append(F.scaled_dot_product_attention(query_HD[:, None], *seen, enable_gqa=True)[:, 0])
        return torch.stack(outputs)

    return Operation(
        "decoding",
        {
            "paged": missing or _last_token(PagedCache, load, scoring),
            "matmuls": _last_token(SharedCache, load, scoring),
        },
        reference,
        example,
        f"{heads}/{key_heads}x{size} heads, window {window}, {load}, {current_flash_attention_impl()}",
        dtype,
        plain="matmuls",
    )


def _paged_is_missing(device: torch.device, dtype: torch.dtype, is_unusual: bool) -> Unavailable | None:
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return Unavailable("needs 16 bits on an Ampere GPU or newer")
    if is_unusual:
        return Unavailable("has no soft caps, sinks or latent attention")
    if "num_splits" not in inspect.signature(varlen_attn).parameters:
        return Unavailable("needs a later PyTorch", "pip install 'torch>=2.13'")
    return None


def _tokens(first_XD: Tensor, load: Load) -> Tensor:
    """New tokens that all differ, (..., N, D), made by rotating the features of one."""
    size, device = first_XD.shape[-1], first_XD.device
    steps, features = torch.arange(load.new_tokens, device=device), torch.arange(size, device=device)
    return first_XD[..., (steps[:, None] + features) % size]


def _last_token(kind: type[KvCache], load: Load, scoring: Scoring) -> Kernel:
    """The first call fills a cache. Every call attends for its last token, as a CUDA graph on a GPU."""
    ready: list[Callable[[], Tensor]] = []

    def kernel(keys_KTD: Tensor, values_KTD: Tensor, query_BHD: Tensor, *new_BKD: Tensor) -> Tensor:
        if not ready:
            prompts, device = load.prompts, query_BHD.device
            cache = kind([load.prompt_length] * prompts, [load.samples] * prompts, load.new_tokens, device)
            cache.store_prompts(keys_KTD, values_KTD)

            def attend() -> Tensor:
                cache.next_layer = 0
                return cache.attend(query_BHD, key_BKD, value_BKD, scoring)

            for step in range(load.new_tokens):
                key_BKD, value_BKD = (each.roll(-step, -1) for each in new_BKD)
                cache.begin_token()
                cache.fix_shapes(0)
                attend()
            # A CUDA graph holds only addresses, so `attend` is kept for the tensors that it refers to.
            ready.extend([CAPTURES[device.type](attend), attend] if device.type in CAPTURES else [attend])
        return ready[0]()

    return kernel
