"""Imported by the server that ranks are forked from: work that each would otherwise repeat on first use."""

from contextlib import suppress
from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import megatrain.cli.train
import megatrain.engines.deepspeed
import megatrain.engines.single_device
import megatrain.planning.automatic
import megatrain.tasks.dpo
import megatrain.tasks.rl.task
import megatrain.tasks.sft  # noqa: F401
from megatrain.config.loading import build_config
from megatrain.models.lora import load_peft

get_checkpoint_conversion_mapping("llama")
build_config()
load_peft()
for family in ("deepseek_v3", "gemma2", "gemma3", "gpt2", "mixtral", "qwen3", "qwen3_moe"):
    import_module(f"transformers.models.{family}.modeling_{family}")
for name in (
    "module_inject.auto_ep_config",
    "module_inject.auto_ep_layer",
    "runtime.zero.muon.muon_optimizer",
):
    with suppress(ImportError):  # `deepspeed.initialize` imports these.
        import_module(f"deepspeed.{name}")
