"""Tiny configs of real architectures."""

import transformers

VOCABULARY = 384
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
_DELTA_RULE = {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_ARCHITECTURES = {
    "llama": _SIZES | {"tie_word_embeddings": True},
    "qwen3": _SIZES | {"head_dim": 16},
    "gpt2": _GPT2
    | {"vocab_size": VOCABULARY, "n_positions": 128, "bos_token_id": None, "eos_token_id": None},
    "gemma2": _SIZES
    | {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _SIZES
    | {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma4_text": _SIZES
    | {"head_dim": 8, "global_head_dim": 8, "layer_types": ["full_attention"] * 2}
    | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCABULARY}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "mixtral": _SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5},
    "phi3": _SIZES,
    "granite": _SIZES | {"logits_scaling": 4.0},
    "gpt_oss": _SIZES
    | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "llama4_text": _SIZES
    | _EXPERTS
    | {"head_dim": 8, "intermediate_size_mlp": 40, "no_rope_layers": [1, 0]}
    | {"attention_chunk_size": 4, "floor_scale": 3, "attn_scale": 1.0},
    "deepseek_v3": _SIZES
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "kv_lora_rank": 16, "q_lora_rank": 16}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8},
    "qwen3_moe": _SIZES | _EXPERTS | {"moe_intermediate_size": 16, "router_aux_loss_coef": 0.5},
    "ernie4_5_moe": _SIZES | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": _SIZES | _DELTA_RULE,
    "bamba": _SIZES | _MAMBA | {"attn_layer_indices": [1]},
    "jamba": _SIZES | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "mamba_d_state": 4},
    "bloom": {"vocab_size": VOCABULARY, "hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "falcon_h1": _SIZES
    | {
        "lm_head_multiplier": 0.5,
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 8,
    },
}


def tiny_config(name, **changes):
    return transformers.AutoConfig.for_model(name, **_ARCHITECTURES[name] | changes)


def load_plainly(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, attn_implementation="eager")
