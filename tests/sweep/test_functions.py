"""A mark changes nothing about the result of any of JAX's own functions."""

import pytest

from placement import on_host
from tests.support import ROUTES, assert_same, counted, on_cpu
from tests.sweep.catalogue import CALLS

# These trace to no operation, so there is nothing to run on the host.
FORWARDING = {"numpy.asarray"}


def test_the_sweep_holds_200_different_functions_of_five_modules():
    assert len({id(call.function) for call in CALLS}) >= 200
    assert {call.name.split(".")[0] for call in CALLS} == {"numpy", "scipy", "lax", "nn", "random"}


@pytest.mark.parametrize("via", ROUTES)
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
@pytest.mark.sampled(12)
@pytest.mark.insists
def test_a_marked_function_equals_the_unmarked_one(call, via):
    result, callbacks = counted(on_host(call.function, via=via), *call.args, **call.kwargs)
    assert_same(result, on_cpu(call.function, *call.args, **call.kwargs))
    assert callbacks == (via == "callback" and call.name not in FORWARDING)
