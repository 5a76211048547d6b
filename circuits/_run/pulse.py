"""The numbers of an `Evolve` gate, their checks, and the segment that carries it out."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from adjoint._engine.segment import Segment
from adjoint._tracing.closures import Hoisted
from adjoint._trees import PyTree
from adjoint.solvers import Options, SolveError, Status
from adjoint.solvers._interval import interval_segment
from adjoint.solvers._problem.status import Report

from .._base.arrays import Array, is_traced, known_now, mixed_dtypes
from .._base.checks import Fault, any_traced, array_module, finite_fault
from .._gates.gate import Operation
from .._measure.observable import Observable
from .._state.register import Register
from .._state.sharded_register import ShardedRegister
from .dissipator import Dissipator
from .exponential import Exponential, Generator
from .piecewise import Piecewise, has_times, slice_angles
from .pulse_precision import resolution_fault, underflow_fault

FEWEST_STEPS = 16
"""Where the Hamiltonian is near zero, steps would grow until they passed over a whole pulse."""
_TIMES_CHECKED = 129


def coefficient_names(terms: Sequence[Observable | Dissipator]) -> list[str]:
    count = sum(isinstance(term, Observable) for term in terms)
    names = [f"The coefficient of term {k}" for k in range(count)]
    return names + [f"The rate of dissipator {k}" for k in range(len(terms) - count)]


class Pulse(eqx.Module):
    """Each term's coefficient is a function in `varying`, or else is among the `constants`.

    Dissipators are the last terms, and their rates are their coefficients.
    """

    varying: Hoisted
    constants: tuple[Array | Piecewise | None, ...]
    observables: tuple[Observable | Dissipator, ...]
    t0: Array
    t1: Array
    args: PyTree
    rtol: float | None = eqx.field(static=True)
    atol: float | None = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    max_step: float | None = eqx.field(default=None, static=True)

    def parameters(self) -> PyTree:
        """The leaves that have a say in the circuit's precision."""
        return self.t0, self.t1, self.args, self.constants

    def _inputs(self) -> list[tuple[str, Array]]:
        constants = list(zip(coefficient_names(self.observables), self.constants, strict=True))
        args = [("A value in args", leaf) for leaf in jax.tree.leaves(self.args)]
        named = [("t0", self.t0), ("t1", self.t1), *constants, *args]
        return [
            (f"{name} of Evolve", x)
            for name, x in named
            if isinstance(x, jax.Array | np.ndarray) and eqx.is_inexact_array(x)
        ]

    def known_faults(self) -> list[Fault]:
        faults = [finite_fault(name, x) for name, x in self._inputs() if not is_traced(x)]
        if not any_traced((self.t0, self.t1)):
            faults += self._direction_faults()
        faults += [_rate_fault(name, x) for name, x in self.known_rates() if not is_traced(x)]
        if jax.enable_x64.value or any_traced((self.t0, self.t1, self.constants, self.observables)):
            return faults
        with known_now(), mixed_dtypes():
            return faults + self._underflows(
                [1.0 if c is None else _largest(c) for c in self.constants]
            )

    def _rates(self) -> list[tuple[int, str]]:
        """Each dissipator's place among the terms, and the name of its rate."""
        names = enumerate(coefficient_names(self.observables))
        return [(k, name) for k, name in names if isinstance(self.observables[k], Dissipator)]

    def known_rates(self) -> list[tuple[str, Array]]:
        """The names and values of those that are not functions."""
        rates = [(name, self.constants[k]) for k, name in self._rates()]
        return [
            (name, c.values if isinstance(c, Piecewise) else c)
            for name, c in rates
            if c is not None
        ]

    def _direction_faults(self) -> list[Fault]:
        if not self._rates():
            return []
        xp = array_module(self.t0, self.t1)
        return [Fault(xp.asarray(self.t0) - xp.asarray(self.t1), 0, _backward_in_time)]

    def sampled_rates(self) -> list[tuple[str, Array]]:
        """`known_rates`, and then the functions' values at evenly spaced times."""
        rates = self.known_rates()
        if len(rates) < len(self._rates()):
            times = jnp.linspace(self.t0, self.t1, _TIMES_CHECKED, dtype=float)
            sampled = jax.vmap(self.varying, (0, None))(times, self.args)
            rates += [(name, sampled[k]) for k, name in self._rates() if sampled[k] is not None]
        return rates

    def _underflows(self, coefficients: Sequence[ArrayLike]) -> list[Fault]:
        terms = enumerate(zip(coefficients, self.observables, strict=True))
        return [underflow_fault(k, c, one._size(), self.t0, self.t1) for k, (c, one) in terms]

    def faults(self, dtype: np.dtype) -> list[Fault]:
        own = [finite_fault(name, x) for name, x in self._inputs()]
        own += self._direction_faults() + [_rate_fault(*rate) for rate in self.sampled_rates()]
        own += [fault for c in self.constants if isinstance(c, Piecewise) for fault in c._faults()]
        if dtype == np.complex64:
            times = jnp.linspace(self.t0, self.t1, FEWEST_STEPS, dtype=float)
            sampled = jax.vmap(self.varying, (0, None))(times, self.args)
            pairs = zip(sampled, self.constants, strict=True)
            largest = [_largest(always if now is None else now) for now, always in pairs]
            own += self._underflows(largest)
            if jnp.result_type(self.t0, self.t1) == np.float32:
                sizes = (c * one._size() for c, one in zip(largest, self.observables, strict=True))
                varies = any(c is None or has_times(c) for c in self.constants)
                own.append(resolution_fault(self.t0, self.t1, sum(sizes), varies))
            for c, one in zip(self.constants, self.observables, strict=True):
                if isinstance(c, Piecewise) and self._times()[0].dtype == np.float32:
                    own += c._resolution_faults(one._size())
        return own + [fault for observable in self.observables for fault in observable._faults()]

    def segment(
        self, op: Operation, register: Register, state_like: jax.ShapeDtypeStruct
    ) -> tuple[Segment, list[Fault]]:
        """And the checks that are made before it runs. If it observes anything, that is a report
        for `solve_fault`."""
        terms = cast(Sequence[Observable], self.observables)
        generator = Generator.of(terms, op.controls, register)
        faults = jax.lax.stop_gradient(self).faults(state_like.dtype)
        constants = [c for c in self.constants if c is not None]
        if len(constants) < len(self.constants):
            return self._flow(op.inverted, generator, state_like), faults
        real, tolerance = jnp.finfo(state_like.dtype).dtype, self._tolerance(state_like.dtype)
        angles = [x.astype(real) for x in slice_angles(constants, *self._times())]
        angles = [-x[::-1] for x in angles] if op.inverted else angles
        series, steps = Exponential.of(generator, terms, angles, tolerance, self.max_steps)
        return series, [*faults, _TooLong(steps, self.max_steps, _too_long)]

    def _times(self) -> tuple[jax.Array, jax.Array]:
        edges = [c.times for c in self.constants if isinstance(c, Piecewise)]
        dtype = jnp.result_type(float, self.t0, self.t1, *jax.tree.leaves(edges))
        return jnp.asarray(self.t0, dtype), jnp.asarray(self.t1, dtype)

    def _flow(
        self, inverted: bool, generator: Generator, state_like: jax.ShapeDtypeStruct
    ) -> Segment:
        t0, t1 = (self.t1, self.t0) if inverted else (self.t0, self.t1)
        register = generator.register
        return interval_segment(
            functools.partial(_derivative, generator),
            state_like,
            t0,
            t1,
            self,
            split_over=register.devices.axes if isinstance(register, ShardedRegister) else (),
            **self.solver_controls(register, state_like.dtype),
        )

    def solver_controls(
        self, register: Register, dtype: np.dtype, fewest_steps: int = FEWEST_STEPS
    ) -> dict[str, Any]:
        duration = jax.lax.stop_gradient(jnp.abs(self.t1 - self.t0))
        tolerance, finest = self._tolerance(dtype), 4 * float(jnp.finfo(dtype).eps)
        # The solver bounds the mean error of an entry, so idle wires would dilute it.
        each_entry = tolerance / math.sqrt(2 ** (len(register.wires) + 1))
        longest = jnp.where(duration > 0, duration / fewest_steps, 1)
        longest = longest if self.max_step is None else jnp.minimum(longest, self.max_step)
        return {
            "rtol": max(each_entry, finest),
            "atol": each_entry,
            "max_steps": self.max_steps,
            "options": Options(max_step=longest, backward_rtol=max(tolerance, finest)),
        }

    def _tolerance(self, dtype: DTypeLike) -> float:
        eps = float(jnp.finfo(dtype).eps)
        default = 1e-5 if eps > 1e-10 else 1e-8
        tolerance = (default if self.rtol is None else self.rtol) + (self.atol or 0)
        if tolerance < eps:
            raise ValueError(
                f"Evolve got rtol + atol = {tolerance:g}, which is below the precision of a "
                f"{np.dtype(dtype)} state, {eps:.1e}. Loosen it"
                + (", or use float64." if eps > 1e-10 else ".")
            )
        return tolerance

    def coefficients_at(self, t: jax.Array) -> list[ArrayLike]:
        pairs = zip(self.varying(t.astype(float), self.args), self.constants, strict=True)
        return [
            c._at(t, *self._times()) if isinstance(c, Piecewise) else now if c is None else c
            for now, c in pairs
        ]

    @staticmethod
    def solve_fault(observed: Report) -> Fault:
        return _SolveFault(observed.status, 0, _cause, observed)


