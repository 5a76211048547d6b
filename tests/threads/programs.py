"""Runs any function of one sample as a generated kernel, and by XLA."""

import operator

import jax
import numpy as np

from adjoint._threads.paths import Job
from adjoint._threads.primitive import in_thread
from adjoint._translate import stablehlo_of, translate

INSISTED = Job("test", True, None, operator.call)
OPTIONAL = INSISTED._replace(insisted=False)


def by_kernel(fn, job=INSISTED, **given):
    return lambda *args: in_thread(job, fn, *args, **given)


def assert_same(functions, *args, roundings=8):
    """`functions` are by name. Each argument leads with the samples."""

    def all_of(*args):
        return {name: fn(*args) for name, fn in functions.items()}

    found, expected = (jax.jit(jax.vmap(fn))(*args) for fn in (by_kernel(all_of), all_of))
    for name in functions:
        for own, other in zip(*map(jax.tree.leaves, (found[name], expected[name])), strict=True):
            assert own.dtype == other.dtype, name
            if own.dtype.kind in "fc":
                info = np.finfo(own.dtype)
                close = {"rtol": roundings * info.eps, "atol": roundings * info.eps}
                np.testing.assert_allclose(own, other, **close, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(own, other, err_msg=name, strict=True)


def kernel_of(fn, *args):
    return translate(stablehlo_of(jax.jit(fn, keep_unused=True).trace(*args)), [True] * len(args))
