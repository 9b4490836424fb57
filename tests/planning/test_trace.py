import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from megatrain.config.schema import OptimConfig
from megatrain.kernels.packing import Group, pack_groups
from megatrain.models.blocks import tune_block
from megatrain.models.hf.architecture import build_model, find_blocks, with_overrides
from megatrain.models.language_model import ForwardPath, LanguageModel
from megatrain.planning.live_memory import LiveMemory, fake_tensors
from megatrain.planning.models import PlannedModel
from megatrain.planning.trace import Tracer
from tests.architectures import tiny_config

_BY_LAYER = {"llama4_text": {"no_rope_layers": [1, 0] * 3, "moe_layers": list(range(6))}}
GROUPS = [Group(np.zeros(1, np.int64), [np.zeros(63, np.int64)])] * 2


@pytest.mark.parametrize("fake", [False, True])
def test_a_storage_counts_once_from_its_first_tensor_to_its_last(fake):
    with fake_tensors() if fake else torch.no_grad(), LiveMemory() as memory:
        whole = torch.empty(1000)
        view = whole[:10]
        whole.double()
        del whole
        assert (memory.now, memory.peak) == (4000, 12000)
        del view
        assert memory.now == 0


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [
        ("llama", "none"),
        ("llama", "selective"),
        ("gemma2", "full"),
        ("mixtral", "none"),
        ("gpt_oss", "none"),
        ("llama4_text", "none"),
    ],
)
def test_two_traced_blocks_give_what_autograd_keeps_in_a_real_pass_through_six(name, checkpointing):
    config = with_overrides(tiny_config(name), {"num_hidden_layers": 6} | _BY_LAYER.get(name, {}))
    tracer = Tracer(PlannedModel(build_model(config), OptimConfig(), "scores"), torch.bfloat16, "cpu")
    phases = tracer.training(GROUPS, checkpointing)

    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for block in find_blocks(model):
        tune_block(block, checkpointing, False)
    memory = LiveMemory()
    memory.ignore(list(model.parameters()))
    with memory:
        LanguageModel(model, ForwardPath()).score(pack_groups(GROUPS, torch.device("cpu"), True))
    assert not tracer.has_failed
    assert max(p.activations for p in phases if p.work == "forward") == pytest.approx(memory.peak, rel=0.05)
    assert [p.place for p in phases if p.work == "reduce"] == [5, 4, 3, 2, 1, 0, -1]


def test_a_model_that_branches_on_its_values_gets_a_formula_of_the_right_size():
    def peak(branches):
        model = build_model(tiny_config("llama", num_hidden_layers=6))
        if branches:
            model.model.norm.register_forward_pre_hook(
                lambda _, inputs: inputs if inputs[0].sum() > 0 else None
            )
        tracer = Tracer(PlannedModel(model, OptimConfig(), "next_token"), torch.bfloat16, "cuda")
        most = max(phase.activations for phase in tracer.training(GROUPS, "none"))
        assert tracer.has_failed == branches
        return most

    assert 0.7 < peak(True) / peak(False) < 2


@pytest.mark.parametrize("name", ["qwen3_5_text", "bamba", "jamba"])
def test_a_hybrids_short_scans_take_the_memory_of_whole_documents_in_every_trace(name):
    config, path = tiny_config(name), ForwardPath("hybrid")
    groups = [Group(np.zeros(1, np.int64), [np.zeros(63 if name == "jamba" else 511, np.int64)])]
    tracer = Tracer(PlannedModel(build_model(config), OptimConfig(), "scores", path), torch.float32, "cpu")
    first, second = (tracer.training(groups, "none") for _ in range(2))
    model, memory = AutoModelForCausalLM.from_config(config), LiveMemory()
    memory.ignore(list(model.parameters()))
    with memory:
        LanguageModel(model, path).score(pack_groups(groups, torch.device("cpu"), False))
    assert first == second and not tracer.has_failed
    assert max(p.activations for p in first if p.work == "forward") == pytest.approx(memory.peak, rel=0.1)