def _rate_fault(name: str, rates: Array) -> Fault:
    """A function that touches zero may pass it by its rounding. NaN is left to other checks."""
    xp = array_module(rates)
    values = xp.nan_to_num(xp.asarray(rates))
    rounding = 8 * jnp.finfo(values.dtype).eps * abs(values).max()
    return Fault(
        xp.where(values < -rounding, -values, 0),
        0,
        lambda _, size: f"{name} of Evolve is {-size:.3g}. Give a rate that is never negative.",
    )


def _backward_in_time(_: int, gap: float) -> str:
    return (
        f"Evolve has dissipators, and its t1 is {gap:.3g} before its t0. Dissipation cannot be "
        "undone, so give the times in increasing order."
    )


def _largest(coefficient: PyTree) -> Array:
    values = coefficient.values if isinstance(coefficient, Piecewise) else coefficient
    return array_module(values).abs(array_module(values).asarray(values)).max()


def _derivative(generator: Generator, t: jax.Array, state: jax.Array, pulse: Pulse) -> jax.Array:
    amplitudes = [jnp.asarray(c, jnp.finfo(state.dtype).dtype) for c in pulse.coefficients_at(t)]
    terms = cast(Sequence[Observable], pulse.observables)
    return -1j * generator(*generator.split(terms, amplitudes), state)


