"""Every shard starts from the source, an initializer or the task's own value, and none from nothing."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import megatrain
from megatrain.building.build import build, language_spec, meta_model
from megatrain.building.setup import Setup
from megatrain.building.start import StartingModel
from megatrain.config.schema import Config
from megatrain.distributed.mesh import Mesh
from megatrain.errors import UserError
from tests.architectures import load_plainly, tiny_config
from tests.ranks import run_on_ranks
from tests.runs import ZERO, config_for, settings_for, tensors, train

CPU = torch.device("cpu")
GAIN, MIX = "model.norm.gain", "model.layers.1.mlp.mix.weight"


class WithAdditions(megatrain.LanguageTask):
    def model(self):
        model = super().model()
        norm, mlp = model.model.norm, model.model.layers[1].mlp
        norm.gain, mlp.mix = nn.Parameter(torch.full((32,), 1.5)), nn.Linear(32, 32, bias=False)
        norm.register_forward_hook(lambda layer, _, output: output * layer.gain)
        mlp.register_forward_hook(lambda layer, _, output: output + layer.mix(output))
        return model

    def loss(self, model, batch, step):
        return -model.log_probs(batch)


def train_with_additions(*runs):
    for settings in runs:
        megatrain.train(WithAdditions(), settings)


def test_a_tasks_own_parameters_start_at_its_values_train_and_reach_its_next_run(assets, tmp_path):
    def run(name, changes):
        return settings_for(assets, "sft", tmp_path / name, {"train.max_steps": 2} | changes)

    layouts = {"full": {}, "scratch": {"model.from_scratch": True} | ZERO[3], "lora": {"lora.rank": 2}}
    unstarted = {"train.stop_after": 0}
    runs = [run(f"{name}0", changes | unstarted) for name, changes in layouts.items()]
    runs += [run(name, layouts[name]) for name in ("full", "lora")]
    parents = {"after_full": "full/final", "after_lora": "lora"}
    runs += [run(name, unstarted | {"model.path": str(tmp_path / path)}) for name, path in parents.items()]
    run_on_ranks(2, train_with_additions, *runs)

    first = tensors(tmp_path / "full0")
    assert 0 < first[MIX].abs().max() <= 32**-0.5  # As `nn.Linear` draws it.
    for name in layouts:
        start = tensors(tmp_path / f"{name}0")
        assert (start[GAIN] == 1.5).all() and start[MIX].equal(first[MIX]), name
    for name in ("full", "lora"):
        result, following = load_file(tmp_path / name / "final/model.safetensors"), f"after_{name}"
        for key in (GAIN, MIX):
            assert not result[key].equal(first[key])
            assert tensors(tmp_path / following)[key].equal(result[key])


def test_a_model_whose_own_parameters_train_beside_adapters_is_not_its_own_reference(assets):
    class Unchanged(WithAdditions):
        model = megatrain.LanguageTask.model

    config = config_for("sft", settings_for(assets, "sft", "unused", {"lora.rank": 2}))
    for task, expected in ((Unchanged(), True), (WithAdditions(), False)):
        task.uses_reference = True
        task.configure_run(config)
        assert task.policy_is_reference == expected


def spec_of(assets, change=lambda model: None, **settings):
    config = Config(model={"path": str(assets / "llama"), **settings}, data={"seq_len": 16}, engine="fsdp")
    start = StartingModel.of(config, chat=False)
    change(model := meta_model(start))
    return language_spec(model, start, CPU, has_values=False), Setup.of(config, Mesh(CPU))


@pytest.mark.parametrize("from_scratch", [False, True])
def test_a_parameter_that_a_task_leaves_without_values_is_refused(assets, from_scratch):
    def wrap(model):
        model.model.norm = nn.Sequential(model.model.norm)

    with pytest.raises(UserError, match=r"gives no values to model\.norm\.0\.weight"):
        build(*spec_of(assets, wrap, from_scratch=from_scratch))


def test_filling_fails_if_the_weights_pass_over_a_parameter(assets):
    spec, setup = spec_of(assets)

    def all_but_one(names):
        return (each for each in spec.weights(names) if each[0] != "model.norm.weight")

    with pytest.raises(RuntimeError, match=r"nothing gave a starting value to model\.norm\.weight"):
        build(replace(spec, weights=all_but_one), setup)


def saved_without_spare_rows(assets, folder, family, **sizes):
    """A model with no row to spare, so that a new token needs a new one."""
    tokenizer = AutoTokenizer.from_pretrained(assets / "llama")
    sizes = {key: len(tokenizer) if value == "tokens" else value for key, value in sizes.items()}
    shared = tiny_config("llama").to_diff_dict()
    shared = {key: shared[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers")}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shared | heads | sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, len(tokenizer)


def test_per_layer_embeddings_grow_with_the_vocabulary_and_train_under_lora_too(assets, tmp_path):
    sizes = {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": "tokens"}
    sizes["layer_types"] = ["sliding_attention", "full_attention"]
    model, known = saved_without_spare_rows(assets, tmp_path / "model", "gemma4_text", **sizes)
    changes = {"model.path": str(tmp_path / "model"), "train.max_steps": 1}
    changes["chat.special_tokens"] = ["<new>"]
    (tmp_path / "new.jsonl").write_text('{"prompt": "the <new> cat", "completion": "a dog"}\n' * 5)
    changes["data.train"] = str(tmp_path / "new.jsonl")
    kinds = {"start": {"train.stop_after": 0}, "full": {}, "lora": {"lora.rank": 2}}
    train(1, "sft", *(settings_for(assets, "sft", tmp_path / n, changes | own) for n, own in kinds.items()))

    before = model.model.embed_tokens_per_layer.weight.detach()
    start = tensors(tmp_path / "start")["model.embed_tokens_per_layer.weight"]
    assert start.equal(torch.cat([before, before.mean(0, keepdim=True)]))
    for name in ("full", "lora"):
        result = load_plainly(tmp_path / name / "final")
        assert not result.model.embed_tokens_per_layer.weight[known].equal(start[known])
        assert result(torch.tensor([[5, known]])).logits.shape == (1, 2, known + 1)


def test_a_table_of_each_tokens_experts_grows_with_valid_entries(assets, tmp_path):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "q_lora_rank": 8}
    sizes |= {"o_groups": 1, "o_lora_rank": 8, "num_key_value_heads": 1, "head_dim": 64}
    model, known = saved_without_spare_rows(assets, tmp_path, "deepseek_v4", **sizes)
    name, table = next((name, each) for name, each in model.named_buffers() if name.endswith("tid2eid"))
    table.copy_(torch.rand(known, 4).argsort()[:, :2])
    model.save_pretrained(tmp_path)
    config = Config(model={"path": str(tmp_path)}, data={"seq_len": 16}, chat={"special_tokens": ["<new>"]})
    start = StartingModel.of(config, chat=True)
    ((_, grown),) = language_spec(meta_model(start), start, CPU, has_values=False).weights([name])
    assert grown.shape == (known + 1, 2) and grown[:known].equal(table)
    assert grown[known].tolist() in table.tolist()
