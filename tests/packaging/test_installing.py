"""The package as a user gets it: built, and installed in a new environment."""

import email
import os
import re
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.processes import ROOT
from tools import release

pytestmark = [pytest.mark.install, pytest.mark.cpu, pytest.mark.slow]


def run(*command, cwd, check=True):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=600
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def new_environment(directory, *options):
    run(sys.executable, "-m", "venv", *options, directory / "env", cwd=directory)
    return directory / "env" / "bin" / "python"


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    """One pip serves all environments, since the one that runs the tests may have none."""
    return new_environment(tmp_path_factory.mktemp("pip")), "-m", "pip"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of what a build reads, so that changes not yet committed are tested too."""
    copy = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "placement", copy / "placement")
    for path in filter(Path.is_file, ROOT.iterdir()):
        if path.name != ".git":
            shutil.copy(path, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(pip, source, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run(*pip, "wheel", "--no-deps", source, cwd=directory)
    (built,) = directory.glob("*.whl")
    return built


@pytest.fixture
def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    settings = "-c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"
    for command in ("init", "add .", f"{settings} commit -m test"):
        run("git", *command.split(), cwd=source)
    return f"git+{source.as_uri()}"


def user_environment(directory):
    """A new environment that borrows this one's JAX, but not its install of `placement`."""
    python = new_environment(directory, "--without-pip")
    (packages,) = directory.glob("env/lib/*/site-packages")
    # Python does not read the `.pth` files in a directory that is added this way.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return python, packages


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_the_first_example_runs_outside_the_checkout(origin, pip, tmp_path, request):
    python, packages = user_environment(tmp_path)
    install = "install", "--no-deps", "--ignore-installed", request.getfixturevalue(origin)
    run(*pip, "--python", python, *install, cwd=tmp_path)
    where = "import importlib.util; print(importlib.util.find_spec('placement').origin)"
    assert Path(run(python, "-c", where, cwd=tmp_path).stdout.strip()).is_relative_to(packages)
    example = shutil.copy(ROOT / "examples" / "eigenvalues.py", tmp_path)
    assert "spectrum" in run(python, "-W", "error", example, cwd=tmp_path).stdout


def test_the_wheel_holds_the_package_with_its_data_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("placement/**/*.py")}
    tables = {
        path.relative_to(ROOT).as_posix() for path in ROOT.glob("placement/_targets/tables/*")
    }
    assert tables and names == {*modules, "placement/py.typed", *tables}


def admitted_by(wheel, name, candidates, extra=None):
    with zipfile.ZipFile(wheel) as archive:
        (path,) = (path for path in archive.namelist() if path.endswith("/METADATA"))
        lines = email.message_from_bytes(archive.read(path)).get_all("Requires-Dist")
    for requirement in map(Requirement, lines):
        applies = not requirement.marker or requirement.marker.evaluate({"extra": extra or ""})
        if requirement.name == name and applies:
            candidates = list(requirement.specifier.filter(candidates))
    return candidates


@pytest.mark.parametrize("name", ["jax", "jaxlib"])
def test_the_metadata_admits_the_supported_releases_and_only_their_patches(wheel, name):
    supported = list(release.supported())
    major, minor, patch = map(int, supported[-1].split(".")[:3])
    next_patch, next_minor = f"{major}.{minor}.{patch + 1}", f"{major}.{minor + 1}.0"
    candidates = ["0.4.38", "0.9.2", "0.10.1", *supported, next_patch, next_minor]
    assert admitted_by(wheel, name, candidates) == [*supported, next_patch]
    assert admitted_by(wheel, "jax", candidates, extra="test") == supported


def test_pip_refuses_to_install_it_beside_an_older_jax(pip, wheel, tmp_path):
    older = tmp_path / "jax-0.10.1-py3-none-any.whl"
    with zipfile.ZipFile(older, "w") as archive:
        info = "jax-0.10.1.dist-info"
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: jax\nVersion: 0.10.1\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    done = run(*pip, "install", "--dry-run", "--no-index", older, wheel, cwd=tmp_path, check=False)
    assert done.returncode != 0
    assert re.search(r"depends on jax.*>=0\.10\.2", done.stdout + done.stderr)
