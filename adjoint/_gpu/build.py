"""Compiles a kernel's sources into a shared library of FFI handlers, unless the cache has it."""

import functools
import importlib.metadata
import os
import platform
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from .cache import cached, digest

# What JAX's CUDA wheels depend on. Each part of the compiler has a version of its own.
_NVCC_PACKAGES = "nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt", "nvidia-cuda-runtime"
_QUOTED_CHARACTERS = 2000


class BuildError(RuntimeError):
    """Its message gives the cause, and the remedy if there is one."""


class Compiler(NamedTuple):
    program: tuple[str, ...]
    """The arguments that are paths. They are not in the cache's key, so installs share builds."""
    flags: tuple[str, ...]
    version: str
    target: str
    """What it compiles for, in words."""


def find_nvcc(architectures: Iterable[int]) -> Compiler:
    """The nvcc that pip installed, or else the system's, set up for these architectures."""
    nvcc, version = _nvcc_from_pip() or _nvcc_of_the_system()
    # nvcc runs it to preprocess the kernels, and to compile and link the host's code.
    host = _cxx("nvcc")
    targets = sorted(set(architectures))
    flags = (
        # Machine code alone: a driver that is older than this nvcc could not load its PTX.
        *(f"-gencode=arch=compute_{target},code=sm_{target}" for target in targets),
        "-O1",
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        # The CUDA runtime is linked in and hidden, so it cannot clash with JAX's or PyTorch's.
        "-cudart=static",
        "-Xlinker=--exclude-libs=ALL,--no-undefined",
        # nvcc refuses a compiler that is newer than itself. The check on the card is the judge.
        "-allow-unsupported-compiler",
    )
    names = " and ".join(f"sm_{target}" for target in targets)
    return Compiler((nvcc, f"-ccbin={host}"), flags, version + run([host, "--version"]), names)


def _cxx(user: str) -> str:
    if (found := shutil.which(wanted := os.environ.get("CXX") or "c++")) is None:
        raise BuildError(
            f"{user} needs a C++ compiler, and {wanted} was not found. Install g++ (on Debian or "
            "Ubuntu: apt install g++), or set CXX to the path of one"
        )
    return found


def find_host_compiler() -> Compiler:
    return _host_compiler(_cxx("a generated kernel"))


@functools.cache
def _host_compiler(program: str) -> Compiler:
    # Different machines may share one home folder.
    version = f"{run([program, '--version'])} {platform.machine()} {platform.libc_ver()}"
    return Compiler((program,), ("-fPIC", "-fvisibility=hidden"), version, "the CPU")


def _nvcc_from_pip() -> tuple[str, str] | None:
    try:
        packages = [importlib.metadata.distribution(name) for name in _NVCC_PACKAGES]
    except importlib.metadata.PackageNotFoundError:
        return None
    nvcc = shutil.which(str(packages[0].locate_file("nvidia/cu13/bin/nvcc")))
    return (nvcc, " ".join(package.version for package in packages)) if nvcc else None


def _nvcc_of_the_system() -> tuple[str, str]:
    homes = os.environ.get("CUDA_HOME"), "/usr/local/cuda"
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    if (nvcc := shutil.which("nvcc", path=os.pathsep.join(folders))) is None:
        raise BuildError('nvcc was not found. In the checkout, run pip install ".[cuda]"')
    return nvcc, run([nvcc, "--version"])


def built_library(name: str, folder: Path, compiler: Compiler, is_quick: bool = False) -> Path:
    """From the .cu and .cc files in `folder`, which also holds their headers."""
    headers = Path(jax.ffi.include_dir())
    inputs = sorted(filter(Path.is_file, [*folder.iterdir(), *headers.glob("xla/ffi/api/*")]))
    key = (
        sorted((file.name, digest(file.read_bytes())) for file in inputs),
        (compiler.flags, compiler.version),
        # Different machines may share one home folder.
        (platform.machine(), platform.libc_ver()),
    )
    task = None if is_quick else f"building its kernel for {name} on {compiler.target}"
    return cached(
        f"{name}.so", key, task, lambda file: compile_library(folder, compiler, file), Path
    )


def compile_library(folder: Path, compiler: Compiler, library: Path) -> str:
    """Returns what the compiler printed."""
    sources = sorted(file for file in folder.iterdir() if file.suffix in (".cu", ".cc"))
    common = "-std=c++17", "-shared", "-isystem", jax.ffi.include_dir()
    return run([*compiler.program, *compiler.flags, *common, *sources, "-o", library])


def run(command: Sequence[str | Path]) -> str:
    try:
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, errors="replace"
        )
    except subprocess.CalledProcessError as error:
        said = error.output.strip()[:_QUOTED_CHARACTERS]
        raise BuildError(f"{command[0]} ended with status {error.returncode}: {said}") from None
