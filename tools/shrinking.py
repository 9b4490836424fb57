"""A tiny config of any `transformers` architecture, with every kind of layer that the full one has.

Heads, key-value heads, experts and layers divide by two, so that every split can take them.
"""

from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from megatrain.models.hf.architecture import is_dropout_key

VOCABULARY, POSITIONS, LAYERS = 384, 128, 4
# As in a real model, a window is too long for a run's start-up check to reach, but the documents pass it.
WINDOW = 32

_KEYS_BY_SIZE = {
    VOCABULARY: "vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input "
    "encoder_hash_byte_group_vocab ngram_vocab_size_base shape_vocab_size pronunciation_vocab_size",
    POSITIONS: "max_position_embeddings n_positions n_ctx max_seq_len context_length max_target_positions",
    WINDOW: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size "
    "local_attention_window_len index_topk indexer_budget floor_scale log_scaling_n_floor "
    "rel_extent",
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size input_embedding_size "
    "output_embedding_size word_embed_proj_dim attention_hidden_size hidden_size_global lru_width input_size "
    "backbone_hidden_size ple_embed_dim out_hidden_size local_attention",
    48: "intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size "
    "mlp_only_intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner dff dim_ff "
    "feed_forward_size",
    # With few heads, many of an indexer's scores are 0, and the tokens that it picks depend on how ties fall.
    28: "index_n_heads index_num_heads indexer_n_heads",
    24: "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size",
    16: "head_dim d_head dim_head kv_channels attention_head_size v_head_dim qk_head_dim swa_head_dim "
    "global_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim "
    "index_head_dim indexer_head_dim "
    "kv_lora_rank q_lora_rank o_lora_rank hc_lowrank laurel_rank adapter_rank router_hidden_size "
    "hidden_size_per_layer_input query_pre_attn_scalar chunk_size mamba_chunk_size prompt_mid_dim "
    "shape_embed_dim pronunciation_embed_dim loop_gate_rank block_multiple_of",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_dt_rank "
    "time_step_rank num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads attention_heads decoder_attention_heads encoder_attention_heads n_head n_heads "
    "num_heads num_kv_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads "
    "linear_num_heads linear_num_value_heads zero_expert_num",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts swa_num_key_value_heads "
    "linear_num_key_heads n_group num_expert_group n_groups o_groups",
    1: "topk_group first_k_dense_replace",
}
_SIZES = {key: size for size, keys in _KEYS_BY_SIZE.items() for key in keys.split()}
_DEPTHS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_blocks", "depth"),
    *("decoder_layers", "encoder_layers", "num_decoder_layers", "num_encoder_layers"),
)
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_BY_MODEL_TYPE: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROTARY | {"mrope_section": [2, 2, 4]}}},
    **{
        name: {"rope_parameters": _ROTARY | {"mrope_section": [2, 3, 3]}}
        for name in ("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text")
    },
    **{
        name: {"rope_parameters": _ROTARY | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}
        for name in ("glm4v_text", "glm4v_moe_text", "glm_ocr_text")
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    # Its selection of keys has a tie wherever a token repeats, so it stays out of reach.
    "doge": {"keep_window_size": 2048},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 8, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 380, "<|extra_200|>": 381}},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": None, "index_layers": None, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    "qwen4_exp_text": {"indexer_n_heads": 28, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": WINDOW, "indexer_compress_ratio": 2},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "local_attn_chunk_length": POSITIONS,
    },
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 6,
        "layers_block_type": ["linear_attention", "hybrid"] * 3,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zaya": {"num_experts_per_tok": 1},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}


def shrunken_config(name: str) -> PreTrainedConfig:
    return CONFIG_MAPPING[name](**_changes(CONFIG_MAPPING[name]()))


def _changes(config: PreTrainedConfig) -> dict[str, Any]:
    """Only these go to the constructor, so that it derives the rest anew."""
    values = {
        field.name: vars(config).get(config.attribute_map.get(field.name, field.name))
        for field in fields(config)
    }
    depth = next((values[key] for key in _DEPTHS if values.get(key)), 0)
    by_layer = {
        key: each for key, each in values.items() if isinstance(each, list) and len(each) == depth > 4
    }
    kept = _kept_layers([each for key, each in by_layer.items() if "type" in key], depth)
    changes: dict[str, Any] = {key: [each[layer] for layer in kept] for key, each in by_layer.items()}
    for key, value in values.items():
        if isinstance(value, PreTrainedConfig):
            changes[key] = {"model_type": value.model_type} | _changes(value)
        elif is_dropout_key(key) and isinstance(value, float):
            changes[key] = 0.0
        elif key in ("is_decoder", "router_aux_loss_coef"):
            changes[key] = True if key == "is_decoder" else 0.1
        elif key in ("bos_token_id", "eos_token_id", "pad_token_id") and value is not None:
            changes[key] = 0
        elif key == "num_key_value_heads":
            changes[key] = 4 if value == values.get("num_attention_heads") else 2
        elif type(value) is int and value > 0 and (key in _SIZES or key in _DEPTHS):
            changes[key] = _SIZES.get(key, LAYERS)
    return changes | _BY_MODEL_TYPE.get(config.model_type, {})


def _kept_layers(kinds: list[list[Any]], depth: int) -> list[int]:
    """The first layer of each kind, and then the last ones."""
    layers = list(zip(*kinds, strict=True))
    firsts = [layers.index(kind) for kind in dict.fromkeys(layers)]
    return sorted(list(dict.fromkeys([*firsts, *reversed(range(depth))]))[:LAYERS])
