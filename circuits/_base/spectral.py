"""Functions of Hermitian matrices, with derivatives that hold at repeated and at zero eigenvalues.

JAX differentiates an eigendecomposition through its eigenvectors, which have no derivative where
two eigenvalues meet. These rules use divided differences instead (Daleckii and Krein's formula).
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from .indexing import HIGHEST

Scalar = Callable[[jax.Array], jax.Array]
_product = functools.partial(jnp.matmul, precision=HIGHEST)


def _noise(values: jax.Array) -> float:
    """An eigenvalue of a density matrix that is less than this is zero but for rounding."""
    return 8 * float(jnp.finfo(values.dtype).eps)


def _on_support(fn: Scalar, values: jax.Array) -> jax.Array:
    """`fn` of each eigenvalue, and 0 for those that are zero."""
    is_zero = values <= _noise(values)
    return jnp.where(is_zero, 0, fn(jnp.where(is_zero, 1, values)))


def rank(matrix: jax.Array) -> jax.Array:
    values = jnp.linalg.eigvalsh(jax.lax.stop_gradient(matrix))
    return jnp.sum(values > _noise(values))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _of_matrix(fn: Scalar, matrix: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(matrix)
    return _product(vectors * _on_support(fn, values)[None], vectors.conj().T)


@_of_matrix.defjvp
def _of_matrix_jvp(
    fn: Scalar, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(primals[0])
    values = _on_support(lambda x: x, values)
    images, slopes = jax.jvp(functools.partial(_on_support, fn), [values], [jnp.ones_like(values)])
    gaps, means = values[:, None] - values[None], (slopes[:, None] + slopes[None]) / 2
    are_close = abs(gaps) <= jnp.finfo(values.dtype).eps ** (1 / 3) * values[None]
    quotients = (images[:, None] - images[None]) / jnp.where(are_close, 1, gaps)
    turned = _product(vectors.conj().T, _product(tangents[0], vectors))
    change = jnp.where(are_close, means, quotients) * turned
    return _of_matrix(fn, primals[0]), _product(vectors, _product(change, vectors.conj().T))


def _trace_of_product(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.sum(first.T * second).real


@jax.custom_jvp
def von_neumann_entropy(matrix: jax.Array) -> jax.Array:
    values = jnp.linalg.eigvalsh(matrix)
    return jnp.maximum(-jnp.sum(_on_support(lambda x: x * jnp.log(x), values)), 0)


@von_neumann_entropy.defjvp
def _entropy_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """An eigenvalue that is lost in rounding gets the slope of the least one that is not."""
    (matrix,), (tangent,), least = primals, tangents, _noise(primals[0])
    slope = _trace_of_product(_of_matrix(lambda x: -jnp.log(x / least), matrix), tangent)
    return von_neumann_entropy(matrix), slope - (1 + math.log(least)) * jnp.trace(tangent).real


def _roots(first: jax.Array, second: jax.Array) -> jax.Array:
    """Its singular values keep twice the digits that the eigenvalues of its square would."""
    return _product(_of_matrix(jnp.sqrt, first), _of_matrix(jnp.sqrt, second))


def shared_rank(first: jax.Array, second: jax.Array) -> jax.Array:
    """That of their product."""
    values = jnp.linalg.svd(_roots(*jax.lax.stop_gradient((first, second))), compute_uv=False)
    return jnp.sum(values > _noise(values))


@jax.custom_jvp
def _polar_factor(matrix: jax.Array) -> jax.Array:
    """The matrix with 1 for each singular value that is not zero."""
    left, values, right = jnp.linalg.svd(matrix)
    return _product(left * _on_support(jnp.ones_like, values)[None], right)


@_polar_factor.defjvp
def _polar_factor_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    left, values, right = jnp.linalg.svd(primals[0], full_matrices=False)
    values = _on_support(lambda x: x, values)
    turned = _product(left.conj().T, _product(tangents[0], right.conj().T))
    mirrored = jnp.where(values[:, None] * values[None] > 0, turned.conj().T, 0)
    change = (turned - mirrored) * _on_support(jnp.reciprocal, values[:, None] + values[None])
    return _polar_factor(primals[0]), _product(left, _product(change, right))


@jax.custom_jvp
def root_fidelity(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.sum(jnp.linalg.svd(_roots(first, second), compute_uv=False))


def _root_fidelity_slope(tangent: jax.Array, moving: jax.Array, fixed: jax.Array) -> jax.Array:
    roots, root = _roots(moving, fixed), _of_matrix(jnp.sqrt, fixed)
    inverse = _of_matrix(jnp.reciprocal, _product(_polar_factor(roots).conj().T, roots))
    return _trace_of_product(_product(root, _product(inverse, root)), tangent) / 2


root_fidelity.defjvps(
    lambda tangent, _, first, second: _root_fidelity_slope(tangent, first, second),
    lambda tangent, _, first, second: _root_fidelity_slope(tangent, second, first),
)
