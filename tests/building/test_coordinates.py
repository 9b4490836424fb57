"""Under µP, activations and their changes keep their size as width grows. Without it they don't."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatrain.building.coordinates import check_coordinates
from megatrain.building.setup import Setup
from megatrain.cli.main import main
from megatrain.config.loading import build_config, nest
from megatrain.distributed.mesh import join_mesh
from megatrain.models.hf.architecture import build_model
from megatrain.models.hf.roles import find_roles
from tests.architectures import tiny_config
from tests.ranks import run_on_ranks
from tools.families import MAIN_FAMILIES
from tools.shrinking import shrunken_config

FAMILIES = (*MAIN_FAMILIES, "olmo2", "granite")
PLAIN = {"data.seq_len": 1, "compile": False, "precision": "fp32", "kernels": "plain"}


def failing_activations(settings):
    found = check_coordinates(Setup.of(build_config(nest(settings)), join_mesh("cpu")), (1, 4), steps=3)
    powers = {name: (each.power(each.sizes), each.power(each.changes)) for name, each in found.items()}
    return {name: powers[name] for name, each in found.items() if not each.holds}


@pytest.mark.parametrize(
    ("family", "optimizer", "tied"),
    [
        ("gemma3_text", "muon", True),
        ("qwen3_moe", "adamw", False),
        ("jamba", "adamw", False),
        *(
            pytest.param(family, optimizer, tied, marks=pytest.mark.sweep)
            for family in FAMILIES
            for optimizer, tied in [("adamw", True), ("muon", False)]
        ),
    ],
)
def test_the_main_families_pass_the_coordinate_check(tmp_path, family, optimizer, tied):
    config = shrunken_config(family)
    config.tie_word_embeddings = tied
    config.save_pretrained(tmp_path)
    settings = {"model.path": str(tmp_path), "optim.name": optimizer, "optim.base_width": 64}
    assert run_on_ranks(1, failing_activations, PLAIN | settings) == [{}]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_parameter_of_the_main_families_has_a_role_and_the_ends_silence_the_blocks(family):
    config = shrunken_config(family)
    roles = find_roles(build_model(config), torch.device("cpu"))
    model = AutoModelForCausalLM.from_config(config).eval()
    assert roles.keys() == dict(model.named_parameters()).keys()
    for name, role in roles.items():
        if name.endswith("_proj.weight"):
            assert (role.kind == "readout") == name.endswith("mamba.x_proj.weight"), name
        if role.ends_branch:
            model.get_parameter(name).data.fill_(role.zero)
    first, *later, _ = model(
        torch.arange(5, 9)[None], output_hidden_states=True, use_cache=False
    ).hidden_states
    assert later and all(torch.equal(each, first) for each in later)


def exit_statuses(commands):
    statuses = []
    for words in commands:
        try:
            statuses.append(main(["coordcheck", *words]))
        except SystemExit as error:
            statuses.append(error.code)
    return statuses


def test_the_command_passes_with_mup_and_fails_without(tmp_path):
    tiny_config("llama", hidden_size=128, tie_word_embeddings=False).save_pretrained(tmp_path)
    words = ["--model.path", str(tmp_path), "--device", "cpu", "--multiples", "1", "2"]
    endings = [["--optim.base_width", "64"], ["--multiples", "1"], ["--optim.base_width", "48"], []]
    assert run_on_ranks(1, exit_statuses, [words + each for each in endings]) == [[None, 2, 2, 1]]
