"""Sums of Pauli words on a state, as two bilinear primitives that are each other's transposes.

With `C` either nothing or complex conjugation, and real weights:

    apply(weights, state) = C(sum of weight * word(state))
    overlap(left, right)  = Re <left | C word(right)>, for each word

JAX therefore differentiates them to any order, on any back end, and keeps no extra state.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from adjoint._trees import PyTree

from .._base.arrays import Array, count_samples
from .._base.pauli_words import Word
from .._kernel.interface import Kernel, PaddedPlan
from .backend import Backend
from .plans import NO_PLAN, PackedPlans, PlanIndex
from .primitive import Axes, Rule, define_primitive, fold_batch, like, one_row

Words = Sequence[Word] | PackedPlans
"""Over the bits of an index."""


@dataclasses.dataclass(frozen=True)
class _Call:
    backend: Backend
    words: tuple[Word, ...] | PlanIndex = dataclasses.field(repr=False)
    conjugate: bool = False
    transposed: bool = False

    def toggled(self, conjugate: bool, transposed: bool) -> "_Call":
        return _Call(
            self.backend, self.words, self.conjugate ^ conjugate, self.transposed ^ transposed
        )

    def untransposed(
        self, kernel: Kernel, plans: jax.Array, state: jax.Array
    ) -> tuple[Sequence[Word] | PaddedPlan, bool, jax.Array]:
        """The words, whether to conjugate, and the state, for a kernel. It has no transposes.

        Y is antisymmetric, so known words are transposed by `signed`. A plan does not show its
        words, but they are Hermitian: `transpose(word)(state) = conj(word(conj(state)))`.
        """
        if not isinstance(self.words, PlanIndex):
            return self.words, self.conjugate, state
        given = state.conj() if self.transposed else state
        return self.words.read(kernel, plans), self.conjugate ^ self.transposed, given

    def signed(self, rows: jax.Array) -> jax.Array:
        if isinstance(self.words, PlanIndex) or not (self.transposed and self.words):
            return rows
        return rows * np.array([[(-1) ** word.y_count for word in self.words]], rows.dtype)


def _apply_shape(
    _: ShapedArray, weights: ShapedArray, state: ShapedArray, *, call: _Call
) -> ShapedArray:
    return like((count_samples(weights, state), state.shape[1]), state.dtype, weights, state)


def _overlap_shape(
    _: ShapedArray, left: ShapedArray, right: ShapedArray, *, call: _Call
) -> ShapedArray:
    count = call.words.room if isinstance(call.words, PlanIndex) else len(call.words)
    return like((count_samples(left, right), count), jnp.finfo(left.dtype).dtype, left, right)


def _energy_shapes(*operands: ShapedArray, call: _Call) -> list[ShapedArray]:
    image = _apply_shape(*operands, call=call)
    return [image, like((image.shape[0], 1), operands[1].dtype, image)]


def _energy(
    kernel: Kernel, plans: jax.Array, weights: jax.Array, state: jax.Array, *, call: _Call
) -> Sequence[jax.Array]:
    words, conjugate, state = call.untransposed(kernel, plans, state)
    return kernel.apply_words(words, conjugate, call.signed(weights), state)


def _apply(kernel: Kernel, *operands: jax.Array, call: _Call) -> jax.Array:
    return _energy(kernel, *operands, call=call)[0]


def _overlap(
    kernel: Kernel, plans: jax.Array, left: jax.Array, right: jax.Array, *, call: _Call
) -> jax.Array:
    words, conjugate, right = call.untransposed(kernel, plans, right)
    return call.signed(kernel.overlap_words(words, conjugate, left, right))


def _define(name: str, shapes: Rule, lower: Rule, multiple_results: bool = False) -> Primitive:
    def batch(
        plans: jax.Array, operands: Sequence[jax.Array], axes: Axes, *, call: _Call
    ) -> PyTree:
        size, samples, folded = fold_batch(operands, axes, shared=2)
        results = primitive.bind(plans, *folded, call=call)
        unfolded = jax.tree.map(lambda rows: rows.reshape(size, samples, rows.shape[1]), results)
        return unfolded, jax.tree.map(lambda _: 0, results)

    primitive = define_primitive(name, shapes, lower, batch, multiple_results)
    return primitive


_apply_p = _define("adjoint_pauli_apply", _apply_shape, _apply)
_overlap_p = _define("adjoint_pauli_overlap", _overlap_shape, _overlap)
_energy_p = _define("adjoint_energy", _energy_shapes, _energy, multiple_results=True)


def _energy_jvp(primals: Sequence[jax.Array], tangents: PyTree, *, call: _Call) -> PyTree:
    image, energy = _energy_p.bind(*primals, call=call)
    _, image_dot = ad.primitive_jvps[_apply_p](primals, tangents, call=call)
    products = image_dot * primals[2] + image * ad.instantiate_zeros(tangents[2])
    return [image, energy], [image_dot, jnp.sum(products.real, axis=1, keepdims=True)]


def _weights_bar(plans: Array, bar: jax.Array, state: jax.Array, call: _Call) -> jax.Array:
    return _overlap_p.bind(plans, bar, state, call=call.toggled(True, False))


def _state_bar(plans: Array, bar: jax.Array, weights: jax.Array, call: _Call) -> jax.Array:
    return _apply_p.bind(plans, weights, bar, call=call.toggled(False, not call.conjugate))


def _left_bar(plans: Array, bar: jax.Array, right: jax.Array, call: _Call) -> jax.Array:
    return _apply_p.bind(plans, bar, right, call=call.toggled(True, False))


def _right_bar(plans: Array, bar: jax.Array, left: jax.Array, call: _Call) -> jax.Array:
    return _apply_p.bind(plans, bar, left, call=call.toggled(True, call.conjugate))


def _define_bilinear(primitive: Primitive, *transposes: Callable[..., jax.Array]) -> None:
    def transpose(bar: jax.Array, plans: Array, *operands: PyTree, call: _Call) -> PyTree:
        linear = 0 if ad.is_undefined_primal(operands[0]) else 1
        bars: list[jax.Array | None] = [None, None]
        if not isinstance(bar, ad.Zero):
            found = transposes[linear](plans, bar, operands[1 - linear], call)
            shared = operands[linear].aval.shape[0] != len(found)
            bars[linear] = found.sum(axis=0, keepdims=True) if shared else found
        return [None, *bars]

    ad.defjvp(
        primitive,
        None,
        lambda dot, plans, _, second, call: primitive.bind(plans, dot, second, call=call),
        lambda dot, plans, first, _, call: primitive.bind(plans, first, dot, call=call),
    )
    ad.primitive_transposes[primitive] = transpose


_define_bilinear(_apply_p, _weights_bar, _state_bar)
_define_bilinear(_overlap_p, _left_bar, _right_bar)
ad.primitive_jvps[_energy_p] = _energy_jvp


def _bind(
    primitive: Primitive,
    backend: Backend,
    words: Words,
    *vectors: jax.Array,
    conjugate: bool = False,
) -> PyTree:
    known, plans = (
        (tuple(words), NO_PLAN) if isinstance(words, Sequence) else (words.index, words.data)
    )
    return primitive.bind(plans, *map(one_row, vectors), call=_Call(backend, known, conjugate))


def apply_words(backend: Backend, words: Words, weights: jax.Array, state: jax.Array) -> jax.Array:
    """The sum of `weight * word`, on the state. The weights are real."""
    return _bind(_apply_p, backend, words, weights, state).reshape(-1)


def costate_and_energy(
    backend: Backend, words: Words, weights: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The conjugate of `apply_words`, and the sum's expectation, from one pass over the state."""
    costate, energy = _bind(_energy_p, backend, words, weights, state, conjugate=True)
    return costate.reshape(-1), energy.reshape(())


def word_overlaps(backend: Backend, words: Words, left: jax.Array, right: jax.Array) -> jax.Array:
    """The real part of `<left|word|right>`, for each word."""
    return _bind(_overlap_p, backend, words, left, right).reshape(-1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def quadratic_form(overlaps: Callable[..., jax.Array], *arguments: Array) -> jax.Array:
    """`overlaps(..., state, state)`, which is symmetric. Its costate takes one pass, not two."""
    return overlaps(*arguments, arguments[-1])


@quadratic_form.defjvp
def _quadratic_form_jvp(
    overlaps: Callable[..., jax.Array], primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    *others, state = primals
    return quadratic_form(overlaps, *primals), 2 * overlaps(*others, tangents[-1], state)
