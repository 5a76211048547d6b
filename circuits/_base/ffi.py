"""Loads a compiled kernel, and registers its handlers with XLA."""

import ctypes
import functools
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

import jax


class KernelUnavailable(RuntimeError):
    """A native kernel was not built, or cannot run here."""


def load_handlers(
    module: str, names: Iterable[str], platform: str, remedy: str = "Reinstall adjoint"
) -> ctypes.CDLL | str:
    """The library that setup.py builds as `module`, or why there is none and what to do."""
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        folder = Path(sys.modules[module.rpartition(".")[0]].__path__[0]).resolve()
        if (folder / "src").is_dir():  # which no install copies
            return (
                f"adjoint was imported from its source tree, {folder.parents[1]}, and no kernel "
                "has been built there. If you ran pip install ., start Python in another folder; "
                "to work in this one, run pip install -e . with a compiler installed"
            )
        return f"it was not built when adjoint was installed. {remedy}"
    try:
        return register_handlers(Path(spec.origin), tuple(names), platform)
    except (OSError, AttributeError, RuntimeError) as error:
        return f"it does not load with JAX {jax.__version__} ({error}). {remedy}"


@functools.cache
def register_handlers(path: Path, names: tuple[str, ...], platform: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    # Start the platform first. A handler that it rejects is then an error that can be caught;
    # before, it would break that platform for the whole process.
    jax.local_devices(backend=platform)
    target = "CUDA" if platform == "cuda" else platform
    for name in names:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform=target)
    return library
