"""NVIDIA's compiler as a library. It needs no card, no nvcc and no C++ compiler."""

import ctypes
import functools
import importlib.metadata
from typing import Any

from .._gpu.build import BuildError

_LIBRARY = "libnvrtc.so.13"
_LONG_SOURCE = 7000
"""Beyond so many lines, the last optimisations would treble the time to compile."""


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    """The one that pip installed, or else the system's."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    paths = {file.name: str(file.locate()) for file in files}
    try:
        # NVRTC looks for these by name alone, and finds them once they are loaded.
        for name in paths:
            if name.startswith("libnvrtc-builtins.so"):
                ctypes.CDLL(paths[name])
        return ctypes.CDLL(paths.get(_LIBRARY, _LIBRARY))
    except OSError as error:
        raise BuildError(
            f'NVRTC was not found ({error}). In the checkout, run pip install ".[cuda]"'
        ) from None


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def compile_cubin(source: str, architecture: int) -> tuple[bytes, str]:
    """Machine code, since a driver older than NVRTC could not load its PTX. Also the log, which
    gives the kernel's registers and stack."""
    nvrtc, program = _nvrtc(), ctypes.c_void_p()
    options = f"-arch=sm_{architecture} -std=c++17 -w -Xptxas=-v".encode().split()
    if source.count("\n") > _LONG_SOURCE:
        options.append(b"-Ofc=mid")

    def fetch(kind: str) -> Any:
        nvrtc[f"nvrtcGet{kind}Size"](program, ctypes.byref(size := ctypes.c_size_t()))
        nvrtc[f"nvrtcGet{kind}"](program, data := ctypes.create_string_buffer(size.value))
        return data

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"samples.cu", 0, None, None)
    try:
        given = (ctypes.c_char_p * len(options))(*options)
        status = nvrtc.nvrtcCompileProgram(program, len(options), given)
        log = fetch("ProgramLog").value.decode(errors="replace")
        if status:
            raise BuildError(f"NVRTC ended with status {status}: {log[:2000]}")
        return fetch("CUBIN").raw, log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
