"""The step that gives a language model its attention kernel."""

import math
from dataclasses import replace

from megatrain.building.setup import Setup
from megatrain.kernels.attention_choice import Layer, Workload, attention_operation
from megatrain.models.hf.flops import attention_shapes
from megatrain.models.spec import ModelSpec


def choose_attention(spec: ModelSpec, setup: Setup) -> ModelSpec:
    """Collective. A model and its reference have the same shapes, and so get the same kernel."""
    forward, config = spec.forward, setup.config
    if forward is None or not forward.path.uses_our_attention:
        return spec
    text, ranks, layers = forward.model.config.get_text_config(), setup.mesh.sequence.size, []
    for shape in dict.fromkeys(attention_shapes(text)):
        key_heads = math.ceil(shape.key_heads / ranks)
        heads = key_heads * math.ceil(shape.heads / (ranks * key_heads))
        layers.append(Layer(heads, key_heads, shape.key_size, shape.window or 0))
    work = Workload(
        layers,
        config.data.seq_len,
        softcap=getattr(text, "attn_logit_softcapping", None) or 0.0,
        sinks=any("sink" in name for name in spec.shapes),
        shares_prompts=spec.shares_prompts and forward.path.isolation == "packed",
        whole_rows=not (config.data.isolate_documents or spec.shapes_vary),
    )
    operation = attention_operation(work, setup.mesh.device, setup.precision.working, spec.compiled)
    forward.path = replace(forward.path, attention=setup.kernels.choose(operation))
    return spec
