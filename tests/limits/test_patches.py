"""The wrappers around JAX's functions. These fail if JAX changes under one.

Those that keep an effect's count are tried by `tests/python/test_effect_nestings.py`.
"""

import gc
import importlib
import json
import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive

import placement
from placement import _doctor, on_host, to_device, to_host
from placement._compat import equations, releases, wrappers
from tests.support.processes import ROOT, run_script


@pytest.mark.isolated
def test_the_wrappers_pass_the_doctors_check():
    assert "the wrappers work" in _doctor._hooks().note


REPLACED = """
    import json, sys
    import jax, jax.experimental.checkify, jax.numpy as jnp
    from jax.extend.core import Primitive

    def functions_and_rules():
        found = {}
        for name, module in sys.modules.copy().items():
            for key, value in vars(module).items() if name.startswith("jax._src") else ():
                if isinstance(value, type) and value.__module__ == name:
                    found.update({f"{key}.{k}": v for k, v in vars(value).items() if callable(v)})
                elif isinstance(value, dict):
                    rules = {k: v for k, v in value.items() if isinstance(k, Primitive)}
                    found.update({f"{key}[{k}]": v for k, v in rules.items()})
                elif callable(value):
                    found[f"{name}.{key}"] = value
        return found

    before = functions_and_rules()

    def report():
        now = functions_and_rules()
        names = [name for name in before if now[name] is not before[name]]
        print(json.dumps([name.rpartition(".")[2] for name in names]))

    import placement
    report()
    jax.jit(placement.on_host(jnp.sin)).lower(1.0)
    report()
    jax.jit(placement.on_host.effect(print)).lower(1.0)
    report()
"""
FOR_EFFECTS = {
    "get_token_input",
    "has_effects",
    "primitive_jvps[reduce]",
    "custom_partial_eval_rules[while]",
}
FOR_SCANS = {
    "_scan_known_hoisting",
    "primitive_linearizations[scan]",
    "custom_partial_eval_rules[scan]",
    "partial_eval_jaxpr_custom_rules[scan]",
}


def test_nothing_of_jax_is_replaced_before_a_program_needs_that():
    lines = run_script(REPLACED, double=None).stdout.splitlines()
    imported, with_a_region, with_an_effect = (set(json.loads(line)) for line in lines)
    assert imported == set()
    assert with_a_region == {"lower_jaxpr_to_module"}
    for_scans = FOR_SCANS if releases.HOISTS_FROM_SCANS else set()
    assert with_an_effect == with_a_region | FOR_EFFECTS | for_scans


WITHOUT_A_WRAPPER = """
    import jax, jax.numpy as jnp, placement
    from jax import lax
    from placement._compat import wrappers

    wrappers.{wrapper} = lambda *_: None
    calls = []
    log = jax.jit(placement.on_host.effect(calls.append))
    log.trace(jnp.float32(0))  # So no rule of ours runs where it is called.
    add = lambda a, b: (log(a), a + b)[1]
    total = lambda x: lax.reduce(x * jnp.ones(5), jnp.float32(0), add, [0])
    loop = lambda x: lax.while_loop(lambda y: y < 3, lambda y: add(y, 1), x)
    scan = lambda w: lax.scan(lambda x, _: (x * add(w, w), None), w, length=3)[0]
    jax.block_until_ready(jax.jit(lambda x: {program})(jnp.float32(0)))
    jax.effects_barrier()
    print(len(calls))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "program", "right"),
    [
        ("before_dropping", "(total(x), x)[1]", [4, 5]),
        ("before_unrolling", "jax.grad(total)(x)", [4, 5]),
        ("before_splitting", "jax.linearize(loop, x)[1](x)", [3]),
    ],
)
def test_without_its_wrapper_jax_would_miscount_an_effect(wrapper, program, right):
    """If the count is right, this JAX no longer needs that wrapper."""
    script = WITHOUT_A_WRAPPER.format(wrapper=wrapper, program=program)
    assert int(run_script(script).stdout) not in right


@pytest.mark.slow
def test_a_scan_is_wrapped_only_on_a_jax_that_would_move_an_effect_out_of_it():
    script = WITHOUT_A_WRAPPER.format(wrapper="keep_in_scans", program="jax.grad(scan)(x)")
    assert int(run_script(script).stdout) == (1 if releases.HOISTS_FROM_SCANS else 3)


def test_the_primitives_that_the_passes_rely_on_still_have_their_names():
    names = {
        value
        for name, value in vars(equations).items()
        if name.isupper() and isinstance(value, str)
    }
    importlib.import_module("jax.experimental.compute_on")
    known = {thing.name for thing in gc.get_objects() if issubclass(type(thing), Primitive)}
    assert len(names) > 10 and names <= known


@pytest.fixture
def attempts(monkeypatch):
    """The jaxprs that reach JAX's own function."""
    wrappers.prepare_for_marks()
    seen, original = [], wrappers._with_memory_kinds_for_tokens

    def recording(lower, name, jaxpr, options):
        seen.append(jaxpr)
        return original(lower, name, jaxpr, options)

    monkeypatch.setattr(wrappers, "_with_memory_kinds_for_tokens", recording)
    return seen


