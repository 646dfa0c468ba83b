"""A marked function sees and does what the unmarked one would, or says that it cannot."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import PlacementError, on_device, on_host, to_host
from tests.support import assert_same
from tests.support.ways import like_first, raising_ways, settled, three_ways

MARKS = {
    "on_host": on_host,
    "on_device": on_device,
    "stored": functools.partial(on_host, outputs="host"),
    "python": functools.partial(on_host.python, returns=jnp.zeros(4)),
    "progress": placement.progress,
}


@three_ways
@pytest.mark.parametrize("mark", MARKS)
def test_dicts_and_keywords_keep_their_order_at_any_depth(mark, way):
    def columns(table, **more):
        return jnp.stack([*table["z"].values(), *more.values()])

    def f(x):
        inner = collections.defaultdict(int, b=x, a=x + 1)
        return MARKS[mark](columns)({"z": inner, "y": None}, width=x + 2, height=x + 3)

    assert way(f)(jnp.float32(0)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("outputs", ["device", "host"])
def test_a_result_keeps_the_order_of_its_keys(outputs):
    assert list(on_host(lambda x: {"b": x, "a": x}, outputs=outputs)(jnp.ones(2))) == ["b", "a"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    w: jax.Array
    k: object = dataclasses.field(default=None, metadata={"static": True})


def test_static_fields_that_are_equal_but_unlike_are_not_confused():
    seen = []
    region = on_host(on_host.effect(lambda model: seen.append(repr(model.k))))
    for k in (1, 1.0, True, (1,), (1.0,)):
        region(Model(jnp.ones(2), k))
    assert seen == ["1", "1.0", "True", "(1,)", "(1.0,)"]


@pytest.mark.parametrize("mark", [on_host, on_device])
def test_a_change_to_an_argument_warns_unless_it_is_returned(mark):
    def update(g, model):
        model.w = model.w - g

    for call in (lambda f, m: f(m.w, m), lambda f, m: f(m.w, model=m)):
        with pytest.warns(UserWarning, match=r"`update`.*argument `model` in place.*Return"):
            call(mark(update), Model(jnp.ones(2)))
        returned = call(mark(lambda g, model: update(g, model) or model), Model(jnp.ones(2)))
        assert returned.w.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("value", "offset"),
    [(np.float64(1.7e9 + 3), 1.7e9), (np.int64(2**40 + 3), 2**40), (np.array([2**40 + 3]), 2**40)],
)
def test_a_traced_mark_gets_numpy_values_that_narrowing_would_change(value, offset):
    assert on_host(lambda x, t: x + (t - offset))(jnp.zeros(()), value) == 3


@raising_ways
def test_a_python_body_refuses_integers_that_would_wrap_around(way):
    seen = []
    log = on_host.effect(seen.append)
    with pytest.raises(PlacementError, match=r"`append`.*int64.*jax_enable_x64"):
        way(lambda: log(np.array([1_700_000_000_123])))()
    way(lambda: log(np.array([123])))()
    assert seen == [123]


@raising_ways
def test_a_masked_value_is_refused(way):
    log = way(like_first(np.ma.log))
    with pytest.raises(PlacementError, match=r"masked array.*filled"):
        log(jnp.array([1.0, -5.0]))
    assert log(jnp.ones(2)).tolist() == [0, 0]


async def upload(x):
    pass


def stream(x):
    yield x


@raising_ways
@pytest.mark.parametrize("body", [upload, stream])
def test_an_effect_whose_code_would_never_run_is_refused(body, way):
    with pytest.raises(PlacementError, match=r"runs none of its code.*asyncio.run"):
        on_host.effect(body)
    with pytest.raises(PlacementError, match=r"nothing will run.*asyncio.run"):
        way(on_host.effect(lambda x: body(x)))(jnp.ones(2))


def test_a_ref_is_refused_by_a_python_body():
    with pytest.raises(PlacementError, match=r"`print`.*`ref\[...\]`"):
        placement.jit(on_host.effect(print))(jax.new_ref(jnp.ones(2)))


def test_a_body_for_compute_on_may_put_an_operand_in_host_memory():
    scale = on_host(lambda s, k: s * jax.device_put(k, jax.memory.Space.Host), outputs="host")
    assert placement.jit(scale)(to_host(jnp.ones(2)), jnp.arange(2.0)).tolist() == [0, 1]


@pytest.mark.isolated
@pytest.mark.parametrize("jit", ["jax", "placement"])
@pytest.mark.parametrize("operation", ["scatter", "reduce", "reduce_window"])
def test_a_mark_that_an_operation_applies_inside_its_kernel(operation, jit):
    def program(mark):
        add = mark(lambda a, b=1: a + b)
        return (jax.jit if jit == "jax" else placement.jit)(
            {
                "scatter": lambda x: x.at[jnp.array([1, 2])].apply(add),
                "reduce": lambda x: lax.reduce(x, 0.0, add, (0,)),
                "reduce_window": lambda x: lax.reduce_window(x, 0.0, add, (2,), (1,), "VALID"),
            }[operation]
        )

    x = jnp.arange(4.0)
    with pytest.raises(PlacementError, match=r"inside a kernel.*Mark the whole operation"):
        program(functools.partial(on_host, via="callback"))(x)
    with pytest.raises(PlacementError, match="inside a kernel"):
        program(on_host).trace(x).lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize("derive", [jax.grad, lambda f: jax.grad(jax.checkpoint(f))])
def test_a_scan_of_no_steps_runs_no_body(derive):
    root = like_first(lambda s: 1 // 0)
    f = derive(lambda a, s: lax.scan(lambda c, _: (c * root(s), None), a, length=0)[0])
    assert placement.jit(f)(1.0, -1.0) == 1


@three_ways
def test_each_element_of_a_batch_has_the_whole_timeout(way):
    limits = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("placement._host.jobs.run", lambda f, _, t, __: limits.append(t) or f())
        settled(way(jax.vmap(like_first(np.sin, timeout=7))), jnp.ones(3))
    assert limits == [7] * 3


@pytest.mark.parametrize("mark", [on_host.python, on_host.effect])
@pytest.mark.parametrize("returns", [lambda x: x, jax.ShapeDtypeStruct((2,), np.float32)])
def test_python_marks_survive_cloudpickle(mark, returns):
    cloudpickle = pytest.importorskip("cloudpickle")
    f = cloudpickle.loads(cloudpickle.dumps(mark(lambda x: np.cos(x), returns=returns)))
    assert_same(placement.jit(f)(jnp.zeros(2)), jnp.ones(2))


def test_a_functions_attributes_are_kept_but_hide_no_method():
    def step(x):
        return x

    step.tag, step.plan = "train", None
    assert placement.jit(step).tag == on_host(step).tag == "train"
    assert placement.jit(step).plan(1.0).crossings == 0


@pytest.mark.parametrize("outer", [jax.jit, placement.jit])
def test_a_placement_jit_with_nothing_to_place_is_lowered_once(outer):
    layer = placement.jit(jnp.sin)
    model = outer(lambda x: functools.reduce(lambda y, _: layer(y), range(5), on_host(jnp.cos)(x)))
    assert model.lower(jnp.ones(4)).as_text().count("stablehlo.sine") == 1
