"""Builds the CPU's kernel. All else about the package is in pyproject.toml."""

import importlib.util
import os
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("circuits/native/src")
# One wheel then serves every Python from 3.11, but free-threaded builds have no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


def ffi_headers() -> list[str]:
    """Where jaxlib keeps XLA's headers, found without importing it."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        return []
    return [str(Path(jaxlib.origin).parent / "include")]


class BuildKernel(build_ext):
    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []  # a plain shared library, loaded by ctypes: it has no PyInit function


kernel = Extension(
    "adjoint.circuits.native._kernel",
    sources=sorted(str(path) for path in NATIVE.glob("*.cc")),
    depends=sorted(str(path) for pattern in ("*.h", "*.inc") for path in NATIVE.glob(pattern)),
    language="c++",
    extra_compile_args=[
        *("-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-Wno-psabi"),
        *(f"-isystem{path}" for path in ffi_headers()),
    ],
    py_limited_api=STABLE_ABI,
    # With no compiler the install goes on, and circuits run on XLA.
    optional=os.environ.get("ADJOINT_REQUIRE_KERNEL") != "1",
)

setup(
    ext_modules=[kernel],
    cmdclass={"build_ext": BuildKernel},
    options={"bdist_wheel": {"py_limited_api": "cp311"} if STABLE_ABI else {}},
)
