"""A plan's markup. What needs layout is in test_browser.py."""

import re
from dataclasses import replace
from xml.etree import ElementTree

from tests.support.plans import DEVICE, HOST, PLAN


def parse(*segments, **fields):
    """The fragment, through a parser that refuses malformed markup."""
    return ElementTree.fromstring(replace(PLAN, segments=segments, **fields)._repr_html_())


def shapes(root, kind):
    return [shape for shape in root.iter() if f"pl-{kind}" in shape.get("class", "").split()]


def extent(rect, start, size):
    return float(rect.get(start)), float(rect.get(start)) + float(rect.get(size))


def encloses(outer, inner):
    sides = [(extent(outer, *a), extent(inner, *a)) for a in (("x", "width"), ("y", "height"))]
    return all(a < c and d < b for (a, b), (c, d) in sides)


def corners(arrow):
    return [tuple(map(float, point.split(","))) for point in arrow.get("points").split()]


def test_the_page_is_a_document_round_the_fragment():
    page = PLAN.to_html()
    assert page.startswith("<!DOCTYPE html>")
    assert PLAN._repr_html_() in page
    assert not re.search(r"<script|<link|src=|href=|url\(|@import|https?:", page)


def test_the_fragment_has_no_ids_and_only_scoped_styles():
    root = parse(DEVICE, HOST)
    assert not root.findall(".//*[@id]")
    rules = re.findall(r"([^{}]+)\{", root.find("style").text)
    selectors = [s for rule in rules if "@media" not in rule for s in rule.split(",")]
    assert selectors
    assert all(".placement-plan" in selector for selector in selectors)


def test_the_table_and_the_advice_are_there():
    root = parse(HOST, advice=("model.py:12: send less.",), exact=False)
    row = ["spectrum", "host callback", "1", "1.0 MiB", "16 B", "model.py:12", "eig needs it"]
    assert [cell.text for cell in root.iter("td")] == row
    assert [item.text for item in root.iter("li")] == ["model.py:12: send less."]
    assert "one trip of each while" in "".join(root.itertext())


def test_each_segment_is_in_its_lane_and_its_loop():
    root = parse(DEVICE, replace(HOST, path="scan[0]"))
    (device_lane, host_lane), (device, host) = shapes(root, "lane"), shapes(root, "box")
    (loop,) = shapes(root, "frame")
    assert encloses(device_lane, device)
    assert encloses(host_lane, host)
    assert encloses(loop, host)
    assert not encloses(loop, device)


def test_arrows_go_there_and_back_and_grow_with_bytes():
    there, back = map(corners, shapes(parse(HOST), "arrow"))
    assert there[0][0] == min(x for x, _ in there)
    assert back[0][0] == max(x for x, _ in back)
    assert there[-1][1] - there[0][1] > 2 * (back[-1][1] - back[0][1])


def test_a_device_segment_has_an_arrow_only_for_host_memory():
    assert not shapes(parse(DEVICE), "arrow")
    assert len(shapes(parse(replace(DEVICE, bytes_in=64)), "arrow")) == 1


def test_repeats_are_folded():
    root = parse(*[DEVICE, HOST] * 250)
    assert len(shapes(root, "box")) == 2
    assert [row[0].text for row in root.find(".//tbody")] == [
        "repeated 250 times",
        "device",
        "spectrum",
    ]


def test_a_picture_that_is_cut_short_says_so_and_the_table_is_whole():
    root = parse(*(replace(HOST, bytes_in=size) for size in range(500)))
    assert len(shapes(root, "box")) == 40
    assert "460 more rows below" in [text.text for text in root.iter("text")]
    assert len(root.find(".//tbody")) == 500


def test_an_empty_plan_is_only_its_verdict():
    root = parse(crossings=0, bytes_to_host=0, bytes_to_device=0)
    assert [child.tag for child in root] == ["style", "h2", "p"]


def test_any_name_can_be_saved_in_any_encoding():
    name = "層<&\x00\udc80"
    assert replace(PLAN, segments=(replace(HOST, name=name),), _function=name).to_html().isascii()
    assert parse(replace(HOST, name=name)).find(".//td").text == r"層<&\x00\udc80"
