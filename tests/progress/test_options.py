"""What is drawn, and where."""

import io
import sys

import jax
import jax.numpy as jnp
import pytest

import placement
from placement import progress

pytest.importorskip("tqdm")


def count(start, *, steps=12):
    return jax.lax.fori_loop(0, steps, lambda _, x: x + 1, start)


def test_by_default_a_finished_bar_is_left_on_stderr(capsys):
    assert progress(count)(0, steps=7) == 7
    captured = capsys.readouterr()
    assert not captured.out
    assert "100%" in captured.err
    assert "7/7" in captured.err


def test_options_reach_tqdm_from_the_decorator():
    screen = io.StringIO()
    progress(desc="fit", unit="epoch", file=screen)(count)(0)
    final = screen.getvalue().split("\r")[-1]
    assert final.startswith("fit: 100%")
    assert "epoch" in final


def test_a_disabled_bar_draws_nothing(capsys):
    assert (
        progress(lambda x: jax.lax.while_loop(lambda x: x < 5, lambda x: x + 1, x), disable=True)(0)
        == 5
    )
    assert capsys.readouterr() == ("", "")


def test_an_unknown_option_is_refused_at_once():
    with pytest.raises(placement.PlacementError, match=r"`count`.*tqdm refuses.*print_rate"):
        progress(count, print_rate=10)


def test_without_tqdm_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match=r"\[progress\]"):
        progress(count)


def test_tracing_planning_and_compiling_open_no_bar(bars):
    f = placement.jit(progress(count))
    f.eval_shape(0), f.plan(0), f.lower(0).compile()
    assert not bars
    f(0)
    assert [bar.finished_at for bar in bars] == [12]


def test_the_innermost_of_two_marks_draws_the_bar(bars):
    progress(progress(count, desc="inner"), desc="outer")(0)
    assert [(bar.desc, bar.finished_at) for bar in bars] == [("inner", 12)]


def test_a_method_sees_changes_to_its_object(bars):
    class Trainer:
        steps = 3

        @progress
        def train(self, x):
            return count(x, steps=self.steps)

    trainer = Trainer()
    trainer.train(0)
    trainer.steps = 5
    assert trainer.train(0) == 5
    assert [bar.finished_at for bar in bars] == [3, 5]


def test_a_scan_that_stacks_in_host_memory_is_refused():
    store = placement.progress(lambda x: jax.lax.map(placement.to_host, x))
    with pytest.raises(placement.PlacementError, match="stacks its results in host memory"):
        placement.jit(store)(jnp.ones((4, 8)))
