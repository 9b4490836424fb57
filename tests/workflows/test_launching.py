import os
import signal
import sys
import threading
import time

import psutil
import pytest

from megatrain.cli.main import main
from megatrain.workflows import launching
from megatrain.workflows.launching import Launcher
from tests.runs import status
from tests.workflows.pipelines import write_pipeline

RANK = """
import os, pathlib, signal, sys, time
rank = os.environ["RANK"]
signal.signal(signal.SIGUSR1, lambda *_: (pathlib.Path(f"stopped{rank}").touch(), sys.exit(0)))
pathlib.Path(f"pid{rank}").write_text(str(os.getpid()))
if sys.argv[1:] == [rank]:
    while not pathlib.Path("pid0").exists() or not pathlib.Path("pid0").read_text():
        time.sleep(0.01)
    sys.exit(3)
time.sleep(100)
"""


def signal_when(condition, number):
    def send():
        for _ in range(10_000):
            if condition():
                os.kill(os.getpid(), number)
                return
            time.sleep(0.02)

    threading.Thread(target=send, daemon=True).start()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "rank.py").write_text(RANK)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_signal_reaches_every_rank(folder):
    launcher, before = Launcher(), signal.getsignal(signal.SIGUSR1)
    signal_when(lambda: len(list(folder.glob("pid*"))) == 3, signal.SIGUSR1)
    assert launcher.run(["rank"], 3) == 0 and launcher.signal == "SIGUSR1"
    assert len(list(folder.glob("stopped*"))) == 3 and signal.getsignal(signal.SIGUSR1) == before


def test_when_one_rank_fails_the_others_are_ended(folder, monkeypatch):
    monkeypatch.setattr(launching, "GRACE_S", 0.1)
    assert Launcher().run(["rank", "1"], 2) == 3
    assert not psutil.pid_exists(int((folder / "pid0").read_text()))


def test_the_users_launcher_is_started_once_with_the_words_as_they_are(folder):
    record = [sys.executable, "-c", "import sys; open('words', 'a').write(repr(sys.argv[1:]))"]
    assert Launcher().run(["megatrain", "--config=a b;$c"], 8, record) == 0
    assert (folder / "words").read_text() == "['megatrain', '--config=a b;$c']"


def test_sigterm_saves_the_real_stage_and_starts_no_other(assets, tmp_path, capsys):
    entry, out = {"stage": "pretrain", "data.train": str(assets / "text.jsonl")}, tmp_path / "out"
    endless = entry | {"model.path": str(assets / "llama"), "train.max_steps": 10**6}
    path = write_pipeline(tmp_path, {"pretrain": endless, "more": entry})
    signal_when((out / "pretrain/metrics.jsonl").exists, signal.SIGTERM)
    main(["run", str(path)])
    assert (status(out / "pretrain")["status"], status(out / "pretrain")["reason"]) == ("stopped", "SIGTERM")
    assert (out / "pretrain/checkpoints/latest").exists() and not (out / "more").exists()
    assert "Stopped in pretrain" in capsys.readouterr().out


def test_it_refuses_to_be_started_by_a_launcher(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit, match="2"):
        main(["run", "pipeline.yaml"])
    assert "without a launcher" in capsys.readouterr().err
