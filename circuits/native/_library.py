"""Finds the compiled kernel and registers it with XLA, on first use."""

import ctypes
import functools
import importlib.util
import os
from typing import NamedTuple

import jax

_HANDLERS = "adjoint_forward", "adjoint_backward", "adjoint_pauli_apply", "adjoint_pauli_overlap"
_INSTRUCTION_SETS = {"baseline": 16, "avx2": 32, "avx512": 64}


class Kernel(NamedTuple):
    instruction_set: str

    @property
    def vector_bytes(self) -> int:
        return _INSTRUCTION_SETS[self.instruction_set]


class KernelUnavailable(RuntimeError):
    """The native kernel was not built, or cannot run here."""


@functools.cache
def _load() -> int | str:
    """The widest vector that the kernel can use here, or why there is no kernel."""
    spec = importlib.util.find_spec(f"{__package__}._kernel")
    if spec is None or spec.origin is None:
        return "it was not built when adjoint was installed"
    try:
        library = ctypes.CDLL(spec.origin)
        # Start the back end first. A handler that it rejects is then an error that can be
        # caught; before, it would break the CPU back end for the whole process.
        jax.local_devices(backend="cpu")
        for name in _HANDLERS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        return f"it does not load with JAX {jax.__version__} ({error})"
    return int(library.adjoint_vector_bytes())


def available_kernels() -> list[Kernel]:
    """One for each instruction set that this processor runs, the fastest last."""
    widest = _load()
    if isinstance(widest, str):
        raise KernelUnavailable(
            f"The native kernel is not available: {widest}. Install a C++17 compiler (GCC or "
            "Clang), and reinstall adjoint with pip's --force-reinstall --no-cache-dir."
        )
    return [Kernel(name) for name, width in _INSTRUCTION_SETS.items() if width <= widest]


def find_kernel() -> Kernel:
    """The fastest kernel, or the one that `ADJOINT_INSTRUCTION_SET` names."""
    kernels = available_kernels()
    name = os.environ.get("ADJOINT_INSTRUCTION_SET") or kernels[-1].instruction_set
    if Kernel(name) not in kernels:
        raise ValueError(
            f"ADJOINT_INSTRUCTION_SET is {name!r}, but this processor runs "
            f"{', '.join(kernel.instruction_set for kernel in kernels)}. Choose one, or unset it."
        )
    return Kernel(name)
