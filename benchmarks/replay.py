"""Replays the schedule of a program that was compiled for CUDA, on a model of an H100.

The model has one stream for kernels, and one copy engine for each direction of the link. A kernel
takes as long as its arithmetic or its memory traffic needs. Host work and collectives take no time,
and a `cond` takes its dearest branch. So the seconds compare schedules, and measure no hardware.
"""

import dataclasses
import functools
import math
import re
from dataclasses import dataclass

LINK = 25e9  # Bytes a second, in each direction.
FLOPS = 600e12
MEMORY = 2.5e12  # Bytes a second.

_HEADING = re.compile(r"(ENTRY )?%(\S+) \(")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\w*\[([\d,]*)\](\{.*?\})?")
_NAME = re.compile(r"%([\w.-]+)")
_CONTROL_FLOW = "while", "conditional", "call"


@dataclass
class Cost:
    """What one device spends. The bytes of callbacks are apart, since only one device has them."""

    seconds: float = 0
    fetched: float = 0
    stored: float = 0
    from_callbacks: float = 0
    to_callbacks: float = 0

    def add(self, other: "Cost", times: int) -> None:
        for name, value in dataclasses.asdict(other).items():
            setattr(self, name, getattr(self, name) + times * value)

    def to_device(self, devices: int) -> float:
        return devices * self.fetched + self.from_callbacks

    def to_host(self, devices: int) -> float:
        return devices * self.stored + self.to_callbacks


@dataclass(frozen=True)
class _Buffer:
    shape: tuple[int, ...]
    size: float
    is_on_host: bool


@dataclass(frozen=True)
class _Instruction:
    name: str
    kind: str
    operands: list["_Instruction"]
    results: list[_Buffer]
    literal: str
    attributes: str

    @property
    def inputs(self) -> list[_Buffer]:
        return [buffer for operand in self.operands for buffer in operand.results]

    @property
    def outputs(self) -> list[_Buffer]:
        """What it computes. The type of a start also has its operands and a handle."""
        if self.kind == "copy-start":
            return self.results[:1]
        if self.kind.endswith("-start"):
            return self.results[len(self.inputs) : -1]
        return self.results


def _buffers(text: str) -> list[_Buffer]:
    buffers = []
    for _, bits, sizes, layout in _ARRAY.findall(text):
        shape = tuple(map(int, filter(None, sizes.split(","))))
        buffers.append(_Buffer(shape, math.prod(shape) * int(bits or 8) / 8, "S(5)" in layout))
    return buffers


def _on_device(buffers: list[_Buffer]) -> float:
    return sum(buffer.size for buffer in buffers if not buffer.is_on_host)


