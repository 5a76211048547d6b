"""Tells which path each pass of a solve takes."""

from collections.abc import Callable

import equinox as eqx

from adjoint._threads.paths import Path, noting_paths
from adjoint._trees import PyTree


def backend_info(fn: Callable[..., PyTree], *args: PyTree, **kwargs: PyTree) -> list[Path]:
    """How the solves in `fn(*args, **kwargs)` run under `jax.jit`, and why.

    `fn` may take gradients, and use `jax.vmap`. It is not run, but any kernels are built.

    Returns:
        A triple `(name, backend, detail)` for each distinct pass, forward or backward. `backend` is
        `"native"` for a generated kernel with a thread for each sample, or else `"xla"`. `detail`
        gives the kernel's size and memory, or the reason why there is none.
    """
    with noting_paths() as paths:
        # A new function, since JAX would not lower the same one again.
        jitted: PyTree = eqx.filter_jit(lambda args, kwargs: fn(*args, **kwargs))
        jitted.lower(args, kwargs)
    return paths
