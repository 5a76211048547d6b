"""A sparse matrix on a state's leading wires, as a primitive that is linear in either."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import ad

from adjoint._trees import PyTree

from .._base.arrays import Array, count_samples
from .._kernel.interface import Kernel
from .._kernel.sparse import Csr, multiply_sparse
from .backend import Backend
from .plans import NO_PLAN
from .primitive import Axes, define_primitive, fold_batch, like, one_row


@dataclasses.dataclass(frozen=True)
class _Call:
    backend: Backend
    transposed: bool = False


def _shape(_: ShapedArray, *operands: ShapedArray, call: _Call) -> ShapedArray:
    return like((count_samples(*operands), operands[3].shape[1]), operands[3].dtype, *operands)


def _lower(kernel: Kernel, _: jax.Array, *operands: jax.Array, call: _Call) -> jax.Array:
    return kernel.apply_sparse(call.transposed, *operands)


def _batch(plans: jax.Array, operands: Sequence[jax.Array], axes: Axes, *, call: _Call) -> PyTree:
    size, samples, folded = fold_batch(operands, axes, shared=4)
    image = _sparse_p.bind(plans, *folded, call=call)
    return image.reshape(size, samples, image.shape[1]), 0


def _along_values(dot: jax.Array, _: Array, __: jax.Array, *rest: jax.Array, call: _Call) -> PyTree:
    """In plain JAX, which can transpose it."""
    return multiply_sparse(call.transposed, dot, *rest)


def _along_state(dot: jax.Array, *operands: jax.Array, call: _Call) -> jax.Array:
    return _sparse_p.bind(*operands[:-1], dot, call=call)


def _transpose(bar: jax.Array, *operands: PyTree, call: _Call) -> PyTree:
    other = _Call(call.backend, not call.transposed)
    found = _sparse_p.bind(*operands[:-1], ad.instantiate_zeros(bar), call=other)
    is_shared = operands[-1].aval.shape[0] != len(found)
    return [*[None] * 4, found.sum(axis=0, keepdims=True) if is_shared else found]


_sparse_p = define_primitive("adjoint_sparse", _shape, _lower, _batch)
ad.defjvp(_sparse_p, None, _along_values, None, None, _along_state)
ad.primitive_transposes[_sparse_p] = _transpose


def apply_sparse(backend: Backend, matrix: Csr, state: jax.Array) -> jax.Array:
    values, *indices = matrix
    values = values.astype(
        state.dtype if jnp.iscomplexobj(values) else jnp.finfo(state.dtype).dtype
    )
    if max(len(values), len(indices[1])) < 2**31:
        indices = [x.astype(np.int32) for x in indices]
    operands = map(one_row, (values, *indices, state))
    return _sparse_p.bind(NO_PLAN, *operands, call=_Call(backend)).reshape(-1)
