"""The series of a Pauli sum's exponential, as a primitive. Its tangents are plain JAX."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from adjoint._trees import PyTree

from .._base.pauli_words import Word
from .._kernel.interface import Kernel
from .._kernel.series import WordSum, series_by_words
from .backend import Backend
from .pauli import apply_words
from .plans import NO_PLAN
from .primitive import Axes, define_primitive, fold_batch, like


@dataclasses.dataclass(frozen=True)
class _Call:
    backend: Backend
    words: tuple[Word, ...] = dataclasses.field(repr=False)
    trained: bool

    @property
    def word_sum(self) -> WordSum:
        return WordSum(self.words, functools.partial(apply_words, self.backend, self.words))


def _shapes(_: ShapedArray, *operands: ShapedArray, call: _Call) -> list[ShapedArray]:
    weights, _, *vectors = operands
    results = [like(vector.shape, vector.dtype, *operands) for vector in vectors]
    bars = like((vectors[0].shape[0], weights.shape[1]), weights.dtype, *operands)
    return [*results, *[bars] * call.trained]


def _lower(kernel: Kernel, _: jax.Array, *operands: jax.Array, call: _Call) -> Sequence[jax.Array]:
    return kernel.series(call.word_sum, call.trained, *operands)


def _batch(plans: jax.Array, operands: Sequence[jax.Array], axes: Axes, *, call: _Call) -> PyTree:
    size, samples, folded = fold_batch(operands, axes, shared=2)
    results = _series_p.bind(plans, *folded, call=call)
    return [x.reshape(size, samples, x.shape[1]) for x in results], [0] * len(results)


def _jvp(primals: Sequence[jax.Array], tangents: PyTree, *, call: _Call) -> PyTree:
    dots = list(map(ad.instantiate_zeros, tangents[1:]))
    series = functools.partial(series_by_words, call.word_sum, call.trained)
    return jax.jvp(series, list(map(jnp.asarray, primals[1:])), dots)


_series_p = define_primitive("adjoint_series", _shapes, _lower, _batch, multiple_results=True)
ad.primitive_jvps[_series_p] = _jvp


def pauli_series(
    backend: Backend,
    words: tuple[Word, ...],
    weights: jax.Array,
    schedule: jax.Array,
    *vectors: jax.Array,
    trained: bool = False,
) -> list[jax.Array]:
    """`propagate` of a state, or `unpropagate` of a state and a costate, with a row of `weights`
    for each slice. If `trained`, their cotangent comes last."""
    operands = (x.reshape(1, -1) for x in (weights, schedule, *vectors))
    found = _series_p.bind(NO_PLAN, *operands, call=_Call(backend, words, trained))
    return [x.reshape(own.shape) for x, own in zip(found, (*vectors, weights), strict=False)]
