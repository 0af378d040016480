"""Search is tested on made-up timings, so that no test depends on the machine's speed."""

from dataclasses import replace

import numpy as np
import pytest

from nbgrad import Context, Device, Tensor, Variable, capture, jit
from nbgrad.compile.opts.apply import parse_opts, show_opts
from nbgrad.compile.opts.axes import IllegalOpt
from nbgrad.runtime import pins, search
from nbgrad.runtime.trial import Trial
from tests.oracle import assert_close, sample


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NBGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(search, "SECONDS_A_WIDTH", 1e6)
    monkeypatch.setattr(search, "neighbours", lambda *given, every=search.neighbours: list(every(*given))[:6])


def kernel_of(tensor):
    return tensor.schedule().calls[0].kernel


def timed_as(monkeypatch, seconds):
    timed = []
    monkeypatch.setattr(Trial, "seconds", lambda _, kernel: timed.append(kernel) or seconds(kernel))
    return timed


def test_the_winner_is_used_and_kept_on_disk(monkeypatch):
    a = sample(53, 67)
    start = kernel_of(Tensor(a).sum(1))
    timed = timed_as(monkeypatch, lambda kernel: 1.0 if kernel.opts == start.opts else 0.5)
    with Context(BEAM=1, THREADS=2), capture() as report:
        assert_close(Tensor(a).sum(1), a.sum(1), 1e-5, 1e-5)
    assert report.kernels[0].opts != show_opts(start.opts)
    timed.clear()
    assert show_opts(search.best_opts(start, Device["CPU"], 2, 1, ())) == report.kernels[0].opts
    assert not timed


def test_a_lucky_timing_does_not_beat_the_recipe(monkeypatch):
    start, lucky = kernel_of(Tensor(sample(59, 67)).sum(1)), iter([0.1])
    timed = timed_as(monkeypatch, lambda kernel: 1.0 if kernel.opts == start.opts else next(lucky, 1.1))
    assert search.best_opts(start, Device["CPU"], 1, 2, ()) == start.opts
    assert len(set(timed)) > 1


def test_a_candidate_with_another_result_is_dropped(monkeypatch):
    x = Tensor(sample(61, 67))
    start, wrong = kernel_of(x.sum(1)), kernel_of(x.max(1))
    monkeypatch.setattr(search, "compile_kernel", lambda formula, target, opts: replace(wrong, opts=opts))
    assert [opts for opts, _ in search.attempts(start, Device["CPU"], 1, 1, ())] == [start.opts]


def test_the_budget_ends_a_search(monkeypatch):
    monkeypatch.setattr(search, "SECONDS_A_WIDTH", 1e-9)
    start, timed = kernel_of(Tensor(sample(43, 67)).sum(1)), timed_as(monkeypatch, lambda kernel: 1.0)
    search.best_opts(start, Device["CPU"], 1, 1, ())
    assert {kernel.opts for kernel in timed} == {start.opts}


def test_an_interrupted_search_keeps_nothing_and_loses_nothing(monkeypatch):
    def interrupt(kernel):
        raise KeyboardInterrupt

    a = sample(47, 67)
    total = Tensor(a).sum(1)
    timed_as(monkeypatch, interrupt)
    with Context(BEAM=1), pytest.raises(KeyboardInterrupt):
        total.realize()
    assert_close(total, a.sum(1), 1e-5, 1e-5)


def test_search_runs_kernels_with_indices_variables_and_updates(monkeypatch):
    timed = timed_as(monkeypatch, lambda kernel: 1 / (1 + len(kernel.opts)))
    a, rows = sample(40, 48), np.array([3, 39, 0], np.int32)
    cache, start = Tensor(a), Variable("start", 0, 37).bind(37)
    with Context(BEAM=1):
        cache[start : start + 3] = Tensor(a)[Tensor(rows)] * 2
        assert_close(cache, np.concatenate([a[:37], a[rows] * 2]))
    assert len(set(timed)) > 1


def test_a_pin_reaches_code_that_has_already_run():
    x, double = Tensor(sample(41, 3)), jit(lambda x: x * 2.5)
    double(x)
    formula, device = kernel_of(x * 2.5).formula, Device["CPU"]
    with pytest.raises(IllegalOpt):
        pins.pin(formula, device, parse_opts("unroll(z)"))
    pins.pin(formula, device, parse_opts("unroll(j)"))
    with capture() as report:
        assert_close(double(x), x.numpy() * 2.5)
        pins.unpin(formula, device)
        double(x)
    assert [kernel.opts == "unroll(j)" for kernel in report.kernels] == [True, False]


def test_a_search_ends_at_once_if_made_up_indices_are_out_of_range(monkeypatch):
    a, rows = sample(16, 48), np.array([100, 101], np.int32)
    start = kernel_of(Tensor(a)[Tensor(rows) - 100])
    monkeypatch.setattr(search, "neighbours", lambda *_: pytest.fail("no candidate can be checked"))
    assert [opts for opts, _ in search.attempts(start, Device["CPU"], 1, 1, ())] == [start.opts]
    with Context(BEAM=1):
        assert_close(Tensor(a)[Tensor(rows) - 100], a[:2])


@pytest.mark.parametrize("device", ["NULL", "PYTHON"])
def test_a_device_without_timings_keeps_the_recipe(monkeypatch, device):
    timed = timed_as(monkeypatch, lambda kernel: 1.0)
    with Context(BEAM=1, DEV=device):
        assert (Tensor.ones(8, 8).contiguous() * 3).realize().device == device
    assert not timed


def test_a_candidate_that_the_driver_refuses_is_dropped(monkeypatch):
    start, device = kernel_of(Tensor(sample(37, 67)).sum(1)), Device["CPU"]

    def load(_, script, threads, real=device.load):
        if script.commands[0].kernel.source != start.source:
            raise RuntimeError("too many threads a block")
        return real(script, threads)

    monkeypatch.setattr(type(device), "load", load)
    timed_as(monkeypatch, lambda kernel: 1.0)
    assert search.best_opts(start, device, 1, 1, ()) == start.opts


@pytest.mark.parametrize("saved", [b"unroll(z)", b"retired(i)", b"split(i"])
def test_saved_opts_that_no_longer_apply_are_searched_for_again(monkeypatch, saved):
    start, timed = kernel_of(Tensor(sample(31, 67)).sum(1)), timed_as(monkeypatch, lambda kernel: 1e-9)
    monkeypatch.setattr(search.disk, "load", lambda key: saved if key == "search" else None)
    monkeypatch.setattr(search.disk, "key_of", lambda *parts: parts[0])
    assert search.best_opts(start, Device["CPU"], 1, 1, ()) == start.opts
    assert timed


def test_a_small_size_does_not_rule_out_a_search_at_a_large_one(monkeypatch):
    start = kernel_of(Tensor(sample(29, 67))[: Variable("n", 1, 29).bind(1)].sum(0))
    timed_as(monkeypatch, lambda kernel: 1e-9)
    assert search.best_opts(start, Device["CPU"], 1, 1, (1,)) == start.opts
    timed_as(monkeypatch, lambda kernel: 1.0 if kernel.opts == start.opts else 0.5)
    assert search.best_opts(start, Device["CPU"], 1, 1, (29,)) != start.opts
