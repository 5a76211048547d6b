"""The segments of an `Evolve` gate on a density matrix."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._engine.combinators import Chain
from adjoint._engine.segment import Segment, Wanted
from adjoint._tracing.settings import JaxSettings
from adjoint._trees import PyTree
from adjoint.solvers._arguments import Request, build_problem
from adjoint.solvers._flow.segment import Flow
from adjoint.solvers._interval import Interval
from adjoint.solvers._problem.system import Functions

from .._base.checks import Fault
from .._gates.gate import Operation
from .._measure.observable import Observable
from .._measure.pauli_sum import PauliSum, _Words
from .._state.mixed_register import MixedRegister
from .dissipator import Dissipator
from .exponential import Generator
from .pulse import Pulse

_HIGH_ORDER_BYTES = 1 << 20
"""The eighth-order method takes far fewer steps, but holds twice the stages."""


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


def _as_words(term: Observable | Dissipator, register: MixedRegister, dtype: np.dtype) -> PyTree:
    """Sums `A` and `B` such that a term's part of the equation is `A + iB`, or `None`."""
    if isinstance(term, Dissipator):
        return None if term.terms is None else term.as_words(register, dtype)
    if not isinstance(term, PauliSum):
        return None
    places = {wire: register.column(wire) for wire in term.wires}
    words = _Words([*term._words, *(word.moved(places) for word in term._words)])
    weights = term._weights(dtype)
    conjugates = np.array([(-1) ** word.y_count for word in term._words], weights.dtype) * weights
    return [
        PauliSum(weights[:0], _Words()),
        PauliSum(jnp.concatenate([-weights, conjugates]), words),
    ]


def _dissipative_flow(
    pulse: Pulse, op: Operation, register: MixedRegister, state_like: jax.ShapeDtypeStruct
) -> Segment:
    """Its state cannot be solved backward, so the solver keeps anchors for it."""
    sums = [_as_words(term, register, state_like.dtype) for term in pulse.observables]
    field = functools.partial(_derivative, register, op.conditions)
    is_small = state_like.size * state_like.dtype.itemsize <= _HIGH_ORDER_BYTES
    request = Request(
        Functions(field, (pulse, sums)),
        [pulse.t0, pulse.t1],
        method="dop853" if is_small and state_like.dtype == np.complex128 else "dopri5",
        **pulse.solver_controls(register, state_like.dtype),
    )
    caller = JaxSettings.current()
    with caller.unchecked():
        problem, flattening, _ = build_problem(request, state_like, caller)
    settings = dataclasses.replace(problem.settings, is_linear=True)
    return Interval(Flow(dataclasses.replace(problem, settings=settings)), flattening)


def _derivative(
    register: MixedRegister,
    conditions: Sequence[tuple[int, int]],
    t: jax.Array,
    state: jax.Array,
    args: PyTree,
) -> jax.Array:
    (pulse, sums), images = args, []
    amplitudes = [jnp.asarray(c, state.real.dtype) for c in pulse.coefficients_at(t)]
    pairs = [(own, a) for own, a in zip(sums, amplitudes, strict=True) if own is not None]
    for part, unit in enumerate((1, 1j) if pairs else ()):
        terms = [own[part] for own, _ in pairs]
        if (generator := Generator.of(terms, (), register)).words:
            images.append(unit * generator(*generator.split(terms, [a for _, a in pairs]), state))
    for term, own, amplitude in zip(pulse.observables, sums, amplitudes, strict=True):
        if own is None and isinstance(term, Dissipator):
            images.append(amplitude * term.apply(register, state))
        elif own is None:
            right = term._apply(register.transposed, state.conj()).conj()
            images.append(1j * amplitude * (right - term._apply(register, state)))
    image = functools.reduce(jnp.add, images) if images else 0 * state
    if not conditions:
        return image
    return register.select([wire for wire, _ in conditions], [v for _, v in conditions], image)
