"""A grown model computes what its source does, in `transformers`, and its new parts learn."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatrain.cli.main import main
from megatrain.growing import grow
from tests.architectures import tiny_config
from tools.shrinking import shrunken_config

IDS = torch.randint(1, 300, (2, 24), generator=torch.Generator().manual_seed(0))
_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 8}
_LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
_BOTH = "--layers 5 --intermediate_size 136"


def saved(folder, name, **changes):
    """In bf16, with norms and biases that are no longer as they began. `~` takes a shrunken config."""
    torch.manual_seed(0)
    config = shrunken_config(name[1:]) if name[0] == "~" else tiny_config(name, **changes)
    config.update(changes if name[0] == "~" else {})
    model = AutoModelForCausalLM.from_config(config)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or key.endswith("bias")):
            tensor += 0.1 * torch.randn_like(tensor)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def grown(source, flags, name="grown"):
    main(["grow", str(source), str(source.parent / name), *flags.split()])
    return source.parent / name


def loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def refusal(capsys, source, flags):
    before = sorted(os.listdir(source.parent))
    with pytest.raises(SystemExit, match="2"):
        grown(source, flags)
    assert sorted(os.listdir(source.parent)) == before
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "changes", "flags"),
    [
        ("llama", {"rope_parameters": _LLAMA_3, "rms_norm_eps": 1e-2, "head_dim": 16}, "--experts 4"),
        ("llama", {"mlp_bias": True, "attention_bias": True}, _BOTH),
        ("~mistral", {"sliding_window": 5}, "--experts 3 --top_k 3"),
        ("qwen3", _WINDOW | {"max_window_layers": 0, "attention_bias": True}, f"--experts 4 {_BOTH}"),
        ("qwen3", _WINDOW | {"tie_word_embeddings": True}, "--experts 4 --top_k 2"),
        ("qwen3", _WINDOW | {"max_window_layers": 1}, "--layers 5"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, _BOTH),
        ("gemma3_text", {}, _BOTH),
        ("phi3", {}, _BOTH),
        ("gpt_oss", {}, _BOTH),
        ("deepseek_v3", {"first_k_dense_replace": 1}, _BOTH),
        ("qwen3_moe", {"mlp_only_layers": [0]}, _BOTH),
        ("qwen3_5_text", {}, _BOTH),
        ("~olmo2", {}, "--layers 6"),
        # Its routing bias would leave some experts without a token.
        pytest.param("~ernie4_5_moe", {"moe_k": 8}, _BOTH, marks=pytest.mark.sweep),
        pytest.param("~llama4_text", {"moe_layers": [1, 3]}, "--layers 8", marks=pytest.mark.sweep),
        *(
            pytest.param(f"~{name}", {}, "--layers 9 --intermediate_size 272", marks=pytest.mark.sweep)
            for name in (
                *("qwen2", "gemma2", "smollm3", "mixtral", "glm4_moe", "qwen3_next", "jamba"),
                *("bamba", "granitemoehybrid", "gpt_neox", "opt", "falcon", "cohere2"),
            )
        ),
    ],
)
def test_the_logits_stay_and_every_new_part_learns(tmp_path, name, changes, flags):
    source = saved(tmp_path / "source", name, **changes)
    small, large = loaded(source), loaded(out := grown(source, flags))
    with torch.no_grad():
        torch.testing.assert_close(large(IDS).logits, small(IDS).logits, rtol=0, atol=1e-5)
    assert large.num_parameters() > small.num_parameters() and large.config.architectures == [
        type(large).__name__
    ]
    assert "--layers" not in flags or f"--layers {large.config.num_hidden_layers}" in flags
    assert {each.dtype for each in load_file(out / "model.safetensors").values()} == {torch.bfloat16}

    optimizer = torch.optim.Adam(large.parameters(), lr=1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        large(IDS, labels=IDS, use_cache=False).loss.backward()
        optimizer.step()
    trained = {key: each for key, each in large.named_parameters() if "correction_bias" not in key}
    matrices = {key: each for key, each in trained.items() if each.ndim > 1 and "wpe" not in key}
    assert [key for key, each in matrices.items() if not each.grad.any()] == []
    for key, each in matrices.items():
        if "mlp" in key and "bias" not in key:  # No two experts are the same, and no two features.
            assert all(each.unique(dim=axis).shape == each.shape for axis in range(each.ndim)), key
    assert len({each.detach().numpy().tobytes() for each in matrices.values()}) == len(matrices)


def test_new_layers_are_spread_out_and_keep_the_pattern_of_kinds(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    source = saved(tmp_path / "source", "gemma3_text", num_hidden_layers=4, layer_types=kinds * 2)
    model = loaded(grown(source, "--layers 9"))
    assert model.config.layer_types == (kinds * 5)[:9]
    is_new = [bool((block.post_attention_layernorm.weight == -1).all()) for block in model.model.layers]
    assert is_new == [False, False, True, True] * 2 + [True]


@pytest.mark.parametrize(
    ("name", "flags", "stem", "new_stem"),
    [
        ("deepseek_v3", _BOTH, "model.layers.2.", "model.layers.5."),
        ("qwen3_5_text", _BOTH, "mtp.layers.0.", "mtp.layers.0."),
        ("llama", f"{_BOTH} --experts 2", "mtp.layers.0.mtp_block.", "mtp.layers.0.mtp_block."),
    ],
)
def test_prediction_layers_grow_as_blocks_do_and_all_else_comes_along(tmp_path, name, flags, stem, new_stem):
    source = saved(tmp_path / "source", name)
    tensors = load_file(source / "model.safetensors")
    block = {key.partition("layers.1.")[2]: each for key, each in tensors.items() if "layers.1." in key}
    others = {"visual.blocks.0.mlp.fc.weight": torch.ones(40, 32), f"{stem}enorm.weight": torch.rand(32)}
    extra = others | {stem + key: each.clone() for key, each in block.items()}
    save_file(tensors | extra, source / "model.safetensors", {"format": "pt"})
    files = {"chat_template.jinja": b"{{ messages }}", "docs/LICENSE": b"free", "tokenizer.json": b"{}"}
    for file, content in files.items():
        (source / file).parent.mkdir(exist_ok=True)
        (source / file).write_bytes(content)
    files["generation_config.json"] = (source / "generation_config.json").read_bytes()

    result = load_file((out := grown(source, flags)) / "model.safetensors")
    assert {file: (out / file).read_bytes() for file in files} == files
    assert all(torch.equal(result.pop(key.replace(stem, new_stem)), others[key]) for key in others)
    index = 3 if name != "qwen3_5_text" else 1
    like = {
        key.partition(f"layers.{index}.")[2]: each
        for key, each in result.items()
        if f"layers.{index}." in key
    }
    own = {key.removeprefix(new_stem): each for key, each in result.items() if key.startswith(new_stem)}
    assert {key: each.shape for key, each in own.items()} == {key: each.shape for key, each in like.items()}


def test_a_text_keeps_its_ids_beside_the_mixture_s_config(tmp_path):
    """As in SmolLM2, the declared class splits digits otherwise than `tokenizer.json` does."""
    source = saved(tmp_path / "source", "llama")
    backend = Tokenizer(
        models.BPE({each: index for index, each in enumerate([*"12345678", "12"])}, [("1", "2")])
    )
    backend.pre_tokenizer = pre_tokenizers.Digits(individual_digits=True)
    backend.save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    small, large = map(AutoTokenizer.from_pretrained, (source, grown(source, "--experts 2")))
    assert small("123").input_ids == large("123").input_ids == [8, 2]


def test_a_tower_stays_as_it_is(tmp_path):
    from transformers import AutoModelForImageTextToText

    AutoModelForImageTextToText.from_config(shrunken_config("qwen3_5")).save_pretrained(tmp_path / "source")
    folders = tmp_path / "source", grown(tmp_path / "source", _BOTH)
    small, large = map(AutoModelForImageTextToText.from_pretrained, folders)
    torch.testing.assert_close(
        large.model.visual.state_dict(), small.model.visual.state_dict(), rtol=0, atol=0
    )
    torch.testing.assert_close(large(IDS).logits, small(IDS).logits, rtol=0, atol=1e-5)
    assert (large.config.text_config.num_hidden_layers, large.config.text_config.intermediate_size) == (
        5,
        136,
    )


@pytest.mark.parametrize(
    ("name", "changes", "flags", "words"),
    [
        ("gpt2", {}, "--experts 4", ["gpt2", "Mixtral", "Qwen3-MoE"]),
        ("llama", {"attention_bias": True}, "--experts 4", ["attention_bias"]),
        ("qwen3", _WINDOW | {"max_window_layers": 1}, "--experts 4", ["sliding window"]),
        ("llama", {}, "--experts 2 --top_k 3", ["--top_k"]),
        ("llama", {}, "--layers 2", ["has 2"]),
        ("llama", {}, "--intermediate_size 40", ["has 40"]),
        ("llama", {}, "--layers 3 --top_k 2", ["--experts"]),
        ("llama", {}, "", ["--layers"]),
        ("~bitnet", {}, "--intermediate_size 96", ["norm", "Llama"]),
        ("~openai-gpt", {}, "--layers 6", ["residual stream", "Llama"]),
    ],
)
def test_what_cannot_be_done_is_refused_with_what_can(tmp_path, capsys, name, changes, flags, words):
    message = refusal(capsys, saved(tmp_path / "source", name, **changes), flags)
    assert [word for word in words if word not in message] == []


def test_it_overwrites_nothing_and_a_failure_leaves_nothing(tmp_path, capsys, monkeypatch):
    source = saved(tmp_path / "source", "llama")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        assert "No space" in refusal(capsys, source, "--layers 3")
    (tmp_path / "grown").mkdir()
    (tmp_path / "grown/mine").write_text("kept")
    assert "not an empty folder" in refusal(capsys, source, "--layers 3")
    assert os.listdir(tmp_path / "grown") == ["mine"]


def test_a_model_that_is_larger_than_its_embeddings_is_written_in_several_files(tmp_path, monkeypatch):
    source = saved(tmp_path / "source", "llama")
    whole = load_file(grown(source, "--experts 4", "whole") / "model.safetensors")
    monkeypatch.setattr(grow, "_LEAST_SHARD_BYTES", 0)
    index = json.loads(((out := grown(source, "--experts 4")) / "model.safetensors.index.json").read_text())
    parts = [load_file(out / file) for file in set(index["weight_map"].values())]
    assert len(parts) > 2
    torch.testing.assert_close({key: part[key] for part in parts for key in part}, whole, rtol=0, atol=0)