class _TooLong(Fault):
    def raise_if_known(self) -> None:
        if not is_traced(self.errors) and not self.errors <= self.limit:
            raise SolveError(self.describe(0, float(self.errors)))


def _too_long(_: int, steps: float) -> str:
    return (
        f"Evolve would take {steps:.3g} steps, which is more than it may: raise max_steps, or use "
        "a rotating frame."
    )


class _SolveFault(Fault):
    report: Report

    def raise_if_known(self) -> None:
        if not any_traced(self.report) and self.report.status:
            status, steps = int(self.report.status), int(self.report.attempts)
            t, t0, t1 = map(float, (self.report.t, self.report.t0, self.report.t1))
            share = abs((t - t0) / (t1 - t0)) if t1 != t0 else 0.0
            raise SolveError(
                f"Evolve stopped after {steps} steps, {share:.1%} of the way through. "
                + self.describe(0, status)
            )


def _cause(_: int, status: float) -> str:
    """The solver's own messages name remedies, such as another method, that a gate lacks."""
    if status in (Status.MAX_STEPS, Status.STIFF):
        return "It used all its steps: raise max_steps, loosen rtol, or use a rotating frame."
    if status in (Status.PARAMETER_NOT_FINITE, Status.FIELD_NOT_FINITE, Status.BLOW_UP):
        return "A coefficient is NaN or infinite there. Check it, and the values it closes over."
    if status in (Status.STEP_TOO_SMALL, Status.TOLERANCE_TOO_SMALL):
        return "It needs a step below the resolution of time. Loosen rtol, or use float64."
    return f"The solver's status is {Status(int(status)).name}."
