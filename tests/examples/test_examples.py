import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples import captioner, denoiser, looped
from tests.learning.custom_runs import EXACT, assert_matches, train_plainly, train_task
from tests.ranks import ENVIRONMENT, free_port
from tests.runs import FSDP, ZERO, column, metrics, status

EXAMPLES = {
    "denoiser": (denoiser, denoiser.Diffusion()),
    "captioner": (captioner, captioner.Captioning()),
    "looped": (looped, looped.Sorting(steps_per_stage=1)),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_both_engines_give_the_plain_update_and_resume_from_each_other(tmp_path, name):
    example, task = EXAMPLES[name]
    short = {"train.batch_size": 5, "train.micro_batch_size": 2, "train.max_steps": 4, "eval.max_batches": 1}
    shared, first_half = [example.prepare(tmp_path / "data"), EXACT, short], {"train.stop_after": 2}
    launches = {"a": [FSDP | first_half, ZERO[3]], "b": [ZERO[2] | first_half, FSDP]}
    runs = [
        [*shared, {"output_dir": tmp_path / key}, each] for key, both in launches.items() for each in both
    ]
    train_task(2, task, *runs)
    plain = train_plainly(task, *shared)
    for key in launches:
        assert_matches(tmp_path / key, plain)
    assert column(tmp_path / "a", "eval_loss") == pytest.approx(column(tmp_path / "b", "eval_loss"), rel=1e-4)


def trained_as_shipped(example, task, folder):
    train_task(1, task, [example.prepare(folder / "data"), {"output_dir": folder / "run", "device": "cpu"}])
    events = EventAccumulator(str(folder / "run" / "tensorboard"))
    return metrics(folder / "run", "eval_loss")[-1], events.Reload()


@pytest.mark.sweep
def test_the_denoiser_learns_to_draw_the_shape_asked_for(tmp_path):
    scores, events = trained_as_shipped(denoiser, denoiser.Diffusion(), tmp_path)
    assert scores["eval_loss"] == pytest.approx(scores["eval_pixels"] + 0.1 * scores["eval_edges"])
    assert [image.step for image in events.Images("samples")] == [100, 200, 300]

    model = denoiser.Denoiser()
    load_model(model, tmp_path / "run" / "final" / "model.safetensors")
    torch.manual_seed(0)
    with torch.no_grad():
        images = denoiser.generate(model, torch.arange(4).repeat_interleave(16)).sign().numpy()
    places = [(y, x) for y in range(2, 6) for x in range(2, 6)]
    exact = [
        any(np.array_equal(image, denoiser.draw_shape(shape, *place)) for place in places)
        for image, shape in zip(images, np.repeat(denoiser.SHAPES, 16), strict=True)
    ]
    assert np.mean(exact) > 0.7


def test_the_captioner_learns_to_describe_images_and_skips_the_lost_one(tmp_path):
    scores, events = trained_as_shipped(captioner, captioner.Captioning(), tmp_path)
    assert scores["eval_accuracy"] > 0.98  # Without looking at the images it would be near 0.7.
    assert "lost.png" in (tmp_path / "run" / "bad_rows.jsonl").read_text()
    assert [scalar.step for scalar in events.Scalars("image_gain")] == [22, 43, 64, 85]


@pytest.mark.sweep
def test_the_looped_transformer_learns_to_sort_when_launched_as_a_script(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    command = [*launcher, "--master-port", str(free_port()), looped.__file__, "--device", "cpu"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run = Path(tmp_path, "runs", "looped")
    assert status(run)["status"] == "finished"
    assert column(run, "eval_loops") == [1, 2, 4, 4, 4]
    assert column(run, "eval_solved")[-1] > 0.9
