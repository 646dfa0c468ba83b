"""A JAX that lacks a hook costs only what needs that hook."""

import json

import pytest

from placement._compat import hooks
from tests.support.processes import ROOT, run_script

pytestmark = pytest.mark.cpu

SCRIPT = ROOT / "tests" / "support" / "without_hooks.py"
PLAIN = {"body", "region", "effect"}
# The only hooks without which a plain body, region or effect may be refused.
ESSENTIAL = {
    f"jax._src.{name}"
    for name in (
        "checkify.error_checks",
        "dispatch.runtime_tokens",
        "dispatch.runtime_tokens.current_tokens",
        "dispatch.runtime_tokens.output_runtime_tokens",
        "interpreters.ad.primitive_linearizations",
        "interpreters.mlir._lowerings",
        "interpreters.mlir._platform_specific_lowerings",
        "interpreters.mlir.lower_jaxpr_to_module",
        "interpreters.partial_eval.has_effects",
        "lax.control_flow.loops._scan_known_hoisting",
        "lib._jax.CompileOnlyPyClient",
        "lib.xla_client.make_cpu_client",
    )
}


def refused_without(*hidden, uses="all"):
    return set(json.loads(run_script(SCRIPT, uses, *hidden, devices=2, double=None).stdout))


def test_this_jax_has_every_hook():
    assert len(hooks.declared) > 50 and not hooks.missing()


def test_few_hooks_are_enough_for_a_plain_body_region_and_effect():
    assert len(ESSENTIAL) <= 25
    assert not refused_without(*hooks.declared.keys() - ESSENTIAL, uses="plain")


def test_without_any_hook_the_package_imports_and_unmarked_programs_work():
    refused = refused_without(*hooks.declared)
    assert refused > PLAIN and "unmarked" not in refused


@pytest.mark.slow
def test_with_every_hook_nothing_is_refused():
    assert not refused_without()


@pytest.mark.slow
@pytest.mark.parametrize("hook", hooks.declared)
def test_without_one_hook_each_use_is_right_or_is_refused_by_its_name(hook):
    refused = refused_without(hook)
    assert hook in ESSENTIAL or not refused & PLAIN
    assert refused == set() or hooks.declared[hook].group.needed_by or hook in ESSENTIAL


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "uses"),
    [
        ("dispatch.get_intermediate_shardings", {"plan", "ref"}),
        ("dtypes.canonicalize_value", {"float64"}),
        ("interpreters.ad.fancy_transposes", {"progress"}),
        ("interpreters.pxla.cc_shard_arg", set()),
    ],
)
def test_a_hook_costs_only_the_constructs_that_need_it(hook, uses):
    assert refused_without(f"jax._src.{hook}") == uses
