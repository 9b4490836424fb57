import fsspec
import pytest
import torch

from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main
from megatrain.config.checkpoint import CheckpointConfig
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError
from megatrain.io.storage import Folder
from tests.checkpoint.saving import save_steps, store_at
from tests.checkpoint.tiny_models import files_of, load_whole, logits_of, tiny_model


def test_a_model_exports_straight_from_s3_and_no_secret_is_stored(s3_url, s3_settings, tmp_path):
    model = tiny_model("tied")
    with store_at(s3_url) as store:
        shards = {f"model/{name}": Shard.whole(value) for name, value in model.named_parameters()}
        store.save(1, shards, {}, files_of(model.config))
        store.wait()
        root = Folder.at(s3_url)
        assert not any(s3_settings["secret"].encode() in root.read(name) for name in root.sizes())
    main(["export", s3_url, str(tmp_path / "out")])
    torch.testing.assert_close(logits_of(load_whole(tmp_path / "out")), logits_of(model))


def test_a_file_larger_than_one_upload_part_round_trips(s3_url):
    tensor = torch.arange(14_000_000, dtype=torch.int32).view(1000, -1)
    with store_at(s3_url, background=False) as store:
        store.save(1, {"model/large": Shard.whole(tensor)}, {}, {})
        assert torch.equal(store.newest_usable().read("model/large"), tensor)


def test_wrong_credentials_stop_the_run_at_its_start_and_are_not_shown(s3_url):
    save_steps(s3_url, [1])
    fsspec.config.conf["s3"]["secret"] = "not-the-secret"
    with store_at(s3_url) as store, pytest.raises(UserError, match=s3_url) as error:
        store.newest_usable()
    assert "not-the-secret" not in str(error.value)
    with pytest.raises(UserError, match=f"can't read {s3_url}"):
        Checkpoint.open(s3_url)


@pytest.mark.parametrize("url", ["memory://key:hun/ter2@runs/a", "memory://runs/a?signature=hunter2"])
def test_a_url_with_credentials_is_refused(url):
    for use in (lambda: CheckpointConfig(dir=url), lambda: Checkpoint.open(url)):
        with pytest.raises(UserError, match="credentials in the environment") as error:
            use()
        assert "ter2" not in str(error.value)
