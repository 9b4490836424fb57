from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers as tf

from megatrain.data.batch import RowImage
from megatrain.data.chat.rows import single_document
from tests.images.families import processor_of
from tests.ranks import run_on_ranks
from tools.benchmarks import plan

TOKENS, IMAGE = 256, 3


def rows_of_an_image(stage, config, mesh, step):
    ids = np.r_[np.full(TOKENS, IMAGE), 5, 6]
    image = RowImage({"pixel_values": torch.zeros(1, 3, 64, 64)}, "", ids[:TOKENS], IMAGE, b"")
    return [single_document(ids, ids != IMAGE, (image,))] * 2, [0, 1]


def measure(configs):
    with patch.object(plan, "_longest_rows", rows_of_an_image):
        return list(map(partial(plan.measured_peak, "sft"), configs))


@pytest.mark.sweep
def test_a_trained_tower_is_planned_within_15_percent(tmp_path):
    processor_of("llava").tokenizer.save_pretrained(tmp_path / "tokenizer")
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    tf.LlavaConfig(
        text_config=tf.LlamaConfig(num_hidden_layers=1, vocab_size=320, **sizes),
        vision_config=tf.CLIPVisionConfig(num_hidden_layers=8, image_size=64, patch_size=4, **sizes),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    ).save_pretrained(tmp_path / "llava")
    processor_of("llava").save_pretrained(tmp_path / "llava")
    shared = {"images.tower": "trained", "precision": "fp32", "train.micro_batch_size": 2}
    cases = [
        plan.Case("sft", "llava", 1, shared | {"model.activation_checkpointing": e}) for e in ("none", "full")
    ]
    configs = [plan.config_of(case, tmp_path, TOKENS + 2) for case in cases]
    (measured,) = run_on_ranks(1, measure, configs)
    peaks = [plan.planned(*each)[1].memory.peak for each in zip(cases, configs, strict=True)]
    assert peaks == pytest.approx(measured, rel=0.15)
