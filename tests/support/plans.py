"""A plan built without JAX, for tests to vary with `dataclasses.replace`."""

from dataclasses import replace

from placement._plan import Plan, Segment

HOST = Segment(
    name="spectrum",
    side="host",
    route="callback",
    reason="eig needs it",
    path="",
    source="model.py:12",
    runs=1,
    bytes_in=2**20,
    bytes_out=16,
    primitives=("eig",),
)
DEVICE = replace(HOST, name="device", side="device", route=None, reason="", bytes_in=0, bytes_out=0)
PLAN = Plan(
    target="tpu",
    segments=(DEVICE, HOST),
    crossings=1,
    bytes_to_host=2**20,
    bytes_to_device=16,
    exact=True,
    blocks=False,
    advice=(),
    _function="radius",
)
