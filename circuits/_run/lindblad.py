"""The segments of an `Evolve` gate on a density matrix."""

import dataclasses
import functools
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._engine.combinators import Chain
from adjoint._engine.segment import Segment, Wanted
from adjoint._trees import PyTree
from adjoint.solvers._interval import dissipative_segment

from .._base.arrays import add_up
from .._base.checks import Fault
from .._base.memory import available_bytes, check_density_fits
from .._gates.gate import Operation
from .._measure.observable import Observable
from .._measure.pauli_sum import PauliSum
from .._state.mixed_register import MixedRegister
from .dissipator import Dissipator, Turned
from .piecewise import Piecewise
from .pulse import FEWEST_STEPS, Pulse

_HIGH_ORDER_BYTES = 256 << 10
"""The eighth-order method takes far fewer steps, but holds twice the stages."""
# The density matrices that a solve holds, rounded up from XLA's own buffer assignments.
_FOR_THE_VALUE, _FOR_THE_GRADIENT, _FOR_AN_ANCHOR = 20, 56, 9
_FEWEST_ANCHORS, _USUAL_ANCHORS = 2, 16


class Conjugated(Segment):
    """The complex conjugate of a segment's map."""

    inner: Segment

    def run(self, y: PyTree) -> tuple[PyTree, PyTree]:
        y, observed = self.inner.run(y.conj())
        return y.conj(), observed

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        y, observed, saved = self.inner.forward(y.conj())
        return y.conj(), observed, saved

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        after = jax.tree.map(jnp.conj, (y_out, y_out_bar))
        inner = Wanted(wanted.parameters.inner, wanted.state)
        *before, bar = self.inner.backward(after[0], after[1], observed_bar, saved, inner)
        y, y_bar = jax.tree.map(jnp.conj, before)
        return y, y_bar, Conjugated(bar)


class _RoomForGradient(Segment):
    """Leaves the state alone. It refuses a gradient that cannot fit, and lets a value through."""

    sizes: tuple[int, int, np.dtype] = eqx.field(static=True)

    def run(self, y: PyTree) -> tuple[PyTree, PyTree]:
        return y, None

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        least = _FOR_THE_GRADIENT + _FEWEST_ANCHORS * _FOR_AN_ANCHOR
        check_density_fits(*self.sizes, least, "The gradient of Evolve with dissipators")
        return y, None, None

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        return y_out, y_out_bar, None


def mixed_pulse(
    pulse: Pulse, op: Operation, register: MixedRegister, state_like: jax.ShapeDtypeStruct
) -> tuple[Segment, list[Fault]]:
    """And the checks that are made before it runs."""
    if not op.is_unitary:
        faults = jax.lax.stop_gradient(pulse).faults(state_like.dtype)
        return _dissipative_flow(pulse, op, register, state_like), faults
    # With no dissipators, it is the pure state's segment on the row, and then on the column.
    rows, faults = pulse.segment(
        op._replace(controls=op.conditions + op.controls), register, state_like
    )
    conditions = tuple(
        (register.column(wire) if wire < register.qubits else wire, value)
        for wire, value in op.conditions
    )
    columns, _ = pulse.segment(
        op._replace(controls=conditions + op.controls), register.transposed, state_like
    )
    return Chain((rows, Conjugated(columns))), faults


def _as_words(
    term: Observable | Dissipator, register: MixedRegister, dtype: np.dtype
) -> tuple[list[Turned], jax.Array] | None:
    """A term's part of the equation as weighted words, if it has that form."""
    if isinstance(term, Dissipator):
        return None if term.terms is None else term.as_words(register, dtype)
    if not isinstance(term, PauliSum):
        return None
    places, weights = {wire: register.column(wire) for wire in term.wires}, term._weights(dtype)
    words = [*term._words, *(word.moved(places) for word in term._words)]
    conjugates = np.array([(-1) ** word.y_count for word in term._words], weights.dtype) * weights
    return [(True, word) for word in words], jnp.concatenate([-weights, conjugates])


