import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from megatrain.cli.main import main
from megatrain.monitor.report import charts
from megatrain.monitor.run_folder import RunFolder

MARKUP = "<img src=x>'\"&\x1b"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.charts = [], "", {}
        self.loader(path.read_text())

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        self.tags.append((tag, found))
        if tag == "svg":
            self.chart = self.charts[found["aria-label"]] = {
                "labels": [],
                "polyline": [],
                "polygon": [],
                "g": [],
            }
        if tag in ("polyline", "polygon"):
            self.chart[tag].append([tuple(map(float, point.split(","))) for point in found["points"].split()])
        if tag == "g":
            self.chart["g"].append(json.loads(found["data-readings"]))

    def handle_data(self, data):
        self.text += data
        if self.tags and self.tags[-1][0] == "text" and data.strip() and "dy" in self.tags[-1][1]:
            self.chart["labels"].append((float(self.tags[-1][1]["y"]), data))


def write_run(path, lines, config=None):
    path.mkdir(parents=True)
    folder = RunFolder(str(path))
    folder.append("metrics.jsonl", lines)
    folder.write_config(config or {})
    return folder


def report(tmp_path, *words):
    main(["report", *map(str, words), "--out", str(tmp_path / "out.html")])
    return Page(tmp_path / "out.html")


def test_points_lie_where_the_axis_labels_say(tmp_path):
    write_run(
        tmp_path / "a/run", [{"step": n, "loss": 5.0 - n, "tokens": 100 * n} for n in (1, 2, 4)], {"seed": 1}
    )
    write_run(
        tmp_path / "b/run",
        [{"step": 4, "loss": 2.0, "tokens": 800}, {"step": 4, "eval_loss": 3}],
        {"seed": 2},
    )
    page = report(tmp_path, tmp_path / "a/run", tmp_path / "b", "--x", "tokens")
    chart = page.charts["loss"]
    height = {label: y for y, label in chart["labels"]}
    at = [charts.LEFT + (charts.RIGHT - charts.LEFT) * tokens / 800 for tokens in (100, 200, 400, 800)]
    assert chart["polyline"] == [list(zip(at, map(height.get, "431"), strict=False)), [(at[3], height["2"])]]
    assert page.charts["eval_loss"]["g"] == [[[at[3], "800", "3"]]]
    assert all(words in page.text for words in ("a/run", "b/run", "seed"))


def test_a_long_run_is_thinned_and_keeps_its_spike(tmp_path):
    write_run(tmp_path / "run", [{"step": n, "loss": 9.0 if n == 12_345 else 2.0} for n in range(1, 30_001)])
    chart = report(tmp_path, tmp_path / "run").charts["loss"]
    assert len(chart["polyline"][0]) == charts.MOST_POINTS and (tmp_path / "out.html").stat().st_size < 30_000
    (x, top), height = (
        min(chart["polygon"][0], key=lambda point: point[1]),
        {b: a for a, b in chart["labels"]},
    )
    assert top == pytest.approx(height["8"] + (height["8"] - height["6"]) / 2, abs=0.2)
    assert x == pytest.approx(charts.LEFT + (charts.RIGHT - charts.LEFT) * 12_345 / 30_000, abs=2)


def marked_up_runs(tmp_path):
    for name in (MARKUP, "other"):
        folder = write_run(tmp_path / "runs" / name, [{"step": 1, "loss": 1.5, MARKUP: 2}], {MARKUP: name})
        folder.write_status("failed", 1, MARKUP)
        folder.append("samples.jsonl", [{"step": 1, MARKUP: "</script>" + MARKUP + "\ud800"}])
    return report(tmp_path, tmp_path / "runs")


def test_users_text_stays_text_and_the_page_fetches_nothing(tmp_path):
    page = marked_up_runs(tmp_path)
    names = [tag for tag, _ in page.tags]
    assert "img" not in names and names.count("script") == 1
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert page.text.count("<img src=x>'\"&\\x1b") >= 8 and "\x1b" not in page.text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_pointing_reads_the_values_of_the_runs_that_are_shown(tmp_path):
    marked_up_runs(tmp_path)
    user = """<script>[...document.querySelectorAll("label")].find(l => l.textContent == "other").click();
    document.querySelector("svg").dispatchEvent(new PointerEvent("pointermove", {clientX: 99}))</script>"""
    (tmp_path / "used.html").write_text((tmp_path / "out.html").read_text() + user)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags = [*flags.split(), "disable-component-update", "dump-dom", f"user-data-dir={tmp_path / 'profile'}"]
    flags += ["no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "used.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    readout = re.sub("<.*?>", "", re.search(r'<div id="readout".*', shown)[0])
    assert readout == "1.5 &lt;img src=x&gt;'\"&amp;\\x1b, step 1"


def test_gaps_odd_values_and_a_line_cut_short_are_passed_over(tmp_path):
    lines = [{"step": 1, "loss": None, "lr": 0.0, "note": "a"}, {"step": 2, "loss": 1e-30}, {"loss": 3}, [1]]
    write_run(tmp_path / "run", [*lines, {"step": 3, "loss": float("nan")}, {"step": 4, "loss": 1e30}])
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    page = report(tmp_path, tmp_path / "run")
    assert list(page.charts) == ["loss", "lr"] and "log scale" in page.text
    assert [step for _, step, _ in page.charts["loss"]["g"][0]] == ["2", "4"]


def test_mistakes_are_named_and_replace_nothing(tmp_path, capsys):
    write_run(tmp_path / "run", [{"step": 1, "loss": 1}])
    for words, message in (
        ([tmp_path / "absent"], "has no metrics.jsonl"),
        ([tmp_path / "run", "--out", tmp_path / "run/metrics.jsonl"], "ends in .html"),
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
