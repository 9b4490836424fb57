"""Planted candidates that are wrong, fail or are slow: none is chosen, on any rank."""

import logging
import os
import re
import time
from dataclasses import replace

import pytest
import torch

from megatrain.config.loading import build_config
from megatrain.distributed.mesh import join_mesh
from megatrain.errors import UserError
from megatrain.kernels import trials
from megatrain.kernels.choice import Kernels
from megatrain.kernels.trials import Operation, Trial, Unavailable
from tests.ranks import run_on_ranks

CPU = torch.device("cpu")


def wrong_in_backward(values):
    return values.sin().detach() + 1.001 * (values.sin() - values.sin().detach())


def wrong_when_compiled(values):
    return values.cos() if torch.compiler.is_compiling() else values.sin()


def raising(values):
    raise RuntimeError("no kernel image\nis available")


def slow(values):
    time.sleep(0.02)
    return values.sin()


FAULTY = {
    "backward": wrong_in_backward,
    "no_gradient": lambda values: values.sin().detach(),
    "nan": lambda values: values.sin() / 0 * 0,
    "shape": lambda values: values.sin()[None],
    "raises": raising,
    "missing": Unavailable("isn't installed", "pip install sines"),
}


def sine(candidates, **fields):
    def example():
        return [torch.randn(100, requires_grad=True)]

    return Operation("attention", candidates, torch.sin, example, "100 values", torch.float32, **fields)


def choose(operation, setting="auto", **fields):
    return Kernels(setting, CPU, **fields).choose(operation)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MEGATRAIN_CACHE", str(tmp_path))
    caplog.set_level(logging.INFO, "megatrain")
    return tmp_path / "kernels"


def taking(monkeypatch, **seconds):
    monkeypatch.setattr(Trial, "time", lambda _, names: {name: seconds[name] for name in names})


def test_the_fastest_that_agrees_is_chosen_and_the_log_says_what_became_of_the_rest(caplog):
    state = torch.get_rng_state()
    assert choose(sine(FAULTY | {"slow": slow, "plain": torch.sin})) == "plain"
    assert torch.equal(torch.get_rng_state(), state)
    for words in (
        "backward isn't used: it differs from plain fp32 by 1.0e-03",
        "raises isn't used: it raises RuntimeError: no kernel image.",
        "Kernel for attention: plain (slow 2",
        "run `pip install sines`",
    ):
        assert words in caplog.text


def test_a_candidate_that_is_wrong_only_when_compiled_is_left_out_only_of_compiled_runs():
    operation = sine({"planted": wrong_when_compiled, "plain": torch.sin}, is_small=True)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert [choose(replace(operation, compiled=each)) for each in (False, True)] == ["planted", "plain"]


def test_the_tenth_candidate_is_compiled_as_the_first_is():
    candidates = {str(index): lambda values, index=index: wrong_when_compiled(values) for index in range(10)}
    with torch.compiler.set_stance(force_backend="eager"):
        assert choose(sine(candidates | {"plain": torch.sin}, is_small=True, compiled=True)) == "plain"


def test_small_work_takes_the_first_that_agrees_without_timing_or_running_the_rest(monkeypatch):
    taking(monkeypatch)
    assert choose(sine(FAULTY | {"slow": slow, "plain": lambda _: pytest.fail()}, is_small=True)) == "slow"


@pytest.mark.parametrize(("second", "winner"), [(0.97, "first"), (0.9, "plain")])
def test_a_near_tie_goes_to_the_order_of_preference(monkeypatch, second, winner):
    taking(monkeypatch, first=1.0, plain=second)
    assert choose(sine({"first": torch.sin, "plain": torch.sin})) == winner


def test_a_resume_repeats_its_choice_unless_that_no_longer_agrees(monkeypatch, tmp_path):
    operation, first = sine({"first": torch.sin, "plain": torch.sin}), Kernels("auto", CPU)
    taking(monkeypatch, first=2.0, plain=1.0)
    assert first.choose(operation) == "plain"
    monkeypatch.setenv("MEGATRAIN_CACHE", str(tmp_path / "another host"))
    taking(monkeypatch, first=1.0, plain=2.0)
    assert choose(operation) == "first" and choose(operation, earlier=first.chosen) == "plain"
    assert choose(replace(operation, shapes="others"), earlier=first.chosen) == "first"
    gone = dict.fromkeys(first.chosen, "missing")
    assert choose(sine(FAULTY | {"plain": torch.sin}), earlier=gone) == "plain"


