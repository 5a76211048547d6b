"""The package builds with no compiler and no symbolic links, and says why it has no kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def build_with(folder, compiler, insist):
    """An nvcc that leaves a mark is first on PATH."""
    pytest.importorskip("setuptools", minversion="77")
    (nvcc := folder / "nvcc").write_text('#!/bin/sh\ntouch "$0.ran"\n')
    nvcc.chmod(0o755)
    settings = {"CC": compiler, "CXX": compiler, "ADJOINT_REQUIRE_KERNEL": insist}
    settings["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        [sys.executable, "setup.py", "build_ext", "--build-lib", folder, "--build-temp", folder],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("insist", ["0", "1"])
def test_a_build_with_no_compiler(insist, tmp_path):
    build = build_with(tmp_path, str(tmp_path / "no-compiler"), insist)
    assert "no-compiler" in build.stderr
    assert build.returncode == int(insist), build.stderr


def test_an_install_builds_no_cuda(tmp_path):
    build = build_with(tmp_path, "true", "1")
    assert build.returncode == 0, build.stderr
    assert "adjoint.circuits.native._kernel" in build.stdout
    assert "adjoint.circuits.cuda" not in build.stdout
    assert not (tmp_path / "nvcc.ran").exists()


@pytest.fixture
def clone(tmp_path):
    """As git leaves it, with nothing built."""
    built = shutil.ignore_patterns("*.so", "__pycache__")
    for name in "adjoint", "circuits", "solvers":
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=built)
    for name in "setup.py", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def why_no_kernel(folder):
    program = "from adjoint import circuits, solvers; print(circuits.backend_info().detail)"
    return subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)


def test_python_started_in_a_clone_names_the_clone(clone):
    assert f"imported from its source tree, {clone.resolve()}," in why_no_kernel(clone)


@pytest.mark.slow
def test_a_clone_with_no_symbolic_links_installs(clone):
    pytest.importorskip("setuptools", minversion="77")
    for name in "circuits", "solvers":
        (clone / "adjoint" / name).unlink()
        (clone / "adjoint" / name).write_text(f"../{name}")  # as git does on Windows
    subprocess.run([sys.executable, "setup.py", "build_py", "-d", "lib"], cwd=clone, check=True)
    assert "Install a C++17 compiler" in why_no_kernel(clone / "lib")
    sources = (
        sorted(os.listdir(root / "circuits/cuda/src")) for root in (ROOT, clone / "lib/adjoint")
    )
    assert next(sources) == next(sources), "The CUDA kernel is built from these at first use."
