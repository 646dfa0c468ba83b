"""A plan's page as Chromium lays it out and paints it."""

import re
import shutil
from dataclasses import replace
from itertools import combinations

import pytest

from placement._plan import Plan
from tests.support.plans import DEVICE, HOST, PLAN

pytestmark = pytest.mark.browser

BUSY = replace(
    PLAN,
    segments=(
        replace(HOST, name="long" * 60, source="s" * 90, reason="why " * 50, bytes_in=2**50),
        replace(HOST, name="層" * 60, route="compute_on", path="scan[0]", runs=10**9),
        replace(DEVICE, name="\ufdfd" * 40, path="/".join(["while[0]"] * 9), runs=None),
        replace(DEVICE, path="p" * 200, bytes_in=2**40, bytes_out=1),
        *[DEVICE, HOST] * 100,
        *(replace(HOST, bytes_in=size) for size in range(40)),
    ),
    exact=False,
    advice=("model.py:12: " + "advice" * 40,),
)

LABELS = """labels => labels.map(label => ({
  text: label.textContent,
  box: label.getBoundingClientRect().toJSON(),
  bounds: (label.closest("g")?.querySelector("rect") ?? label.closest("svg"))
    .getBoundingClientRect().toJSON(),
}))"""

# Each piece of text, with its colour and the nearest colour that is painted behind it.
COLOURS = """elements => elements.filter(element => element.textContent).map(element => {
  const box = element.getBoundingClientRect();
  const paint = (e, css) => getComputedStyle(e)[e instanceof SVGElement ? "fill" : css];
  const behind = document.elementsFromPoint(box.x + box.width / 2, box.y + box.height / 2)
    .filter(e => !e.matches("text, svg, g"))
    .map(e => paint(e, "backgroundColor"))
    .find(colour => colour.startsWith("rgb("));
  return [element.textContent, paint(element, "color"), behind];
})"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if found is None:
        pytest.skip("Chromium is not on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    # Tall, because only what is in view can be hit-tested.
    page = browser.new_page(viewport={"width": 1000, "height": 9000})
    yield page
    page.close()


def luminance(colour):
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def paper(page):
    return luminance(
        page.locator(".placement-plan").evaluate("e => getComputedStyle(e).backgroundColor")
    )


def test_the_page_loads_nothing_but_itself(page, tmp_path):
    file = tmp_path / "plan.html"
    file.write_text(BUSY.to_html())
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(file.as_uri())
    assert requests == [file.as_uri()]
    assert not complaints
    assert page.locator("svg").is_visible()


@pytest.mark.parametrize("render", [Plan.to_html, Plan._repr_html_])
def test_names_that_look_like_markup_stay_text(page, render):
    name = """<b>"'></title></svg></style><script>window.ran = 1</script>&amp;"""
    segment = replace(HOST, name=name, reason=name, source=name, path="<b>loop")
    page.set_content(render(replace(PLAN, segments=(segment,), advice=(name,), _function=name)))
    assert page.locator("b, script").count() == 0
    assert page.evaluate("window.ran") is None
    assert page.locator("td, li").all_text_contents().count(name) == 4
    assert page.locator("h2").text_content() == f"Plan of {name}"
    assert page.locator("g text").first.text_content().startswith(name[:20])


@pytest.mark.parametrize("width", [400, 1000])
def test_labels_neither_overlap_nor_overflow(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.set_content(BUSY.to_html())
    labels = page.locator("svg text").evaluate_all(LABELS)
    assert len(labels) > 100
    axes = ("left", "right"), ("top", "bottom")
    for label in labels:
        box, bounds = label["box"], label["bounds"]
        assert all(bounds[low] <= box[low] and box[high] <= bounds[high] for low, high in axes)
    for one, other in combinations(labels, 2):
        a, b = one["box"], other["box"]
        apart = any(a[high] <= b[low] or b[high] <= a[low] for low, high in axes)
        assert apart, (one["text"], other["text"])
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_meets_wcag_aa_contrast(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_content(BUSY.to_html())
    assert (paper(page) < 0.5) == (scheme == "dark")
    colours = page.locator("text, td, th, h2, h3, p, li").evaluate_all(COLOURS)
    assert len(colours) > 100
    for text, ink, behind in colours:
        darker, lighter = sorted(map(luminance, (ink, behind)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, text


def test_the_fragment_leaves_the_notebook_alone_and_follows_its_theme(page):
    notebook = '<body data-jp-theme-light="false"><table><tr><td id="cell">x</td></tr></table>'
    style = "e => ['font', 'color', 'padding', 'border'].map(name => getComputedStyle(e)[name])"
    page.set_content("<!DOCTYPE html>" + notebook)
    before = page.locator("#cell").evaluate(style)
    page.set_content("<!DOCTYPE html>" + notebook + PLAN._repr_html_())
    assert page.locator("#cell").evaluate(style) == before
    assert paper(page) < 0.5
