"""`Plan.check`."""

from dataclasses import replace

import pytest

from placement._errors import PlacementError
from tests.support.plans import DEVICE, HOST, PLAN


def message(plan, **limits):
    with pytest.raises(PlacementError) as error:
        plan.check(**limits)
    return str(error.value)


def test_limits_that_are_just_met_pass():
    assert PLAN.check() is None
    assert PLAN.check(max_crossings=1, max_bytes=2**20 + 16) is None
    assert PLAN.check(max_bytes=2e6) is None


def test_too_many_crossings_lists_the_worst_first():
    hot = replace(HOST, name="log", source="train.py:7", path="scan[0]", runs=2000)
    plan = replace(PLAN, segments=(DEVICE, HOST, hot, HOST), crossings=2002)
    lines = message(plan, max_crossings=10).splitlines()
    assert lines[:5] == [
        "The plan of radius on tpu breaks 1 limit.",
        "",
        "max_crossings=10, but a call makes 2,002 crossings:",
        "  2,000 crossings: log at train.py:7 in scan[0]",
        "  2 crossings: spectrum at model.py:12",
    ]
    assert "move host work out of loops" in lines[5]


def test_max_bytes_counts_both_directions():
    text = message(PLAN, max_bytes=2**20 + 15)
    assert "1,048,592 bytes (1.0 MiB to host, 16 B back)" in text
    assert "1.0 MiB: spectrum at model.py:12" in text
    assert "device at" not in text


def test_host_memory_traffic_is_traced_to_its_device_segment():
    update = replace(DEVICE, name="update", bytes_in=16, bytes_out=2**20)
    assert "1.0 MiB: update at" in message(replace(PLAN, segments=(update,)), max_bytes=0)


def test_a_forbidden_callback_comes_with_its_reason():
    native = replace(HOST, name="native", route="compute_on")
    assert replace(PLAN, segments=(native,)).check(allow_callback=False) is None
    text = message(replace(PLAN, segments=(native, HOST)), allow_callback=False)
    assert "spectrum at model.py:12: eig needs it" in text
    assert "native" not in text


def test_one_error_has_every_broken_limit_and_the_advice():
    plan = replace(PLAN, advice=("model.py:12: send less.",))
    text = message(plan, max_crossings=0, max_bytes=0, allow_callback=False)
    for part in ("3 limits", "max_crossings=0", "max_bytes=0", "allow_callback=False", "send less"):
        assert part in text


def test_an_inexact_count_says_how_it_was_made():
    plan = replace(PLAN, segments=(replace(HOST, runs=None, path="while[0]"),), exact=False)
    text = message(plan, max_crossings=0)
    assert "1 crossing: spectrum at model.py:12 in while[0] (each time)" in text
    assert "one trip of each while and the dearest branch" in text
    assert "one trip" not in message(PLAN, max_crossings=0)


def test_a_large_plan_gives_a_short_message():
    segments = tuple(replace(HOST, source=f"model.py:{line}") for line in range(500))
    text = message(replace(PLAN, segments=segments, crossings=500), max_crossings=1)
    assert "and 492 more" in text
    assert len(text.splitlines()) < 20


@pytest.mark.parametrize("name", ["max_crossings", "max_bytes"])
@pytest.mark.parametrize(
    ("value", "error"),
    [
        ("1 MiB", TypeError),
        (True, TypeError),
        (-1, ValueError),
        (1.5, ValueError),
        (float("nan"), ValueError),
    ],
)
def test_a_bad_limit_is_refused(name, value, error):
    with pytest.raises(error, match=f"{name} must be a whole number.* not {value!r}"):
        PLAN.check(**{name: value})


@pytest.mark.parametrize("value", [None, "no", 0])
def test_allow_callback_must_be_a_bool(value):
    with pytest.raises(TypeError, match="allow_callback must be True or False"):
        PLAN.check(allow_callback=value)
