"""Imported by the server that ranks are forked from: work that each would otherwise repeat on first use."""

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