def test_a_program_without_marks_is_lowered_once_and_unchanged(attempts):
    traced = jax.jit(lambda x: jnp.sin(x) + 1).trace(1.0)
    traced.lower()
    assert [str(jaxpr) for jaxpr in attempts] == [str(traced.jaxpr)]


def test_a_mark_that_must_carry_its_failure_has_the_module_lowered_again(attempts):
    inner = placement.jit(on_host.python(abs, returns=lambda x: x), rehearse="tpu")
    jax.jit(lambda x: inner(x) + 1).lower(1.0)
    assert [len(jaxpr.eqns) for jaxpr in attempts] == [2, 1]


@pytest.mark.parametrize("jit", [jax.jit, placement.jit])
def test_an_exact_effect_shares_a_program_with_host_memory(jit):
    seen = []
    update = on_host(lambda s: s + 1, outputs="host")
    step = jit(lambda s, x: (on_host.effect(seen.append)(x), update(s), x)[1:], donate_argnums=0)
    state = to_host(jnp.zeros(3))
    for i in range(2):
        state, x = step(state, jnp.full(3, float(i)))
    jax.effects_barrier()
    assert (state.sharding.memory_kind, x.sharding.memory_kind) == ("pinned_host", "device")
    assert to_device(state).tolist() == [2] * 3 and [x[0] for x in seen] == [0, 1]


def test_jax_still_fails_on_its_own_ordered_effect_with_host_memory():
    """If this stops failing, `_with_memory_kinds_for_tokens` is no longer needed on this JAX."""
    step = jax.jit(lambda s, x: (io_callback(print, None, x, ordered=True), s)[1])
    with pytest.raises(ValueError, match="safe_zip"):
        step.lower(to_host(jnp.zeros(3)), 1.0)


def test_lowering_again_keeps_an_equations_metadata_to_itself():
    inner = placement.jit(on_host.python(abs, returns=lambda x: x), rehearse="tpu")

    def f(x):
        with set_xla_metadata(tag="first"):
            x = jnp.sin(x)
        return jnp.cos(inner(x))

    assert jax.jit(f).lower(1.0).as_text().count('tag = "first"') == 1


def test_a_scan_without_our_effects_still_has_its_invariant_work_moved_out():
    def loss(x, w):
        return jax.lax.scan(lambda c, _: (c * jnp.sin(w), None), x, length=3)[0]

    jax.jit(on_host.effect(print)).trace(1.0)  # This installs the wrappers.
    outermost = [eqn.primitive.name for eqn in jax.make_jaxpr(jax.grad(loss))(1.0, 2.0).eqns]
    assert ("sin" in outermost) == releases.HOISTS_FROM_SCANS


def test_jaxs_own_effects_are_refused_in_jaxs_own_words():
    def f(x):
        return jax.lax.cond(x > 0, lambda: io_callback(print, None, x), lambda: None)

    with pytest.raises(NotImplementedError, match="IO effect not supported") as caught:
        jax.vmap(f)(jnp.ones(2))
    assert not isinstance(caught.value, placement.PlacementError)


def test_no_module_reads_the_frames_of_jax():
    for path in ROOT.glob("placement/**/*.py"):
        assert not re.search(r"_getframe|f_locals|f_back", path.read_text()), path


@pytest.mark.parametrize(
    ("wrapper", "trial"),
    [
        ("_convert_views", "_try_shared_constants"),
        ("_add_compile_options", "_try_compiler_options"),
    ],
)
@pytest.mark.sampled(1)
def test_the_doctor_sees_that_jax_no_longer_calls_a_wrapper(wrapper, trial):
    script = f"""
        from placement import _doctor
        _doctor.wrappers.{wrapper} = lambda: None
        _doctor._hooks()
    """
    assert f"in {trial}" in run_script(script, check=False, double=None).stderr