class _Equation(eqx.Module):
    """The right side of Lindblad's equation. Its Pauli words share two passes over the state."""

    pulse: Pulse
    """With only the terms that are not words, and the coefficients that `steady` does not hold."""
    steady: jax.Array
    """The words' weights from all the terms whose coefficients are constant. As one array, the
    solver judges their gradients together, and does not resolve each tiny one."""
    changing: dict[int, jax.Array]
    """Their weights in each other term."""
    words: tuple[Turned, ...] = eqx.field(static=True)
    conditions: tuple[tuple[int, int], ...] = eqx.field(static=True)
    register: MixedRegister = eqx.field(static=True)

    @classmethod
    def of(cls, pulse: Pulse, op: Operation, register: MixedRegister, dtype: np.dtype) -> Self:
        found = {k: _as_words(term, register, dtype) for k, term in enumerate(pulse.observables)}
        sums = {k: own for k, own in found.items() if own and own[0]}
        words = sorted({word for own, _ in sums.values() for word in own})
        places = {word: place for place, word in enumerate(words)}
        steady, changing = jnp.zeros(len(words), jnp.finfo(dtype).dtype), {}
        constants = list(pulse.constants)
        for k, (own, weights) in sums.items():
            weights = add_up(weights, np.array([places[word] for word in own]), len(words))
            if constants[k] is None or isinstance(constants[k], Piecewise):
                changing[k] = weights
            else:
                steady += jnp.asarray(constants[k], steady.dtype) * weights
                constants[k] = np.zeros(())
        others: PyTree = tuple(
            None if found[k] else term for k, term in enumerate(pulse.observables)
        )
        rest = dataclasses.replace(pulse, observables=others, constants=tuple(constants))
        return cls(rest, steady, changing, tuple(words), op.conditions, register)

    def __call__(self, t: jax.Array, state: jax.Array) -> jax.Array:
        register, images = self.register, []
        amplitudes = [jnp.asarray(c, self.steady.dtype) for c in self.pulse.coefficients_at(t)]
        weights = sum((amplitudes[k] * own for k, own in self.changing.items()), self.steady)
        real = sum(not is_imaginary for is_imaginary, _ in self.words)
        for unit, part in (1, slice(real)), (1j, slice(real, None)):
            if words := [word for _, word in self.words[part]]:
                images.append(unit * register.apply_words(words, weights[part], state))
        for term, amplitude in zip(self.pulse.observables, amplitudes, strict=True):
            if isinstance(term, Dissipator):
                images.append(amplitude * term.apply(register, state))
            elif term is not None:
                right = term._apply(register.transposed, state.conj()).conj()
                images.append(1j * amplitude * (right - term._apply(register, state)))
        image = functools.reduce(jnp.add, images) if images else 0 * state
        if not self.conditions:
            return image
        wires, values = zip(*self.conditions, strict=True)
        return register.select(wires, values, image)


def _dissipative_flow(
    pulse: Pulse, op: Operation, register: MixedRegister, state_like: jax.ShapeDtypeStruct
) -> Segment:
    """Its state cannot be solved backward, so the solver keeps anchors for it."""
    equation = _Equation.of(pulse, op, register, state_like.dtype)
    size = state_like.size * state_like.dtype.itemsize
    is_high_order = size <= _HIGH_ORDER_BYTES and state_like.dtype == np.complex128
    sizes = register.qubits, register.spare_wires, state_like.dtype
    check_density_fits(*sizes, _FOR_THE_VALUE, "Evolve with dissipators")
    # With twice the stages, half the steps look at the coefficients as often.
    controls = pulse.solver_controls(register, sizes[2], FEWEST_STEPS // (1 + is_high_order))
    anchors = (available_bytes() // 2 // size - _FOR_THE_GRADIENT) // _FOR_AN_ANCHOR
    if (anchors := max(anchors, _FEWEST_ANCHORS)) < _USUAL_ANCHORS:
        controls["options"] = dataclasses.replace(controls["options"], anchors=anchors)
    flow = dissipative_segment(
        lambda t, state, equation: equation(t, state),
        state_like,
        [pulse.t0, pulse.t1],
        equation,
        method="dop853" if is_high_order else "dopri5",
        **controls,
    )
    return Chain((_RoomForGradient(sizes), flow))
