"""One command for each task: `nox -s test`, `lint`, `docs`, `compilers`, `doubles` and more."""

import os
from pathlib import Path
from typing import Any

import nox

nox.options.sessions = ["lint", "test"]

# Each supported JAX, oldest first, with a Python that installs it.
PYTHONS = nox.project.load_toml("pyproject.toml")["tool"]["placement"]["releases"]
OLDEST, *_, NEWEST = PYTHONS
# The releases whose compilers have been measured.
MEASURED = sorted(path.stem[4:] for path in Path("placement/_targets/tables").glob("gpu-*.json"))
EVERY_TEST = "python", "-m", "pytest", "-n", "2", "-m", ""


def on(*versions: str) -> Any:
    pairs = [nox.param(PYTHONS[version], version, id=version) for version in versions]
    return nox.parametrize("python,jax", pairs)


@nox.session
@on(*PYTHONS)
def test(session: nox.Session, jax: str) -> None:
    session.install(f"jax=={jax}", "-e", ".[test,ecosystem,browser]")
    session.run(*EVERY_TEST, *session.posargs)


@nox.session(python=PYTHONS[NEWEST])
def release(session: nox.Session) -> None:
    """Take in a release of JAX: `nox -s release -- VERSION`."""
    if not session.posargs:
        session.error("Name the release: `nox -s release -- VERSION`.")
    jax, *options = session.posargs
    session.install("-e", ".[test,ecosystem]")
    # After the package, whose bounds may not admit this release yet.
    session.install(f"jax=={jax}")
    # A compiler that the index does not offer is left out, and the tool says so.
    session.install(f"jax-cuda13-plugin=={jax}", "nvidia-cuda-nvcc", success_codes=[0, 1])
    session.install(f"jax[tpu]=={jax}", success_codes=[0, 1])
    session.run("python", "-m", "tools.release", *options)


@nox.session(python=PYTHONS[NEWEST])
def lint(session: nox.Session) -> None:
    session.install(f"jax=={NEWEST}", "-e", ".[dev,progress,processes]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("pyright", "--pythonpath", f"{session.bin}/python")


@nox.session(python=PYTHONS[NEWEST])
def docs(session: nox.Session) -> None:
    session.install("-e", ".[docs]")
    session.run("mkdocs", "build", "--strict")


@nox.session
@on(*MEASURED)
def compilers(session: nox.Session, jax: str) -> None:
    """Hold plans against the compilers for a TPU v5e, an A100 and an H100."""
    machines = os.environ.get("PLACEMENT_MACHINES", "v5e,a100,h100")
    plugins = [f"jax-cuda13-plugin=={jax}", "nvidia-cuda-nvcc"]
    if "v5e" in machines:
        plugins.append(f"jax[tpu]=={jax}")
    session.install(f"jax=={jax}", *plugins, "-e", ".[test,ecosystem]")
    required = {"PLACEMENT_MACHINES": machines}
    tests = "-n", "2", "-m", "compiler", *session.posargs
    session.run("python", "-m", "pytest", *tests, env=required)


@nox.session
@on(OLDEST, NEWEST)
def doubles(session: nox.Session, jax: str) -> None:
    """Run the tests that have Python bodies under each accelerator's rules."""
    session.install(f"jax=={jax}", "-e", ".[test]")
    areas = "python", "science", "runtime", "background", "devices/test_failures.py"
    tests = [f"tests/{area}" for area in areas]
    for double in ("gpu", "tpu"):
        session.run(*EVERY_TEST, *tests, env={"PLACEMENT_DOUBLE": double})


@nox.session(python=PYTHONS["0.11.2"])
def hardware(session: nox.Session) -> None:
    """Run the command for CUDA machines on each double, with nothing installed but JAX."""
    session.install("jax==0.11.2")
    for double in ("gpu", "tpu"):
        report = f"{session.create_tmp()}/{double}.md"
        session.run("python", "-m", "tools.hardware", "--double", double, "--report", report)


@nox.session(python=PYTHONS[OLDEST])
def torch(session: nox.Session) -> None:
    """PyTorch is too large a download for the other sessions."""
    plugins = f"jax-cuda13-plugin=={OLDEST}", "nvidia-cuda-nvcc"
    session.install(f"jax=={OLDEST}", *plugins, "-e", ".[test,torch]")
    session.run(*EVERY_TEST, "-k", "pytorch")


@nox.session
@on(OLDEST, NEWEST)
def bench(session: nox.Session, jax: str) -> None:
    session.install(f"jax=={jax}", "-e", ".[bench]")
    results = f"benchmarks/results/{jax}.json"
    session.run("python", "benchmarks/speed.py", *(session.posargs or ["--json", results]))
    session.run("python", "benchmarks/report.py")


@nox.session
@on(OLDEST, NEWEST)
def load(session: nox.Session, jax: str) -> None:
    session.install(f"jax=={jax}", "-e", ".[processes]")
    session.run("python", "benchmarks/load.py", *session.posargs)
