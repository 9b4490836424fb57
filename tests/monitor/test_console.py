import fcntl
import os
import pty
import re
import struct
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.ranks import run_on_ranks, started_ranks
from tests.runs import column, settings_for, train_here


def read_all(descriptor):
    text = b""
    with suppress(OSError):
        while chunk := os.read(descriptor, 4096):
            text += chunk
    return text.decode()


def train_on_a_terminal(settings):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    with ThreadPoolExecutor() as pool:
        shown = pool.submit(read_all, screen)
        with open(terminal, "w") as sys.stdout:
            sys.stderr = sys.stdout
            train_here("pretrain", settings)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        return shown.result()


def test_a_terminal_gets_one_bar_with_loss_speed_and_time_left(assets, tmp_path):
    first, second = run_on_ranks(2, train_on_a_terminal, settings_for(assets, "pretrain", tmp_path))
    bars = re.findall(r" *(\d+)%\|[^|]*\| step (\d), loss ([\d.]+), [\d,]+ tokens/s, [\d:?]+ left", first)
    losses = column(tmp_path, "loss")
    assert set(bars) == {(str(25 * step), str(step), f"{losses[step - 1]:.4f}") for step in (1, 2, 3, 4)}
    assert second == ""


def test_a_file_gets_lines_and_no_bar_or_control_character(assets, tmp_path):
    settings = settings_for(assets, "pretrain", tmp_path / "red\x1b[31m")
    with started_ranks(1, train_here, "pretrain", settings) as ((process,), folder):
        process.join()
        output = (folder / "0.output").read_bytes().decode()
    assert "step 4  loss" in output and r"red\x1b[31m" in output
    assert not any(sign in output for sign in ("%|", "\r", "\x1b"))
