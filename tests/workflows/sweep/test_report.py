import math
import shutil

import pytest

from megatrain.config.resolve import read_command
from tests.cli.test_report import MARKUP, SHOWN, Page, browse  # noqa: F401
from tests.workflows.sweep.sweeps import make_up, write_sweep
from tests.workflows.sweep.test_fits import law


def test_each_size_has_its_best_rate_and_the_law_goes_through_those(assets, tmp_path):
    def figures(config):
        size, tokens = 10**6 * config.model.overrides["hidden_size"], 10**8 * config.train.max_steps
        off = math.log(config.optim.lr / 0.002) ** 2 + 0.01 * (config.seed - 0.5)
        loss = None if config.optim.lr > 0.5 else law(size, tokens) + off
        return {"eval_loss": loss, "parameters": size, "tokens": tokens}

    ladder = [{"model.overrides.hidden_size": n, "train.max_steps": n} for n in (8, 16, 32, 64)]
    grid = {"size": ladder, "optim.lr": [0.001, 0.002, 0.004, 0.008, 1], "seed": [0, 1]}
    targets = [{"parameters": "128M", "tokens": "12.8B"}, {"parameters": "1M", "tokens": "1T"}]
    found = make_up(write_sweep(assets, tmp_path, grid, predict=targets), figures)
    rates, (predicted,) = found["fits"]["rates"], found["fits"]["law"]["predictions"]
    assert [(each["parameters"], each["fitted"]) for each in rates] == [
        (n * 10**6, pytest.approx(0.002)) for n in (8, 16, 32, 64)
    ]
    assert predicted["low"] < predicted["loss"] == pytest.approx(law(128e6, 128e8), rel=0.002)
    assert sum("diverged, and the fits leave it out" in note for note in found["notes"]) == 8
    assert len(found["notes"]) == 9 and "No prediction is given for 1M parameters" in found["notes"][-1]
    assert set(found["notes"]) <= set(Page(tmp_path / "out/report.html").texts)


def test_a_best_value_at_the_edge_is_said_and_too_few_points_predict_nothing(assets, tmp_path):
    grid, target = {"optim.lr": [1, 2, 4], "optim.clip": [1, 2]}, {"parameters": 9, "tokens": 9}
    found = make_up(
        write_sweep(assets, tmp_path, grid, predict=target),
        lambda config: {"eval_loss": 9 - config.optim.lr * config.optim.clip, "parameters": 1, "tokens": 1},
    )
    notes = "\n".join(found["notes"])
    assert (
        "for optim.clip=1, 4, lies at the grid's edge; try higher" in notes and "optim.clip, 2, lies" in notes
    )
    assert "no prediction is given" in notes and found["fits"]["law"] is None


@pytest.mark.parametrize(
    ("key", "values", "metric", "best"),
    [
        ("data.seq_len", [16, 32], "eval_loss", 0),
        ("model.tokenizer", ["llama", "gpt2"], "eval_bits_per_byte", 1),
        ("eval.max_batches", [1, 2], "eval_bits_per_byte", 1),
        ("data.eval", ["text_eval.jsonl", "chats.jsonl"], None, None),
    ],
)
def test_runs_are_compared_only_by_what_means_the_same_in_all(assets, tmp_path, key, values, metric, best):
    values, losses = [str(assets / v) if isinstance(v, str) else v for v in values], iter([1, 2])

    def figures(config):
        loss = next(losses)
        return {"eval_loss": loss, "eval_bits_per_byte": 3 - loss, "tokenizer": str(config.model.tokenizer)}

    found = make_up(write_sweep(assets, tmp_path, {key: values}), figures)
    assert (found["compared_by"], found["best"]) == (metric, None if best is None else found["runs"][best])


@pytest.mark.parametrize(
    ("stage", "grid", "tokens", "metric"),
    [
        ("dpo", {"dpo.beta": [0.1, 0.5]}, [9, 9], "eval_accuracy"),
        ("dpo", {"dpo.sft_weight": [0.1, 0.5]}, [9, 9], "eval_loss"),
        ("dpo", {"data.seq_len": [16, 96]}, [5, 9], None),
        ("distill", {"distill.temperature": [1, 2]}, [9, 9], None),
    ],
)
def test_losses_of_another_objective_or_of_other_targets_are_not_compared(
    assets, tmp_path, stage, grid, tokens, metric
):
    figures = (
        {"eval_loss": 1 + place, "eval_accuracy": place, "eval_tokens": each}
        for place, each in enumerate(tokens)
    )
    found = make_up(write_sweep(assets, tmp_path, grid, stage=stage), lambda _: next(figures))
    best = {"eval_loss": found["runs"][0], "eval_accuracy": found["runs"][1]}.get(metric)
    assert (found["compared_by"], found["best"]) == (metric, best)


