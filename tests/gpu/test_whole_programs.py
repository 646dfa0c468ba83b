"""Whole programs run on a GPU to the unmarked values.

`PLACEMENT_PROGRAMS=500` tries that many generated programs in place of the usual share.
"""

import contextlib
import dataclasses
import os

import jax
import pytest

from tests.support import everything_is_large, mixed_programs
from tools import corpus

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

NUMBERS = range(int(os.environ.get("PLACEMENT_PROGRAMS", 30)))
# With or without marks, XLA can put a collective on these, which NCCL refuses on an A100.
NOT_FOR_NCCL = "int2", "uint2", "float8_e4m3fn", "float8_e5m2"


def generated(number):
    program = mixed_programs.generate(number)
    if program.has(NOT_FOR_NCCL):
        return dataclasses.replace(program, devices=1)
    return program


@pytest.mark.isolated(timeout=400)
@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("name", corpus.PROGRAMS)
def test_the_corpus(name, devices):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = corpus.expected(name)
    corpus.check(name, expected, jax.devices()[:devices])


@pytest.mark.isolated(timeout=400)
@pytest.mark.parametrize(("number", "devices"), [(n, generated(n).devices) for n in NUMBERS])
def test_generated_programs(number, devices):
    with everything_is_large(size=256) if number % 2 else contextlib.nullcontext():
        mixed_programs.check(generated(number))
