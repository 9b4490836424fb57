import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch

from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main
from tests.checkpoint.saving import start_save, store_at
from tests.checkpoint.tiny_models import load_whole, save_model, save_tensors, tiny_model


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main([str(argument) for argument in arguments])
    return capsys.readouterr().err


def test_the_average_exports_as_the_mean_of_the_weights(tmp_path):
    models = {step: tiny_model("tied", seed=step) for step in (2, 3, 1)}
    paths = [save_model(tmp_path / str(step), model, step=step).path for step, model in models.items()]
    main(["average", *paths, str(tmp_path / "mean")])
    main(["export", str(tmp_path / "mean"), str(tmp_path / "out")])
    for name, weight in load_whole(tmp_path / "out").named_parameters():
        torch.testing.assert_close(weight, sum(model.get_parameter(name) for model in models.values()) / 3)
    assert Checkpoint.open(tmp_path / "mean").state["progress"] == {"step": 3}


def test_the_average_keeps_fp32_precision_and_the_newest_counters(tmp_path):
    def save(step, value):
        tensors = {"weight": torch.tensor([value], dtype=torch.bfloat16), "count": torch.tensor(step)}
        return save_tensors(tmp_path / "run", tensors, {}, step).path

    main(["average", save(1, 1.0), save(4, 1 + 2**-7), str(tmp_path / "mean")])
    mean = Checkpoint.open(tmp_path / "mean")
    assert (mean.read("model/weight").item(), mean.read("model/count").item()) == (1 + 2**-8, 4)


@pytest.mark.parametrize("kind", ["tied", "mixtral"])
def test_folders_and_checkpoints_are_averaged_by_their_weights(tmp_path, kind):
    models = [tiny_model(kind, seed) for seed in range(3)]
    models[1].save_pretrained(tmp_path / "one")
    models[2].bfloat16().save_pretrained(tmp_path / "two")
    (tmp_path / "two/LICENSE").write_text("free")
    paths = [
        save_model(tmp_path / "run", models[0], step=7).path,
        str(tmp_path / "one"),
        str(tmp_path / "two"),
    ]
    for first, weights in ((0, [5, 1, 2]), (1, [0.25, 0.75])):
        mean, out = tmp_path / f"mean{first}", tmp_path / f"out{first}"
        main(["average", *paths[first:], str(mean), "--weights", *map(str, weights)])
        main(["export", str(mean), str(out)])
        for name, weight in load_whole(out).named_parameters():
            terms = (
                w * model.get_parameter(name).float()
                for w, model in zip(weights, models[first:], strict=True)
            )
            torch.testing.assert_close(weight, sum(terms) / sum(weights))
    assert Checkpoint.open(tmp_path / "mean0").state["progress"] == {"step": 7}
    assert (tmp_path / "out1/LICENSE").read_text() == "free"


def test_an_adapters_folder_is_merged_before_it_is_averaged(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load_whole(tmp_path / "base"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    main(["average", *(str(tmp_path / name) for name in ("base", "adapter", "mean"))])
    main(["export", str(tmp_path / "mean"), str(tmp_path / "out")])
    ends = adapted.merge_and_unload(), load_whole(tmp_path / "base")
    for name, weight in load_whole(tmp_path / "out").named_parameters():
        torch.testing.assert_close(weight, sum(end.get_parameter(name) for end in ends) / 2)


def test_weights_that_dont_fit_and_a_folder_without_any_are_refused(tmp_path, capsys):
    tiny_model("tied").config.save_pretrained(tmp_path / "empty")
    words = ["average", tmp_path / "empty", tmp_path / "empty", tmp_path / "mean"]
    assert "no weights" in refusal(capsys, *words)
    for weights in ([1], [1, 0], [1, -1], [1, "nan"], ["inf", 1]):
        assert "each of the 2 inputs" in refusal(capsys, *words, "--weights", *weights)


def test_different_architectures_are_not_averaged(tmp_path, capsys):
    paths = [save_model(tmp_path / kind, tiny_model(kind)).path for kind in ("tied", "llama")]
    assert "lm_head.weight" in refusal(capsys, "average", *paths, tmp_path / "mean")


def test_a_forgotten_out_doesnt_overwrite_the_last_checkpoint(tmp_path, capsys):
    paths = [save_model(tmp_path, tiny_model("tied"), step=step).path for step in (1, 2)]
    assert "already exists" in refusal(capsys, "average", *paths)


def test_inspect_shows_progress_position_layout_and_sizes_as_text(tmp_path, capsys):
    with store_at(tmp_path) as store:
        progress, layout = {"step": 5, "tokens": 640}, {"engine": "fsdp", "ranks": 2}
        metadata = {"note": "a\x1b[2J\nb"}
        start_save(store, 5, progress=progress, layout=layout, data={"position": [3, 4]}, metadata=metadata)
    main(["inspect", str(tmp_path), "--verify"])
    facts = {line[:15].strip(): line[16:] for line in capsys.readouterr().out.splitlines()}
    assert (facts["step"], facts["tokens"], facts["data position"]) == ("5", "640", "[3, 4]")
    assert facts["layout"] == "engine: fsdp, ranks: 2"
    assert facts["model/"] == "3 tensors, 96 values, 384 B (float32)"
    assert facts["metadata"] == r"note: a\x1b[2J\nb"
    assert facts["checksums"] == "all 3 files match"


def test_verify_and_export_refuse_a_flipped_bit(tmp_path, capsys):
    path = Path(save_model(tmp_path / "run", tiny_model("tied")).path, "rank_00000_0.safetensors")
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert path.name in refusal(capsys, "inspect", tmp_path / "run", "--verify")
    assert path.name in refusal(capsys, "export", tmp_path / "run", tmp_path / "out")


def test_the_conversion_script_runs_the_commands(tmp_path, monkeypatch):
    save_model(tmp_path / "run", tiny_model("tied"))
    monkeypatch.setattr(
        sys, "argv", ["convert_checkpoint.py", "export", f"{tmp_path}/run", f"{tmp_path}/out"]
    )
    runpy.run_path(str(Path(__file__).parents[2] / "tools/convert_checkpoint.py"), run_name="__main__")
    assert load_whole(tmp_path / "out").config.tie_word_embeddings
