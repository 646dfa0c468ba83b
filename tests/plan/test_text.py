"""A printed plan, and the units and tables that it is made of."""

import random
import re
from dataclasses import replace

import pytest

from placement._wording import count, human_bytes, table
from tests.support.plans import DEVICE, HOST, PLAN


def lines_of(*segments, **fields):
    return str(replace(PLAN, segments=segments, **fields)).splitlines()


def names_of(*segments):
    """The table's first column, frames included."""
    return [line.split("  ")[0] for line in lines_of(*segments)[3:] if "why:" not in line]


def test_a_small_plan_in_full():
    assert lines_of(DEVICE, HOST, advice=("model.py:12: send less.",)) == [
        "tpu: 1 crossing/call (callback), 1.0 MiB to host, 16 B back; exact; async",
        "",
        "segment   where          runs       in   out  source       reason",
        "device    device            1        -     -  model.py:12",
        "spectrum  host callback     1  1.0 MiB  16 B  model.py:12  eig needs it",
        "",
        "Advice:",
        "- model.py:12: send less.",
    ]


def test_a_repl_shows_the_same_as_print():
    assert repr(PLAN) == str(PLAN)


def test_a_busy_verdict_is_one_line():
    segments = replace(HOST, route="compute_on"), replace(HOST, runs=None)
    lines = lines_of(*segments, crossings=2000, bytes_to_device=2**29, exact=False, blocks=True)
    assert lines[0] == (
        "tpu: 2,000 crossings/call (callback+compute_on), 1.0 MiB to host, 512.0 MiB back; "
        "inexact; blocks"
    )
    assert lines[4].split()[3] == "?"
    assert "one trip of each while" in " ".join(lines)


@pytest.mark.parametrize("segments", [(), (DEVICE,)])
def test_a_plan_without_host_segments_says_so(segments):
    lines = lines_of(*segments, crossings=0, bytes_to_host=0, bytes_to_device=0)
    assert lines[0] == "tpu: no crossings, everything runs on the device"


def test_host_memory_traffic_shows_without_a_crossing():
    lines = lines_of(replace(DEVICE, bytes_in=16, bytes_out=2**20), crossings=0)
    assert "1.0 MiB to host, 16 B back" in lines[0]
    assert lines[3].split()[3:7] == ["16", "B", "1.0", "MiB"]


def test_segments_nest_under_their_control_flow():
    paths = ["scan[0]", "scan[0]/cond[1]", "scan[0]", "", "while[0].test"]
    assert names_of(*(replace(HOST, path=path) for path in paths)) == [
        "scan[0]",
        "| spectrum",
        "| cond[1]",
        "| | spectrum",
        "| spectrum",
        "spectrum",
        "while[0].test",
        "| spectrum",
    ]


def test_a_repeating_group_is_folded():
    assert names_of(*[DEVICE, HOST] * 250, DEVICE) == [
        "repeated 250 times",
        "| device",
        "| spectrum",
        "device",
    ]


def test_numbered_names_fold_into_a_range_even_within_a_fold():
    layers = [[DEVICE, *(replace(HOST, name=f"h{i}_{j}") for j in range(9))] for i in range(50)]
    assert names_of(*(segment for layer in layers for segment in layer)) == [
        "repeated 50 times",
        "| device",
        "| repeated 9 times",
        "| | h0_0 .. h49_8",
    ]


def test_like_loops_are_folded_but_branches_are_not():
    loops = (replace(HOST, path=f"scan[{i}]") for i in range(6))
    assert names_of(*loops) == ["repeated 6 times", "| scan[0] .. scan[5]", "| | spectrum"]
    branches = (replace(HOST, path=f"cond[{i}]") for i in range(6))
    assert names_of(*branches)[::2] == [f"cond[{i}]" for i in range(6)]


@pytest.mark.parametrize(
    "change",
    [{"bytes_in": 8}, {"runs": 2}, {"route": "compute_on"}, {"source": ""}, {"reason": "other"}],
)
def test_a_segment_that_differs_is_not_folded_away(change):
    fold = ["repeated 5 times", "| spectrum"]
    assert names_of(*[HOST] * 5, replace(HOST, **change), *[HOST] * 5) == [*fold, "spectrum", *fold]


@pytest.mark.parametrize("seed", range(10))
def test_unfolding_gives_back_every_segment_in_order(seed):
    rng = random.Random(seed)
    names = [n for _ in range(12) for n in rng.choices("abc", k=3) * rng.randint(1, 4)] * 2
    rows = names_of(*(replace(HOST, name=name) for name in names))

    def unfold(indent):
        result = []
        while rows and rows[0].startswith(indent):
            row = rows.pop(0).removeprefix(indent)
            fold = re.fullmatch(r"repeated (\d+) times", row)
            result += unfold(indent + "| ") * int(fold[1]) if fold else [row]
        return result

    assert len(rows) < len(names)
    assert unfold("") == names


@pytest.mark.parametrize("path", ["", "/".join(["scan[0]"] * 60), "p" * 300])
def test_long_text_wraps_and_nothing_is_lost(path):
    reason = " ".join(f"word{i}" for i in range(40))
    segment = replace(HOST, name="N" * 300, source="S" * 200, reason=reason, path=path, runs=10**30)
    lines = lines_of(segment, crossings=10**30, advice=("V" * 400,))
    text = "\n".join(lines)
    assert max(map(len, lines)) <= 100
    assert re.findall(r"word\d+", text) == reason.split()
    assert [text.count(letter) for letter in "NSV"] == [300, 200, 400]


def test_wide_characters_count_as_two_columns():
    lines = lines_of(replace(HOST, name="層" * 80, reason="層" * 150))
    assert max(len(line) + line.count("層") for line in lines) <= 100
    assert "".join(lines).count("層") == 230


def test_control_characters_are_spelled_out():
    lines = lines_of(replace(HOST, name="a\nb\x1b[2J\u202e", reason="\r\t", source="\udc80"))
    assert len(lines) == 4
    assert lines[3].isprintable()
    assert lines[3].startswith(r"a\nb\x1b[2J\u202e  host")


@pytest.mark.parametrize(
    ("n", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1536, "1.5 KiB"),
        (2**20 - 1, "1.0 MiB"),
        (3 * 2**40, "3.0 TiB"),
        (2**70, "1,024.0 EiB"),
    ],
)
def test_bytes_in_human_units(n, text):
    assert human_bytes(n) == text


def test_counts_agree_with_their_noun():
    assert [count(n, "run") for n in (0, 1, 2000)] == ["0 runs", "1 run", "2,000 runs"]


@pytest.mark.parametrize("column", [1, "calls"])
def test_a_table_aligns_its_columns(column):
    text = table(["name", "calls"], [["a", 7], ["longer", 1000]], right_aligned=[column])
    assert text.splitlines() == ["name    calls", "a           7", "longer   1000"]
