"""Taking in a release of JAX, and what the project says of those that it supports."""

import json
import re
import tomllib

import jax
import pytest

from tests.support.processes import ROOT
from tools import release


@pytest.fixture(scope="module")
def names():
    return release.public_signatures() | release.hook_signatures()


def test_it_names_what_has_gone_and_what_has_another_signature(names):
    private, public = (
        "jax._src.interpreters.mlir.call_lowering",
        "jax.interpreters.mlir.ir_constant",
    )
    assert "(val" in names[public] and "(fn_name, " in names[private]
    before = {**names, private: "(name)", "jax._src.core.lost": "()"}
    lines = release.changes(before, {**names, "jax._src.core.lost": None, public: "(x)"})
    assert "gone: jax._src.core.lost" in lines
    assert f"changed: {private}\n  from (name)\n  to   {names[private]}" in lines
    assert f"changed: {public}\n  from {names[public]}\n  to   (x)" in lines


def test_the_record_is_that_of_the_newest_supported_release(names):
    record = json.loads(release.RECORD.read_text())
    assert record["jax"] == list(release.supported())[-1]
    if jax.__version__ == record["jax"]:
        assert names.keys() == record["names"].keys(), "run `python -m tools.release`"


@pytest.mark.parametrize(
    ("version", "bound", "tested"), [("7.3.1", "7.4", "7.3.1"), ("0.10.3", None, None)]
)
def test_a_release_is_listed_in_order_and_moves_the_bounds_if_it_is_the_newest(
    version, bound, tested
):
    text = release.PROJECT.read_text()
    before, after = map(tomllib.loads, (text, release.with_release(text, version, "3.14")))
    releases = after["tool"]["placement"]["releases"]
    assert releases == {**release.supported(), version: "3.14"}
    if bound is None:
        assert after["project"] == before["project"] and list(releases)[1] == version
        return
    assert after["project"]["dependencies"][:2] == [
        f"{name}>=0.10.2,<{bound}" for name in ("jax", "jaxlib")
    ]
    assert f"jax<={tested}" in after["project"]["optional-dependencies"]["test"]


def test_the_readme_gives_the_range_of_supported_releases():
    oldest, *_, newest = release.supported()
    stated = re.findall(r"JAX from (\S+) to ([\d.]+\d)", (ROOT / "README.md").read_text())
    assert stated == [(oldest, newest)]
