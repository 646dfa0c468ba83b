import collections
import importlib
import os
import random

import pytest

# JAX loads libtpu wherever it is installed, and without these libtpu asks a cloud metadata server
# what machine it is on. A real TPU host sets its own values.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
# With `JAX_PLATFORMS=cuda,cpu` the tests run on a GPU, which their processes must then share.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Most of the suite's time is LLVM optimising tiny programs. XLA's own passes still run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

pytest.register_assert_rewrite("tests.support")

if double := os.environ.get("PLACEMENT_DOUBLE"):
    importlib.import_module("tools.doubles").install(double)

_children = {}


def _run_isolated(item, devices=1, cores=None, timeout=120, double=double):
    from tests.support.processes import Child

    # A test may have these as parameters, in place of options of its marker.
    key = item.funcargs.get("devices", devices), cores, item.funcargs.get("double", double)
    child = _children[key] = _children.get(key) or Child.with_devices(*key)
    if problem := child.run(item, timeout):
        _children.pop(key).close()
        pytest.fail(problem, pytrace=False)


def pytest_runtest_setup(item):
    from tests.support.processes import ON_GPU

    if ON_GPU and item.get_closest_marker("cpu"):
        pytest.skip("it assumes that the default backend is a CPU")
    if not ON_GPU and item.get_closest_marker("gpu"):
        pytest.skip("it needs a GPU as the default backend: set JAX_PLATFORMS=cuda,cpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    from placement import PlacementError
    from tests.support.processes import ON_GPU

    try:
        return (yield)
    except PlacementError as error:
        is_refused = "is not supported under compute_on on gpu" in str(error)
        if is_refused and ON_GPU and item.get_closest_marker("insists"):
            pytest.skip("a GPU has this operation only on the callback route")
        raise


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run tests marked `isolated` in a subprocess. Their arguments must pickle."""
    marker = pyfuncitem.get_closest_marker("isolated")
    if marker is None:
        return None
    _run_isolated(pyfuncitem, **marker.kwargs)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of each test that is marked `sampled`, mark all but a fixed choice of its cases as slow."""
    cases = collections.defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            cases[item.path.name, item.originalname, *marker.args].append(item)
    for (_, name, count), some in cases.items():
        random.Random(name).shuffle(some)
        for item in some[count:]:
            item.add_marker(pytest.mark.slow)


def pytest_sessionfinish():
    while _children:
        _children.popitem()[1].close()
