import pytest

from megatrain.config.durations import Span, parse_span
from megatrain.config.loading import build_config, read_settings
from megatrain.config.resolve import read_command
from megatrain.errors import UserError


def load(*arguments):
    return build_config(read_settings([str(word) for word in arguments]))


@pytest.fixture
def file(tmp_path):
    def written(text, name="run.yaml", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        return tmp_path / name

    return written


def test_a_rate_without_a_point_is_a_number(file):
    config = load("--config", file("optim: {lr: 3e-4}\nmodel: {overrides: {rms_norm_eps: 1e-5}}"))
    assert (config.optim.lr, config.model.overrides) == (3e-4, {"rms_norm_eps": 1e-5})


def test_flags_beat_a_file_which_beats_what_it_extends(file):
    file("seed: 1\noptim: {lr: 0.1, clip: 2, eps: 0.5}", "base.yaml")
    config = load(
        "--optim.clip=3", "--config", file("extends: base.yaml\noptim: {lr: 0.2, clip: 4}"), "--local_rank", 1
    )
    assert (config.seed, config.optim.lr, config.optim.clip, config.optim.eps) == (1, 0.2, 3, 0.5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["seed: 7\r\n", '{\n\t"seed": 7\n}'])
def test_files_load_as_editors_save_them(file, text, encoding):
    assert load("--config", file(text, encoding=encoding)).seed == 7


def test_flags_keep_text_as_typed_and_read_the_rest():
    config = load(
        "--output_dir", "007", "--optim.betas", "[0.5, 0.6]", "--model.from_scratch", "--optim.clip", "null"
    )
    assert (config.output_dir, config.optim.betas, config.model.from_scratch) == ("007", (0.5, 0.6), True)
    assert config.optim.clip is None
    assert load("--train.max_tokens", "1.5B").train.max_tokens == 1_500_000_000


@pytest.mark.parametrize(
    ("alias", "name"),
    [("bf16", "amp_bf16"), ("fp16", "amp_fp16"), ("BF16-true", "pure_bf16"), ("32", "fp32")],
)
def test_precisions_have_their_usual_aliases(alias, name):
    assert load("--precision", alias).precision == name


def test_a_ds_config_implies_its_engine_until_a_later_layer_says_otherwise(file):
    assert load("--config", file("engine: fsdp"), "--deepspeed_config", "zero3.json").engine == "deepspeed"
    assert load("--deepspeed").engine == "deepspeed"
    assert load("--config", file("ds_config: zero3.json"), "--engine", "fsdp").ds_config is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim: {learning_rate: 1}", "unknown key optim.learning_rate; did you mean optim.lr\\?"),
        ("num_train_epochs: 1", "did you mean train.epochs\\?"),
        ("train: {per_device_train_batch_size: 1}", "did you mean train.micro_batch_size\\?"),
        ("rl: {beta: 1}", "did you mean rl.kl\\?"),
        ("beta: 1", "did you mean dpo.beta or rl.kl\\?"),
        ("optim_lr: 1", "did you mean optim.lr\\?"),
        ("checkpoint: {evry: 1}", "did you mean checkpoint.every\\?"),
        ("checkpoint: {colour: 1}", "unknown key checkpoint.colour$"),
        ("load_in_4bit: true", "did you mean model.quantize\\?"),
        ("rl: {server: 'http://a:1,http://b:1'}", "several as a list"),
        ("rl: {server: ['http://a:1', 'http://a:1/v1']}", "each server once"),
        ("rl: {server: 'http://me:secret@a:1'}", "^rl.server .* a password or a query$"),
        ("tracer_round: 1", "unknown key tracer_round$"),
        ("log: {entity: team}", "set log.trackers: wandb"),
        ("trian: {max_steps: 1}", "unknown key trian; did you mean train\\?"),
        ("max_steps: 1", "did you mean train.max_steps"),
        ("train: {batch_size: 0}", "train.batch_size: .*greater than 0"),
        ("train: {micro_batch_size: many}", "train.micro_batch_size: .*'auto'"),
        ("optim: {warmup: 0.1}", "optim.warmup: .*2%"),
        ("optim: {warmup: 3 min}", "optim.warmup: clock time"),
        ("checkpoint: {every: 30m}", "30 min"),
        ("seed: 1\nseed: 2", "run.yaml:2: seed is given twice"),
        ("seed: [1", "run.yaml:1"),
        ("- seed", "key: value"),
        ("extends: run.yaml", "extends itself"),
        ("extends: other.yaml", "can't read .*other.yaml"),
    ],
)
def test_mistakes_name_the_key_or_the_line(file, text, message):
    with pytest.raises(UserError, match=message):
        load("--config", file(text))


@pytest.mark.parametrize(
    ("text", "span"),
    [
        (500, Span(500, "steps")),
        ("2%", Span(2, "percent")),
        ("1B tokens", Span(1e9, "tokens")),
        ("0.5 epoch", Span(0.5, "epochs")),
        ("30 min", Span(1800, "seconds")),
    ],
)
def test_durations_have_units_and_survive_being_written(text, span):
    assert parse_span(text) == parse_span(str(span)) == span


def test_only_rl_needs_room_for_a_group_and_its_file_can_serve_sft_too():
    flags = ["--rl.max_sequences", "4", "--rl.tools", "tools.py:add"]
    read_command("sft", flags)
    with pytest.raises(UserError, match="set rl.max_sequences to 8"):
        read_command("rl", flags)


def test_the_demo_uses_the_recipe_unless_its_run_began_without_it_or_cant_use_it(tmp_path):
    def optimizer(*flags):
        optim = read_command("pretrain", ["--output_dir", str(tmp_path), *flags]).config.optim
        return optim.name, optim.base_width, optim.lr

    assert optimizer() == ("muon", 256, 0.016)
    assert optimizer("--optim.name", "sgd") == ("sgd", None, 4e-3)
    assert optimizer("--lora.rank", "2") == ("adamw", None, 4e-3)
    (tmp_path / "config.yaml").write_text("optim: {name: muon, base_width: 256}")
    assert optimizer() == ("muon", 256, 0.016)
    (tmp_path / "config.yaml").write_text("optim: {name: adamw, lr: 0.004}")
    assert optimizer() == ("adamw", None, 4e-3)


def test_the_demo_runs_only_without_a_config_model_or_data(file):
    demo = read_command("pretrain", ["--ds_config", "zero3.json", "--train.epochs", "1"])
    assert (
        demo.is_demo
        and demo.config.output_dir == "runs/pretrain-deepspeed"
        and demo.config.train.max_steps is None
    )
    for arguments in (["--config", str(file("seed: 1"))], ["--model.path", "gpt2"]):
        with pytest.raises(UserError, match="data.train is not set"):
            read_command("pretrain", arguments)
