import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatrain.models.hf.images import frozen_towers, image_inputs
from megatrain.models.hf.tower_flops import TowerFlops
from tests.images.families import load_whole, picture, save_family
from tests.runs import config_for, task_for


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "smolvlm"])
def test_a_towers_count_is_pytorchs(tmp_path, family):
    settings = save_family(family, tmp_path) | {"data.train": "unused"}
    image = task_for("sft", config_for("sft", settings)).start.images.process(picture(0))
    model, ids = load_whole(tmp_path), torch.tensor(image.ids)[None]
    model.get_encoder("image").use_head = False  # As in Gemma's releases: nothing reads SigLIP's pooling.

    def counted(**inputs):
        with FlopCounterMode(display=False) as counter:
            model(input_ids=ids, use_cache=False, **inputs).logits.sum().backward()
        return counter.get_total_flops()

    for tower in ("frozen", "trained"):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not frozen_towers(model, tower).fullmatch(name))
        inputs = image_inputs(model, [image], ids)
        inputs["pixel_values"].requires_grad_(tower == "trained")  # The count makes no exception of it.
        assert TowerFlops.of(model).count([image]) == pytest.approx(counted(**inputs) - counted(), rel=0.01)