class _Module:
    """The computations of a compiled module, each with its instructions in scheduled order."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, _Instruction]] = {}
        known: dict[str, _Instruction] = {}
        for line in text.splitlines():
            heading, row = _HEADING.match(line), _INSTRUCTION.match(line)
            if heading:
                known = self.computations[heading[1] or heading[2]] = {}
            elif row:
                name, types, kind, operands, rest = row.groups("")
                read = [known[operand] for operand in _NAME.findall(operands)]
                known[name] = _Instruction(name, kind, read, _buffers(types), operands, rest)

    def called_by(self, instruction: _Instruction) -> list[str]:
        names = _NAME.findall(instruction.attributes.partition("metadata=")[0])
        return [name for name in names if name in self.computations]

    def inside(self, instruction: _Instruction) -> list[_Instruction]:
        """`instruction`, and all those of the computations that it calls."""
        found = [instruction]
        for name in self.called_by(instruction):
            for inner in self.computations[name].values():
                found += self.inside(inner)
        return found

    def trips(self, instruction: _Instruction) -> int:
        """How often it runs its body. A scan that a failure can stop has its length in its test."""
        known = re.search(r"known_trip_count\W+n\W+(\d+)", instruction.attributes)
        test = re.search(r"condition=%([\w.-]+)", instruction.attributes)
        if known:
            return int(known[1])
        if not test:
            return 1
        steps = [one for top in self.computations[test[1]].values() for one in self.inside(top)]
        bounds = [one.literal for one in steps if one.kind == "constant"]
        return max([1, *map(int, filter(str.isdigit, bounds))])

    def kernel_seconds(self, kernel: _Instruction) -> float:
        inside = self.inside(kernel)
        arithmetic = sum(map(_flops, inside)) / FLOPS
        if any(one.kind in ("dynamic-slice", "dynamic-update-slice") for one in inside):
            return arithmetic  # It touches only a little of its operands.
        return max(arithmetic, _on_device(kernel.inputs + kernel.outputs) / MEMORY)


def _flops(instruction: _Instruction) -> float:
    contracted = re.search(r"lhs_contracting_dim[a-z]*\W+([\d,\"]*)", instruction.attributes)
    if not contracted or instruction.kind not in ("dot", "custom-call"):
        return 0
    left = instruction.inputs[0].shape
    depth = math.prod(left[int(axis)] for axis in re.findall(r"\d+", contracted[1]))
    return 2 * depth * math.prod(instruction.results[0].shape)


class _Run:
    """One run of one computation."""

    def __init__(self, module: _Module, name: str) -> None:
        self.cost = Cost()
        self._module = module
        self._free_at = {"to the device": 0.0, "to the host": 0.0}
        self._ends: dict[str, float] = {}
        for instruction in module.computations[name].values():
            self._step(instruction)

    def _step(self, instruction: _Instruction) -> None:
        kind = instruction.kind
        if kind in _CONTROL_FLOW:
            bodies = [_cost(self._module, name) for name in self._module.called_by(instruction)]
            dearest = max(bodies, key=dataclasses.astuple)
            self.cost.add(dearest, self._module.trips(instruction))
        elif kind.endswith("-done"):
            self._wait_until(self._ends.get(instruction.operands[0].name, 0))
        elif kind.endswith("-start"):
            self._ends[instruction.name] = self._start(instruction)
        elif kind in ("fusion", "custom-call", "copy") and instruction.operands:
            self._wait_until(self._start(instruction))

    def _wait_until(self, moment: float) -> None:
        self.cost.seconds = max(self.cost.seconds, moment)

    def _start(self, instruction: _Instruction) -> float:
        """Start a kernel, a copy or host work. Returns when it ends."""
        inputs, outputs = instruction.inputs, instruction.outputs
        if "python_gpu_callback" in instruction.attributes:
            self.cost.to_callbacks += _on_device(inputs)
            self.cost.from_callbacks += _on_device(outputs)
            return self._round_trip(_on_device(inputs), _on_device(outputs))
        if "HostExecute" in instruction.attributes:
            self.cost.stored += _on_device(inputs)
            self.cost.fetched += _on_device(outputs)
            return self._round_trip(_on_device(inputs), _on_device(outputs))
        if not any(buffer.is_on_host for buffer in inputs + outputs):
            self.cost.seconds += self._module.kernel_seconds(instruction)
            return self.cost.seconds
        if not outputs[0].is_on_host:
            self.cost.fetched += outputs[0].size
            return self._copy("to the device", outputs[0].size, self.cost.seconds)
        # This is a copy of its first operand, or an update of that with its second.
        size = _on_device(inputs[:2])
        self.cost.stored += size
        return self._copy("to the host", size, self.cost.seconds)

    def _round_trip(self, sent: float, received: float) -> float:
        arrival = self._copy("to the host", sent, self.cost.seconds)
        return self._copy("to the device", received, arrival)

    def _copy(self, direction: str, size: float, earliest: float) -> float:
        self._free_at[direction] = max(self._free_at[direction], earliest) + size / LINK
        return self._free_at[direction]


@functools.lru_cache(256)
def _cost(module: _Module, name: str) -> Cost:
    return _Run(module, name).cost


def replay(text: str) -> Cost:
    """The cost of one call, from `compiled.as_text()`."""
    return _cost(_Module(text), "ENTRY ")
