import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

from megatrain.cli.main import main
from megatrain.monitor.report import MOST_POINTS
from megatrain.monitor.run_folder import RunFolder

MARKUP = "<img src=x><b>%{y}&amp;'\"\x1b"
SHOWN = MARKUP.replace("\x1b", "\\x1b")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.charts = [], [], {}
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        self.tags.append((tag, found))
        if "data-lines" in found:
            self.charts[self.texts[-2]] = json.loads(found["data-lines"])

    def handle_data(self, data):
        if data.strip() and self.lasttag not in ("script", "style"):
            self.texts.append(data)


def write_run(path, lines, config=None):
    path.mkdir(parents=True)
    folder = RunFolder(str(path))
    folder.append("metrics.jsonl", lines)
    folder.write_config(config or {})
    return folder


def report(tmp_path, *words):
    main(["report", *map(str, words), "--out", str(tmp_path / "out.html")])
    return Page(tmp_path / "out.html")


@pytest.fixture
def browse(tmp_path):
    """Opens the report in Chromium. It must raise no error, and ask for no other file."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    flags = ["gpu", "quic", "background-networking", "component-update", "sync"]
    url, errors, requests = (tmp_path / "out.html").as_uri(), [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=[f"--disable-{x}" for x in flags])
        page = browser.new_page(offline=True)
        page.set_default_timeout(120_000)  # A busy machine is slow to parse Plotly.
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))

        def first_chart():
            page.goto(url)
            page.wait_for_selector(".trace", state="attached")
            return page.locator("figure").first

        yield first_chart
        browser.close()
    assert not errors and requests == [url]


def point_at(chart, share=0.5):
    box = chart.locator(".nsewdrag").bounding_box()
    chart.page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2, steps=3)


def heights(chart):
    """Of each drawn line's points, from the first line's first (0) to its last (1)."""
    drawn = chart.locator(".scatterlayer .trace").evaluate_all(
        "lines => lines.map(line => [...line.querySelectorAll('.point')].map(point => point.getCTM().f))"
    )
    return (np.array(drawn) - drawn[0][0]) / (drawn[0][-1] - drawn[0][0])


def test_curves_are_drawn_against_each_runs_own_tokens(tmp_path):
    first = [{"step": n, "loss": 5.0 - n, "tokens": 100 * n} for n in (1, 2, 4)]
    second = [{"step": 4, "loss": 2.0, "tokens": 800}, {"step": 4, "eval_loss": 3}]
    write_run(tmp_path / "a/run", first, {"seed": 1})
    write_run(tmp_path / "b/run", second, {"seed": 2})
    page = report(tmp_path, tmp_path / "a/run", tmp_path / "b", "--x", "tokens")
    assert {
        metric: [(line["run"], line["x"], line["y"]) for line in lines]
        for metric, lines in page.charts.items()
    } == {"loss": [(0, [100, 200, 400], [4, 3, 1]), (1, [800], [2])], "eval_loss": [(1, [800], [3])]}
    assert {"a/run", "b/run", "seed"} <= set(page.texts)


def test_lines_from_before_flops_were_logged_are_drawn_at_their_share_of_them(tmp_path):
    lines = [{"step": 1, "loss": 3.0}, {"step": 4, "loss": 2.0, "flops": 8e20, "parameters": 7 * 10**9}]
    write_run(tmp_path / "run", lines, {})
    page = report(tmp_path, tmp_path / "run", "--x", "flops")
    assert {metric: lines[0]["x"] for metric, lines in page.charts.items()} == {"loss": [2e20, 8e20]}
    assert {"7B", "8e+20"} <= set(page.texts)


def test_a_long_run_is_thinned_to_logged_points_and_keeps_its_spikes_and_ends(tmp_path):
    losses = np.random.default_rng(0).uniform(2, 3, 30_000).round(4)
    losses[[12_345, 12_346]] = 9, 0.5
    write_run(tmp_path / "run", [{"step": n, "loss": loss} for n, loss in enumerate(losses.tolist())])
    (line,) = report(tmp_path, tmp_path / "run").charts["loss"]
    assert len(line["x"]) <= MOST_POINTS and {0, 12_345, 12_346, 29_999} <= set(line["x"])
    assert line["y"] == losses[np.array(line["x"], int)].tolist()
    assert line["means"] == pytest.approx([2.5] * len(line["x"]), abs=0.3)


def test_the_log_axis_smoothing_and_zoom_change_what_is_drawn(tmp_path, browse):
    losses = np.array([16, 8, 4, 2, 1])
    write_run(tmp_path / "run", [{"step": 10 * n, "loss": int(loss)} for n, loss in enumerate(losses)])
    report(tmp_path, tmp_path / "run")
    chart = browse()
    assert heights(chart)[0] == pytest.approx((16 - losses) / 15, abs=0.01)
    chart.page.get_by_label("Smoothing").fill("0.5")
    averages = np.array([np.average(losses[: n + 1], weights=2.0 ** np.arange(n + 1)) for n in range(5)])
    assert heights(chart) == pytest.approx((16 - np.array([losses, averages])) / 15, abs=0.01)
    chart.get_by_label("log").check()
    assert heights(chart) == pytest.approx(np.log2(16 / np.array([losses, averages])) / 4, abs=0.01)

    def steps():
        return sorted(map(float, chart.locator(".xtick").all_text_contents()))

    whole = steps()
    point_at(chart, 0.3)
    chart.page.mouse.down()
    point_at(chart, 0.7)
    chart.page.mouse.up()
    chart.locator(".xtick").get_by_text("40", exact=True).wait_for(state="detached")
    zoomed = steps()
    assert 10 <= min(zoomed) < max(zoomed) <= 30
    chart.get_by_label("log").uncheck()
    assert steps() == zoomed
    chart.locator(".nsewdrag").dblclick(force=True)
    chart.locator(".xtick").get_by_text("40", exact=True).wait_for()
    assert steps() == whole


def test_a_chart_is_drawn_once_in_view_with_the_choices_made_before(tmp_path, browse):
    lines = [{"step": n, "loss": 100**n} | {f"m{m}": n for m in range(30)} for n in (1, 2)]
    write_run(tmp_path / "run", lines)
    report(tmp_path, tmp_path / "run")
    first = browse()
    last = first.page.locator("figure").last
    assert first.get_by_label("log").is_checked() and not last.get_by_label("log").is_checked()
    first.page.get_by_label("Smoothing").fill("0.5")
    assert last.locator("svg").count() == 0
    last.scroll_into_view_if_needed()
    last.locator(".trace").first.wait_for()
    assert heights(last) == pytest.approx(np.array([[0, 1], [0, 2 / 3]]), abs=0.01)


def marked_up_runs(tmp_path):
    for name in (MARKUP, "other"):
        folder = write_run(tmp_path / "runs" / name, [{"step": 1, "loss": 1.5, MARKUP: 2}], {MARKUP: name})
        folder.write_status("failed", 1, MARKUP)
        folder.append("samples.jsonl", [{"step": 1, MARKUP: "</script>" + MARKUP + "\ud800"}])
    return report(tmp_path, tmp_path / "runs")


def test_users_text_stays_text_and_the_page_fetches_nothing(tmp_path):
    page = marked_up_runs(tmp_path)
    names = [tag for tag, _ in page.tags]
    assert not {"img", "b"} & set(names) and names.count("script") == 2
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert "".join(page.texts).count(SHOWN) >= 8 and "\x1b" not in "".join(page.texts)


def test_pointing_reads_the_values_of_the_ticked_runs_under_their_names_as_text(tmp_path, browse):
    marked_up_runs(tmp_path)
    chart = browse()
    chart.page.get_by_label("other").uncheck()
    box = chart.locator(".point").bounding_box()
    chart.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    assert chart.locator(".hoverlayer .legendtext").text_content() == f"{SHOWN} : 1.5"


def test_gaps_odd_values_and_a_line_cut_short_are_passed_over(tmp_path):
    lines = [{"step": 1, "loss": None, "lr": 0.0, "note": "a"}, {"step": 2, "loss": 1e-30}, {"loss": 3}, [1]]
    write_run(tmp_path / "run", [*lines, {"step": 3, "loss": float("nan")}, {"step": 4, "loss": 1e30}])
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    page = report(tmp_path, tmp_path / "run")
    assert list(page.charts) == ["loss", "lr"]
    assert [(line["x"], line["y"]) for line in page.charts["loss"]] == [([2, 4], [1e-30, 1e30])]


def test_mistakes_are_named_and_replace_nothing(tmp_path, capsys):
    write_run(tmp_path / "run", [{"step": 1, "loss": 1}])
    for words, message in (
        ([tmp_path / "absent"], "has no metrics.jsonl"),
        ([tmp_path / "run", "--out", tmp_path / "run/metrics.jsonl"], "ends in .html"),
        ([tmp_path / "run", "--out", "memory://bucket/page.html"], "must be written to a local path"),
        ([tmp_path / "run", "--a\x1b[2J=x://me:SECRET@a"], "arguments: --a\\x1b[2J=x://REDACTED@a"),
    ):
        with pytest.raises(SystemExit, match="2"):
            main(["report", *map(str, words)])
        assert message in capsys.readouterr().err
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text()) == {"step": 1, "loss": 1}


def test_it_does_not_load_pytorch(tmp_path):
    write_run(tmp_path / "run", [{"step": 1, "loss": 1}])
    code = "from megatrain.cli.main import *; main(['report', 'run']); print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["Wrote 'report.html'", "False"]


def test_the_layers_heat_map_keeps_a_spike_and_an_overflow_and_shows_names_as_text(tmp_path, browse):
    names = [MARKUP, f"{MARKUP}.up.weight", "blocks.1", "blocks.1.up.weight", "head.weight"]
    lines = [{"step": n} | {f"layers/{name}/grad_norm": 0.5 for name in names} for n in range(1, 901)]
    lines[400][f"layers/{MARKUP}.up.weight/grad_norm"], lines[700]["layers/blocks.1/grad_norm"] = 80.0, None
    write_run(tmp_path / "run", [{"step": 1, "loss": 1.0}]).append("layers.jsonl", lines)
    report(tmp_path, tmp_path / "run")
    chart = browse().page.locator("figure.layers")
    chart.scroll_into_view_if_needed()
    chart.locator(".hm image").first.wait_for(state="attached")
    assert set(chart.locator(".ytick").all_text_contents()) == {SHOWN, "blocks.1"}
    drawn = chart.locator("[data-layers]").evaluate
    assert drawn("plot => plot.data[1].x[plot.data[1].z[1].indexOf(1)]") == 702
    assert chart.locator("option").all_text_contents()[4:] == ["blocks", "outside the blocks", "up.weight"]
    chart.get_by_label("layers", exact=True).select_option("up.weight")
    values = np.array(drawn("plot => plot.data[0].customdata"))
    assert values.shape == (2, 300) and values[0, 133] == pytest.approx(80, rel=1e-3)
    assert (values != 0.5).sum() == 1