def test_the_best_runs_settings_are_a_config_for_another_run_while_there_is_a_best(assets, tmp_path):
    shared, best = {"checkpoint": {"dir": str(tmp_path / "saved"), "keep": 1}}, tmp_path / "out/best.yaml"
    path = write_sweep(assets, tmp_path, {"optim.lr": [0.1, 0.2]}, shared)
    make_up(path, lambda config: {"eval_loss": 1 - config.optim.lr})
    config = read_command("pretrain", ["--config", str(best)]).config
    assert (config.optim.lr, config.checkpoint.keep, config.checkpoint.dir) == (0.2, 1, None)
    assert config.output_dir == "runs/pretrain" and config.data.train == str(assets / "text.jsonl")
    make_up(write_sweep(assets, tmp_path, {"optim.lr": [0.3]}), lambda _: {})
    assert not best.exists()
    best.write_text("mine")
    make_up(write_sweep(assets, tmp_path, {"optim.lr": [0.4]}), lambda _: {})
    assert best.read_text() == "mine"


def test_schedules_of_the_mix_are_an_axis(assets, tmp_path):
    text = {"path": str(assets / "text.jsonl")}
    mixes = [[text | {"name": "a"}, text | {"name": "b", "weight": {0: 1, at: 2}}] for at in ("50%", "80%")]
    path = write_sweep(assets, tmp_path, {"data.train": mixes})
    best = make_up(path, lambda config: {"eval_loss": 1 + ("50%" in config.data.durations)})["best"]
    assert best["settings"]["data.train"][1]["weight"] == {"0": 1, "80%": 2}


def test_users_text_stays_text(assets, tmp_path):
    path = write_sweep(assets, tmp_path, {"log.run_name": [MARKUP, "</script><img>"]})
    make_up(path, lambda config: {"eval_loss": 1, MARKUP: 5})
    page = Page(tmp_path / "out/report.html")
    assert page.texts.count(SHOWN) == 3 and not {"img", "b"} & {tag for tag, _ in page.tags}


def test_the_best_mix_goes_by_each_sources_own_loss(assets, tmp_path):
    def figures(config):
        a, b = (source.weight for source in config.data.train)
        own = {
            "eval_loss/held_out/a": 3 - 3 * math.log(a + 0.01),
            "eval_loss/held_out/b": 3 - math.log(b + 0.01),
        }
        return own | {"eval_loss": 9.0, "eval_loss/held_out": 9 * a}

    sources = [{"path": str(assets / "text.jsonl"), "name": name} for name in "ab"]
    path = write_sweep(assets, tmp_path, {"mix": {"random_mixes": 8}}, {"data.train": sources})
    (mix,) = make_up(path, figures)["fits"]["mixes"]
    assert mix["best"] == pytest.approx({"a": 0.755, "b": 0.245}, abs=1e-3) and len(mix["sets"]) == 2


@pytest.mark.sweep
def test_the_table_sorts_any_metric_is_drawn_and_users_text_stays_text(assets, tmp_path, browse):  # noqa: F811
    notes = ["a long start " * 30 + end for end in (MARKUP, "</script>")]
    path = write_sweep(assets, tmp_path, {"optim.lr": [1e-5, 0.002, 0.03], "log.run_name": notes})
    make_up(path, lambda config: {"eval_loss": 1 + abs(config.optim.lr - 0.003) * 1000, MARKUP: 5})
    shutil.copy(tmp_path / "out/report.html", tmp_path / "out.html")
    chart = browse()
    page = chart.page

    def cells(column):
        return page.locator(f"#runs td:nth-child({column})").all_inner_texts()

    page.click("#runs th:has-text('eval_loss')")
    assert cells(2) == ["2", "2", "3.99", "3.99", "28", "28"] and cells(4)[0].endswith(SHOWN)
    page.click("#runs th:has-text('eval_loss')")
    assert cells(3) == ["0.03", "0.03", "1e-05", "1e-05", "0.002", "0.002"]
    page.select_option("#x", "log.run_name")
    page.select_option("#y", MARKUP)
    assert chart.locator(".plot").evaluate("plot => plot.data[0].y") == [5] * 6
    ticks = chart.locator(".xtick").all_text_contents()
    assert "<img src=x><b>" in ticks[0] and ticks[1].endswith("</script>") and max(map(len, ticks)) <= 32
    assert not page.locator("img").count()
    assert page.locator("#runs").bounding_box()["width"] < page.viewport_size["width"]
