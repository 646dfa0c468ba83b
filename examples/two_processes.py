"""Two `jax.distributed` processes with one CPU device each: which process runs which body?

Outside `shard_map`, a body runs once on the whole array, in the process that has the mesh's first
device. Inside, each process runs it on its own shards. A failure in one process fails the call in
both. Run with no arguments, the script starts both processes on this machine.
"""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
from jax import P

import placement
from placement import on_host

seen = []


class NegativeInput(Exception):
    pass


def cumsum(x):
    seen.append(x.tolist())
    if (x < 0).any():
        raise NegativeInput(x)
    return np.cumsum(x)


def work(process, address):
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.sharding.Mesh(jax.devices(), ("i",))
    body = on_host.python(cumsum, returns=lambda x: x)
    each = jax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    everywhere = jax.NamedSharding(mesh, P())
    whole, per_shard = (placement.jit(f, out_shardings=everywhere) for f in (body, each))

    def attempt(title, program, values):
        data = np.array(values, np.int32)
        x = jax.make_array_from_callback((4,), jax.NamedSharding(mesh, P("i")), data.__getitem__)
        seen.clear()
        try:
            outcome = program(x).tolist()
        except NegativeInput:
            outcome = "NegativeInput"
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert "in another process" in str(error)
            outcome = "JAX's error"
        print(f"process {process}, {title}: body saw {seen}; got {outcome}")
        return outcome

    assert attempt("whole array", whole, [1, 2, 3, 4]) == [1, 3, 6, 10]
    assert attempt("shard_map", per_shard, [1, 2, 3, 4]) == [1, 3, 3, 7]
    # The exception itself stays in the process that raised it. The other learns only of a failure.
    errors = ["NegativeInput", "JAX's error"]
    assert attempt("whole array fails", whole, [1, 2, 3, -4]) == errors[process]
    assert attempt("second shard fails", per_shard, [1, 2, 3, -4]) == errors[1 - process]
    assert attempt("the next call", per_shard, [4, 3, 2, 1]) == [4, 7, 2, 3]
    jax.distributed.shutdown()


def main():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    commands = [[sys.executable, __file__, str(process), address] for process in range(2)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    workers = [subprocess.Popen(command, env=env, text=True, **pipes) for command in commands]
    try:
        outputs = [worker.communicate(timeout=200)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], "\n".join(outputs)
    # JAX logs each failed callback, with its traceback.
    for output in outputs:
        print(*(line for line in output.splitlines() if line.startswith("process")), sep="\n")


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
