"""Which checkpoint a run starts from, what it accepts and what it refuses."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from torch.distributed.checkpoint.state_dict import get_state_dict

from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main
from megatrain.data.tokenizer.training import train_tokenizer
from tests.architectures import VOCABULARY, load_plainly
from tests.health.incidents import assert_same_run, attempt, log_of, run_command, saved_steps
from tests.runs import ZERO, assert_identical, column, metrics, settings_for, status, tensors, train

EVERY_STEP = {"checkpoint.every": 1, "checkpoint.keep": None}


@pytest.fixture(scope="module")
def unbroken(assets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(1, "pretrain", settings_for(assets, "pretrain", folder, EVERY_STEP))
    return folder


@pytest.fixture
def copy(assets, unbroken, tmp_path):
    """The settings of a finished run of four steps, in `tmp_path / "run"`."""
    shutil.copytree(unbroken, tmp_path / "run")
    return settings_for(assets, "pretrain", tmp_path / "run", EVERY_STEP)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in ("train.log", ".lock"))
    return {path: path.read_bytes() for path in files}


def test_a_finished_run_says_so_and_a_larger_length_extends_it(copy, tmp_path):
    run, before = tmp_path / "run", contents(tmp_path / "run")
    codes, (output,) = run_command(1, copy)
    assert codes == [0] and "finished at step 4" in output and "--resume never" in output
    assert contents(run) == before
    longer = copy | {"train.max_steps": 6}
    train(1, "pretrain", longer, longer | {"output_dir": str(tmp_path / "long")})
    assert_same_run(run, tmp_path / "long")
    assert status(run)["status"] == "finished" and status(run)["step"] == 6
    assert (run / "final/model.safetensors").read_bytes() != before[run / "final/model.safetensors"]
    assert "train.max_steps: 4 -> 6" in log_of(run)


@pytest.mark.parametrize("stage", ["pretrain", "sft"])
def test_more_epochs_extend_a_run_that_has_read_all_its_data(assets, tmp_path, stage):
    length = {"train.max_steps": None, "train.epochs": 1, "train.batch_size": 40}
    settings = settings_for(assets, stage, tmp_path, length)
    train(1, stage, settings, settings | {"train.epochs": 2})
    first, second = (
        Checkpoint.open(tmp_path / f"checkpoints/step_{n:06d}").state for n in saved_steps(tmp_path)
    )
    assert second["progress"]["tokens"] == 2 * first["progress"]["tokens"]


def test_never_sets_the_earlier_run_aside_and_required_needs_a_checkpoint(copy, unbroken, tmp_path):
    empty = copy | {"output_dir": str(tmp_path / "empty"), "resume": "required"}
    errors = attempt(
        1, empty, copy | {"resume": "required"}, copy | {"resume": "never", "train.max_steps": 1}
    )
    assert "has no checkpoint" in errors[0] and errors[1:] == [None, None]
    assert saved_steps(tmp_path / "run") == [1] and len(metrics(tmp_path / "run")) == 1
    assert_same_run(tmp_path / "run/earlier_1", unbroken)


@pytest.mark.parametrize("counter", ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"])
def test_an_automatic_restart_resumes_even_under_never(copy, tmp_path, counter):
    codes, _ = run_command(1, copy | {"resume": "never", "train.max_steps": 5}, environment={counter: "1"})
    assert codes == [0] and not (tmp_path / "run/earlier_1").exists()
    assert "Resuming from" in log_of(tmp_path / "run")


def test_never_starts_afresh_once_though_torchrun_counts_no_restart_for_a_host_that_joins(copy, tmp_path):
    (tmp_path / "agent").mkdir()
    agent = {"TORCHELASTIC_ERROR_FILE": str(tmp_path / "agent/attempt_0/0/error.json")}
    for step in (1, 2):
        assert run_command(1, copy | {"resume": "never", "train.stop_after": step}, None, agent)[0] == [0]
    assert [path.name for path in tmp_path.glob("run/earlier_*")] == ["earlier_1"]
    assert "Resuming from" in log_of(tmp_path / "run")


def test_a_run_whose_checkpoints_are_elsewhere_is_not_started_over(copy, tmp_path):
    run = tmp_path / "run"
    shutil.move(run / "checkpoints", tmp_path / "moved")
    before, moved = contents(run), {"checkpoint.dir": str(tmp_path / "moved")}
    errors = attempt(1, copy, copy | moved | {"resume": "never"}, copy | moved)
    assert "reached step 4" in errors[0] and "already holds" in errors[1] and errors[2] is None
    assert contents(run) == before


def test_a_branch_decays_from_a_named_checkpoint_and_then_resumes_itself(copy, unbroken, tmp_path):
    source, before = str(tmp_path / "run/checkpoints/step_000002"), contents(tmp_path / "run")
    decay = {"resume": source, "optim.schedule": "wsd", "optim.decay": 2}
    branch = copy | decay | {"output_dir": str(tmp_path / "branch")}
    errors = attempt(
        1,
        *(branch | {"train.stop_after": 3}, branch, copy | decay),
        branch | {"output_dir": str(tmp_path / "late"), "train.max_steps": 2},
        branch | {"output_dir": str(tmp_path / "lost"), "resume": str(tmp_path / "nowhere")},
    )
    assert errors[:2] == [None, None] and "give a new output_dir" in errors[2]
    assert "already at this run's end" in errors[3] and "nowhere holds no checkpoint" in errors[4]
    assert column(tmp_path / "branch", "loss") == column(unbroken, "loss")[2:]
    assert column(tmp_path / "branch", "lr") == pytest.approx([1e-3, 5e-4])
    assert "branch/checkpoints/step_000003" in log_of(tmp_path / "branch").split("Resuming from")[-1]
    assert contents(tmp_path / "run") == before


def test_what_contradicts_the_checkpoint_is_refused_by_name_and_nothing_changes(assets, copy, tmp_path):
    edited = tmp_path / "text.jsonl"
    edited.write_text((assets / "text.jsonl").read_text().replace("cat", "dog", 1))
    train_tokenizer([edited.read_text()], tmp_path / "tokenizer", VOCABULARY - 50)
    changes = {
        "text.jsonl": {"data.train": str(edited)},
        "data.seq_len: 32 -> 16": {"data.seq_len": 16},
        "seed: 0 -> 1": {"seed": 1},
        "data.shuffle": {"data.shuffle": False},
        "tokenizer": {"model.tokenizer": str(tmp_path / "tokenizer")},
        "num_hidden_layers: 2 -> 1": {"model.overrides.num_hidden_layers": 1, "new_data": True},
        "lora": {"lora.rank": 2},
    }
    before = contents(tmp_path / "run")
    errors = attempt(1, *(copy | {"train.max_steps": 5} | change for change in changes.values()))
    assert [name for name, error in zip(changes, errors, strict=True) if name not in str(error)] == []
    assert ["--new_data" in error for error in errors] == [True] * 5 + [False] * 2
    assert contents(tmp_path / "run") == before


def test_a_changed_template_is_refused(assets, tmp_path):
    settings = settings_for(assets, "sft", tmp_path / "run", {"train.stop_after": 1})
    (tmp_path / "other.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    errors = attempt(1, settings, settings | {"chat.template": str(tmp_path / "other.jinja")}, stage="sft")
    assert errors[0] is None and "chat.template" in errors[1]


def test_new_data_keeps_weights_and_optimizer_and_reads_from_the_start(assets, copy, unbroken, tmp_path):
    other = {"data.train": str(assets / "text_eval.jsonl"), "data.seq_len": 16}
    onwards = copy | other | {"new_data": True, "train.max_steps": 7}
    at_once = onwards | {
        "output_dir": str(tmp_path / "loaded"),
        "resume": str(unbroken),
        "train.stop_after": 4,
    }
    fresh = copy | other | {"output_dir": str(tmp_path / "fresh"), "train.max_steps": 3}
    train(1, "pretrain", at_once, onwards | {"train.stop_after": 5}, onwards, fresh)
    assert_identical(tensors(tmp_path / "loaded", ""), tensors(unbroken, ""))
    assert column(tmp_path / "run", "batch_hash")[4:] == column(tmp_path / "fresh", "batch_hash")
    assert Checkpoint.open(tmp_path / "loaded").state["guard"]["average"] is None
    state = Checkpoint.open(tmp_path / "run").state
    assert state["guard"]["since"] == 4 and state["optimizer"]["scalars"]["step"] == 7


def test_a_damaged_checkpoint_gives_way_to_the_one_before_but_never_to_a_fresh_start(
    copy, unbroken, tmp_path
):
    def damage(*steps):
        for step in steps:
            path = tmp_path / f"run/checkpoints/step_{step:06d}/rank_00000_0.safetensors"
            path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")

    damage(4, 3)
    train(1, "pretrain", copy)
    assert_same_run(tmp_path / "run", unbroken)
    assert "step_000004 is damaged" in log_of(tmp_path / "run")
    damage(1, 2, 3, 4)
    assert "is usable" in attempt(1, copy)[0]
    assert len(metrics(tmp_path / "run")) == 4


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_imported_checkpoint_resumes_with_its_moments_and_its_step(assets, tmp_path):
    model = load_plainly(assets / "llama")
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.arange(5, 25)[None]
    for _ in range(3):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    dcp.save(
        dict(zip(["model", "optim"], get_state_dict(model, optimizer), strict=True)),
        checkpoint_id=tmp_path / "dcp",
    )
    main(["import", str(tmp_path / "dcp"), str(tmp_path / "imported"), "--model.path", str(assets / "llama")])
    changes = ZERO[2] | {"resume": str(tmp_path / "imported"), "train.max_steps": 5, "optim.warmup": 5}
    run = settings_for(assets, "pretrain", tmp_path / "run", changes)
    other = run | {"output_dir": str(tmp_path / "other"), "model.path": str(assets / "qwen3")}
    errors = attempt(2, run | {"train.stop_after": 3}, run, other)
    assert errors[:2] == [None, None] and "q_norm" in errors[2]
    loaded = tmp_path / "run/checkpoints/step_000003"
    moments = {name: optimizer.state[value]["exp_avg_sq"] for name, value in model.named_parameters()}
    assert_identical(tensors(loaded, "optimizer/exp_avg_sq/"), moments)
    assert_identical(tensors(loaded), dict(model.named_parameters()))
    assert column(tmp_path / "run", "lr") == pytest.approx([8e-4, 1e-3])
    assert Checkpoint.open(tmp_path / "run").state["optimizer"]["scalars"]["step"] == 5


def test_an_average_goes_on_in_its_run_with_a_fresh_optimizer(assets, unbroken, tmp_path):
    main(["average", *(str(unbroken / f"checkpoints/step_00000{n}") for n in (2, 3)), str(tmp_path / "mean")])
    run = settings_for(assets, "pretrain", tmp_path / "run", {"resume": str(tmp_path / "mean")})
    train(1, "pretrain", run | {"train.stop_after": 3}, run)
    assert_identical(tensors(tmp_path / "run/checkpoints/step_000003"), tensors(tmp_path / "mean"))
    assert [line["step"] for line in metrics(tmp_path / "run")] == [4]
    for key in ("tokens", "lr", "batch_hash", "epoch"):
        assert column(tmp_path / "run", key) == column(unbroken, key)[3:]
    assert "optimizer starts afresh" in log_of(tmp_path / "run")
    assert Checkpoint.open(tmp_path / "run").state["optimizer"]["scalars"]["step"] == 1


def test_the_users_own_config_in_the_run_folder_is_kept(assets, tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 0  # mine\n")
    settings = settings_for(assets, "pretrain", tmp_path)
    attempt(1, settings | {"train.stop_after": 0}, settings | {"train.stop_after": 1})
    assert [path.read_text() for path in tmp_path.glob("config.given_*")] == ["seed: 0  # mine\n"]
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["train"]["stop_after"] == 1
