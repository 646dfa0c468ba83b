"""The process that loads a compiler: one JSON request a line in, one JSON reply a line out."""

import json
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax

import placement
from placement._compat import plugins
from placement._targets import capabilities
from placement._targets.target import Target
from tools import compilers
from tools.capabilities.catalogue import DOUBLE_CHECK, probes
from tools.capabilities.probe import Probe


def compile_together(batch: Sequence[Probe], place: str, device: Any) -> list[bool]:
    """Compiles one program of all the probes, and says of each whether it is seen on the host."""
    if place.startswith("lapack"):
        if problem := plugins.register_lapack():
            raise RuntimeError(problem)
        batch, place = [p.differentiated() for p in batch] if "," in place else batch, "host"
    if place == "cpu":
        device = jax.devices("cpu")[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    parts = [probe.twice(sharding) if place == "host" else probe.bare(sharding) for probe in batch]

    def program(*arguments: Any) -> list[Any]:
        results = []
        for index, ((fun, _), args) in enumerate(zip(parts, arguments)):
            with jax.named_scope(f"probe{index}_"):
                results.append(fun(*args))
        return results

    if place == "host":
        program = placement.on_host(program, via="compute_on")
    compiled = jax.jit(program).lower(*(args for _, args in parts)).compile()
    if place != "host":
        return [False] * len(batch)
    computations = re.findall(r"^(?:%|ENTRY).*?^}[^\n]*", compiled.as_text(), re.M | re.S)
    host = "".join(text for text in computations if text.endswith('execution_thread="host"'))
    if len(batch) > 1:
        return [f"probe{index}_" in host for index in range(len(batch))]
    return ["f64[" in host if batch[0].name == DOUBLE_CHECK else bool(host)]


def serve(target: str) -> None:
    warnings.simplefilter("ignore")
    # Regions are lowered as the library lowers them, but without the table that is being measured.
    Target.obstacle = lambda *_, **__: None
    capabilities.lapack_call = lambda *_: None
    Target.always_runs = lambda *_: True
    Target.needs_host = lambda *_: False
    device = compilers.devices(compilers.REFERENCE[target])[0]
    print("{}", flush=True)
    for line in sys.stdin:
        place, names = json.loads(line)
        batch = [probes()[name] for name in names]
        try:
            with batch[0].precision():
                reply = {"on_host": compile_together(batch, place, device)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"[:2000]}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
