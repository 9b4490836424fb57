import hashlib
import json
import random
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatrain.checkpoint import manifest, tensor_files
from megatrain.checkpoint.reader import Checkpoint
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError
from megatrain.io.storage import Folder
from tests.checkpoint.saving import (
    SHAPES,
    assert_holds,
    axis_shard,
    flat_shard,
    on_threads,
    save_steps,
    store_at,
    tensors_at,
)

LAYOUTS = [flat_shard, axis_shard, partial(axis_shard, axis=-1)]


def save_divided(location, tensors, layout, size):
    def work(ranks):
        with store_at(location, ranks) as store:
            store.save(1, {key: layout(value, ranks.rank, size) for key, value in tensors.items()}, {}, {})
            store.wait()

    assert on_threads(size, work) == [None] * size
    return Checkpoint.open(location)


@pytest.mark.parametrize("seed", range(9))
def test_any_layout_on_any_rank_count_loads_into_any_other(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(tensor_files, "CHUNK_BYTES", 40)
    monkeypatch.setattr(manifest, "_BOXES_AT_ONCE", 20)
    choose = random.Random(seed)
    torch.manual_seed(seed)
    shapes = [[choose.randint(1, 6) for _ in range(choose.randint(0, 4))] for _ in range(20)] + [[0, 3]]
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.bool]
    tensors = {
        f"model/{i}": (9 * torch.randn(shape)).to(choose.choice(dtypes)) for i, shape in enumerate(shapes)
    }
    checkpoint = save_divided(tmp_path, tensors, LAYOUTS[seed % 3], choose.randint(1, 5))
    loaded = {key: torch.full(value.shape, torch.nan, dtype=torch.float64) for key, value in tensors.items()}
    size = choose.randint(1, 5)
    for rank in range(size):
        checkpoint.load_into({key: LAYOUTS[seed // 3](loaded[key], rank, size) for key in loaded}, "model/")
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0, check_dtype=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_pytorchs_own_loader_reads_a_checkpoint(tmp_path):
    checkpoint = save_divided(tmp_path, tensors_at(1), flat_shard, 3)
    loaded = {key: torch.zeros(shape) for key, shape in SHAPES.items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(checkpoint.path), no_dist=True)
    torch.testing.assert_close(loaded, tensors_at(1), rtol=0, atol=0)
    assert {path.suffix for path in Path(checkpoint.path).iterdir()} == {".safetensors", ".json"}


@pytest.mark.parametrize(("saved", "loaded"), [(flat_shard, axis_shard), (axis_shard, flat_shard)])
def test_a_rank_reads_only_its_own_bytes(tmp_path, monkeypatch, saved, loaded):
    checkpoint = save_divided(tmp_path, tensors_at(1), saved, 2)
    lengths, read_into = [], Folder.read_into
    monkeypatch.setattr(
        Folder, "read_into", lambda *given: lengths.append(len(given[-1])) or read_into(*given)
    )
    shards = {key: loaded(torch.zeros(shape), 1, 3) for key, shape in SHAPES.items()}
    checkpoint.load_into(shards, "")
    assert sum(lengths) == sum(box.values.nbytes for shard in shards.values() for box in shard.boxes)


def test_tensors_on_one_side_only_or_of_another_shape_are_listed_and_nothing_loads(tmp_path):
    save_steps(tmp_path, [1])
    model = {
        "model/matrix": torch.zeros(8, 5),
        "model/experts": torch.zeros(3, 4, 5),
        "model/new": torch.zeros(2),
    }
    with pytest.raises(UserError) as error:
        Checkpoint.open(tmp_path).load_into(
            {key: Shard.whole(value) for key, value in model.items()}, "model/"
        )
    assert str(error.value).splitlines()[1:] == [
        "  only in the checkpoint: model/tiny",
        "  only in the model: model/new",
        "  shapes in the checkpoint and the model: model/matrix [7, 5] and [8, 5]",
    ]
    assert not model["model/experts"].any()


def test_a_run_folder_a_checkpoints_folder_and_a_step_all_open(tmp_path):
    save_steps(tmp_path / "checkpoints", [9, 10])
    for path in (tmp_path, tmp_path / "checkpoints", f"file://{tmp_path}/checkpoints/step_000010/"):
        assert_holds(Checkpoint.open(path), 10)
    assert_holds(Checkpoint.open(tmp_path / "checkpoints/step_000009"), 9)


def test_a_run_folder_leads_to_its_checkpoint_dir(tmp_path, location):
    save_steps(location, [4])
    (tmp_path / "output").mkdir()
    (tmp_path / "output/config.yaml").write_text(json.dumps({"checkpoint": {"dir": location}}))
    checkpoint = Checkpoint.open(tmp_path / "output")
    assert_holds(checkpoint, 4)
    assert (checkpoint.model_folder() / "config.json").read_text() == "{}"


def test_hub_ids_and_hugging_face_folders_are_not_checkpoints(tmp_path):
    for name in ("config.json", "manifest.json", "latest"):
        (tmp_path / name).write_text("{}")
    assert Checkpoint.find(tmp_path) is None
    assert Checkpoint.find(tmp_path / "config.json") is None
    assert Checkpoint.find("someone/some-model") is None
    with pytest.raises(UserError, match="is not a checkpoint or a run folder"):
        Checkpoint.open(tmp_path)


def test_a_run_that_hasnt_saved_says_so(tmp_path):
    (tmp_path / "status.json").write_text("{}")
    with pytest.raises(UserError, match="no complete checkpoint yet"):
        Checkpoint.find(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "upgrade megatrain"),
        ({"files": {"model/../../x": {"size": 0, "sha256": ""}}}, "outside"),
    ],
)
def test_a_manifest_of_a_later_version_or_with_outside_files_is_refused(tmp_path, change, message):
    save_steps(tmp_path, [1])
    path = tmp_path / "step_000001/manifest.json"
    content = {**json.loads(path.read_text()), **change}
    del content["sha256"]
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    path.write_text(json.dumps({**content, "sha256": hashlib.sha256(canonical.encode()).hexdigest()}))
    with pytest.raises(UserError, match=message):
        Checkpoint.open(tmp_path)
