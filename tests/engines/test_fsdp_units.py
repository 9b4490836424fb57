"""What FSDP holds whole at each moment, and over how many ranks it shards."""

import shutil
from unittest.mock import patch

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from megatrain.learning.learner import Learner
from megatrain.models.language_model import LanguageModel
from megatrain.tasks.pretrain import Pretrain
from tests.parallel.splits import EXACTING, assert_same_run
from tests.ranks import run_on_ranks
from tests.runs import settings_for, train, train_here
from tools.shrinking import shrunken_config


def whole_tables_by_moment(task, run):
    """On each rank: whether the embeddings and the output layer are whole, at each place of the last step."""
    seen, loss = {}, LanguageModel.next_token_loss

    def watched(self, *args):
        model = self.model

        def note(moment):
            tables = model.get_input_embeddings(), model.get_output_embeddings()
            seen[moment] = tuple(not isinstance(each.weight, DTensor) for each in tables)

        def in_block(_, __, output):
            note("forward")
            output.register_hook(lambda _: note("backward"))

        note("start")
        with model.model.layers[0].mlp.register_forward_hook(in_block):
            result = loss(self, *args)
        note("loss")
        return result

    with patch.object(LanguageModel, "next_token_loss", watched):
        train_here(task, run)
    return seen


class ReadsAnyWeight(Pretrain):
    pass


def test_untied_tables_are_whole_only_while_needed_unless_the_task_is_a_users(assets, tmp_path):
    changes = {"model.path": str(assets / "qwen3"), "train.max_steps": 1}
    ours, users = (
        run_on_ranks(
            2, whole_tables_by_moment, task, settings_for(assets, "pretrain", tmp_path / name, changes)
        )[0]
        for name, task in (("ours", "pretrain"), ("users", ReadsAnyWeight()))
    )
    neither = False, False
    assert ours == {"start": (True, False), "forward": neither, "loss": (False, True), "backward": neither}
    assert users == dict.fromkeys(ours, (True, True))


@pytest.mark.sweep
def test_the_output_layer_is_gathered_even_if_text_never_reaches_the_last_block(assets, tmp_path):
    """At this size, the largest list of layers is the audio encoder's."""
    shutil.copytree(assets / "llama", tmp_path / "model")
    AutoModelForCausalLM.from_config(shrunken_config("phi4_multimodal")).save_pretrained(tmp_path / "model")
    changes = EXACTING | {"model.path": str(tmp_path / "model"), "train.micro_batch_size": 2}
    whole, run = (settings_for(assets, "pretrain", tmp_path / name, changes) for name in ("whole", "run"))
    train(1, "pretrain", whole)
    train(2, "pretrain", run)
    assert_same_run(run, whole)


def held_and_reduced(run):
    """On each rank: its share of each parameter, and the collectives that follow the backward pass."""
    found, reduced = {}, Learner._reduced

    def noted(self, *args):
        found.update(
            {
                name: each.holder.numel() / torch.Size(each.shape).numel()
                for name, each in self.engine.shards.items()
            }
        )
        with patch.object(torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce) as sums:
            result = reduced(self, *args)
        sizes.extend(call.args[0].numel() for call in sums.call_args_list)
        return result

    sizes = []
    with patch.object(Learner, "_reduced", noted):
        train_here("pretrain", run)
    return set(found.values()), max(sizes)


def test_expert_ranks_shard_the_other_weights_too_and_reduce_them_in_backward(assets, tmp_path):
    changes = {"model.path": str(assets / "mixtral"), "parallel.expert": 2, "train.max_steps": 1}
    for shares, largest_sum in run_on_ranks(
        2, held_and_reduced, settings_for(assets, "pretrain", tmp_path, changes)
    ):
        assert shares == {1 / 2}
        assert largest_sum < 32  # The loss's parts and the norm; the smallest parameter has so many.
