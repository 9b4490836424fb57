"""Tiny models of architectures that stress a decoder in different ways."""

import copy
from functools import cache

import torch
import transformers as tf

from megatrain.models.hf.architecture import build_model
from megatrain.models.hf.path_check import choose_path
from megatrain.models.language_model import LanguageModel

CPU = torch.device("cpu")
VOCABULARY = 23
COMMON = {
    "vocab_size": VOCABULARY,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
SIZES = COMMON | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**GROUPED),
    "sliding": lambda: tf.MistralConfig(**GROUPED, sliding_window=5),
    "soft_capped": lambda: tf.Gemma2Config(
        **GROUPED, head_dim=8, sliding_window=4, attn_logit_softcapping=1.0, final_logit_softcapping=3.0
    ),
    "gpt2": lambda: tf.GPT2Config(**SIZES),
    "experts": lambda: tf.MixtralConfig(**GROUPED, **EXPERTS),
    "attention_sinks": lambda: tf.GptOssConfig(**GROUPED, **EXPERTS, head_dim=8, sliding_window=4),
    "chunks": lambda: tf.Llama4TextConfig(
        **GROUPED, **EXPERTS, head_dim=8, intermediate_size_mlp=24, attention_chunk_size=4
    ),
    "alibi": lambda: tf.BloomConfig(**SIZES),
    "convolutions": lambda: tf.Lfm2Config(**GROUPED, layer_types=["conv", "full_attention"]),
    "state_space": lambda: tf.MambaConfig(**COMMON, hidden_size=16, num_hidden_layers=2, state_size=4),
    "no_cache": lambda: tf.OpenAIGPTConfig(**SIZES),
}


@cache
def models_of(kind):
    """The model as `transformers` runs it, and a copy on the path that megatrain picks."""
    config = CONFIGS[kind]()
    torch.manual_seed(0)
    plain = tf.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager").eval()
    return plain, LanguageModel(copy.deepcopy(plain), choose_path(config, build_model, CPU))