def test_a_cached_choice_runs_nothing_and_is_made_anew_when_what_it_rests_on_changes(monkeypatch):
    calls = []

    def counted(values):
        calls.append(None)
        return values.sin()

    def runs(operation):
        calls.clear()
        assert choose(operation) == "counted"
        return bool(calls)

    operation = sine({"wrong": wrong_in_backward, "counted": counted, "plain": slow})
    assert runs(operation) and not runs(replace(operation, example=None))
    taking(monkeypatch, counted=1.0, plain=2.0)
    assert runs(replace(operation, shapes="200 values")) and runs(replace(operation, libraries=["numpy"]))
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert runs(operation)


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[]", b'{"verdicts": {"plain": 3}}', b'{"times": {"a": -1}}', None]
)
def test_a_cache_that_is_corrupt_or_cannot_be_written_does_no_harm(cache, content, monkeypatch):
    taking(monkeypatch, a=2.0, plain=1.0)
    operation = sine({"wrong": wrong_in_backward, "a": torch.sin, "plain": torch.sin})
    if content is None:
        cache.write_text("a file in the folder's place")
    else:
        choose(operation)
        (file,) = cache.iterdir()
        file.write_bytes(content)
    assert choose(operation) == "plain"


def test_plain_runs_no_candidate_and_a_named_one_is_taken_however_slow():
    operation = sine({"slow": slow, "plain": torch.sin})
    for setting in ("plain", {"attention": "plain"}):
        assert choose(replace(operation, example=None), setting) == "plain"
    assert choose(operation, {"attention": "slow"}) == "slow"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("other", "there is no kernel 'other'; give one of auto, plain, backward"),
        ("missing", "missing isn't installed; run `pip install sines`"),
        ("backward", "backward differs from plain fp32"),
        ("raises", "raises raises RuntimeError"),
    ],
)
def test_a_named_kernel_that_cannot_be_used_is_refused(name, message):
    with pytest.raises(UserError, match=f"kernels.attention: {message}"):
        choose(sine(FAULTY | {"plain": torch.sin}), {"attention": name})


@pytest.mark.parametrize(
    ("given", "message"), [("fast", "give auto, plain"), ({"atention": "x"}, "no operation")]
)
def test_a_setting_that_names_no_operation_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        build_config({"kernels": given})


def test_a_named_kernel_whose_operation_the_run_lacks_is_warned_of(caplog):
    kernels = Kernels({"attention": "sine", "decoding": "paged", "update": "plain"}, CPU)
    kernels.choose(sine({"sine": torch.sin}))
    kernels.warn_of_unused()
    assert re.findall(r"kernels\.(\w+) has no effect", caplog.text) == ["decoding"]


def test_a_second_model_does_not_inherit_a_kernel_that_it_cannot_use():
    kernels = Kernels("auto", CPU)
    assert kernels.choose(sine({"sine": torch.sin, "plain": slow})) == "sine"
    assert kernels.choose(sine({"sine": Unavailable("passes over a hook"), "plain": slow})) == "plain"


def choose_on_unequal_ranks(cache):
    os.environ["MEGATRAIN_CACHE"], world = cache, join_mesh("cpu").world
    trials._ROUNDS = 1
    candidates = {name: torch.sin if world.is_first else kernel for name, kernel in FAULTY.items()}
    # Each rank by itself would take the other of these.
    candidates |= {
        "first's": torch.sin if world.is_first else slow,
        "plain": slow if world.is_first else torch.sin,
    }
    chosen = [Kernels("auto", CPU, world).choose(sine(candidates)) for _ in ("measured", "cached")]
    with pytest.raises(UserError, match="missing isn't installed on rank 1"):
        Kernels({"attention": "missing"}, CPU, world).choose(sine(candidates))
    return chosen


def test_a_candidate_that_fails_or_is_missing_on_one_rank_is_used_on_none(tmp_path):
    assert run_on_ranks(2, choose_on_unequal_ranks, str(tmp_path)) == [["first's"] * 2] * 2
