"""The discrete adjoint: the exact derivative of the accepted steps."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adjoint._tracing.barrier import barrier
from adjoint._tracing.loops import any_sample, batched_together, loop, read, repeat, select
from adjoint._trees import PyTree

from .._forward.tape import Step
from .._lax.packing import Packing
from .._lax.pullback import Apply, accumulate, pull_if
from .._methods.explicit import Explicit, fraction, row
from .._methods.stepping import Point
from .._problem.clock import Window
from .state import (
    AdjointState,
    Stretch,
    call_field,
    latest_save,
    note_influence,
    note_progress,
    note_read,
    save_cotangent,
)
from .stepper import Stepper


class Cotangents(NamedTuple):
    """On their way back through a step: those of its start, its slopes and the parameters."""

    y: jax.Array
    slopes: PyTree
    sums: PyTree
    time: jax.Array | None = None
    """That of a shift in the time of every stage, if it is asked for."""


Several = list[Cotangents]


class Seed(NamedTuple):
    """What a step gets from its end and from its saves."""

    curve: PyTree
    unseen: jax.Array
    observed: PyTree
    read: jax.Array
    """The sizes of the saves' cotangents, summed."""
    mixed: PyTree
    """All the cotangents, summed with uneven weights so that no two cancel, if asked for."""
    power: PyTree
    """The saves' cotangents times the slope of the solution, summed, if asked for."""


class _Carry(NamedTuple):
    state: AdjointState
    slope_bar: jax.Array
    """A step's first stage is the last of the step before, which pulls it back for both."""


class Discrete(Stepper):
    """Goes back over the forward steps of any method. JAX takes each again, and pulls it back."""

    is_controlled = False

    def __init__(self, *parts: PyTree) -> None:
        super().__init__(*parts)
        adjoint, self.field = self.adjoint, self.problem.system.field
        trained = eqx.filter(self.field, adjoint.trained.field)
        self.is_own = eqx.filter(adjoint.own.field, adjoint.trained.field)
        # Apart, since one half is each sample's and the other their total.
        self.packings = [
            Packing(half, adjoint.small_leaf) for half in eqx.partition(trained, self.is_own)
        ]
        self.method = adjoint.problem.forward.method

    def evaluations(self, state: AdjointState) -> jax.Array:
        return self.method.cost() * state.progress.attempts

    def first_sums(self, point: Point, costate: jax.Array) -> PyTree:
        return [packing.zeros() for packing in self.packings], self.adjoint.offsets

    def gradients(self, sums: PyTree) -> tuple[PyTree, PyTree]:
        own, shared = map(Packing.split, self.packings, sums[0])
        return own, shared

    def _add(self, total: PyTree, part: PyTree, offsets_bar: PyTree) -> PyTree:
        packed = list(map(Packing.join, self.packings, eqx.partition(part, self.is_own)))
        return accumulate(total, (packed, offsets_bar))

    def take_offsets(self, sums: PyTree) -> tuple[PyTree, PyTree]:
        return (sums[0], self.adjoint.offsets), sums[1]

    def step_back(self, state: AdjointState, stretch: Stretch) -> AdjointState:
        def unfinished(carry: _Carry) -> jax.Array:
            return (carry.state.progress.status == 0) & (carry.state.s > stretch.floor)

        zeros, _ = batched_together((jnp.zeros_like(state.costate), state.costate))
        start = _Carry(state, zeros)
        return loop(unfinished, lambda c, active: self._step(c, stretch, active), start).state

    def _step(self, carry: _Carry, stretch: Stretch, active: jax.Array) -> _Carry:
        state, step = carry.state, barrier(stretch.steps.at(carry.state.behind))
        seed, y, rules = self.seed(state, step, active), self.start_of(step), self.problem.forward

        def curve(field: PyTree, inputs: PyTree, at: PyTree) -> PyTree:
            (y, offsets, _), (window, start, end, *tolerances) = inputs, at
            rate = window.rate(functools.partial(field, offsets=offsets))
            return self.method.for_step(end - start, *tolerances).curve_of(rate, start, end, y)

        tolerances = jnp.min(rules.rtol), self.problem.norm.allowed(jnp.abs(y))
        at = stretch.window, step.start, step.end, *tolerances
        part, (y_bar, offsets_bar, _) = self._pull(active, curve, y, None, at, seed.curve)
        bars = Cotangents(y_bar, None, self._add(state.sums, part, offsets_bar))
        return carry._replace(state=self.moved(state, step, active, seed, bars))

    def start_of(self, step: Step) -> jax.Array:
        return self.method.interpolate(step.curve, step.start, step.end, step.start)

    def of_curve(self, step: Step, s: jax.Array, bar: jax.Array) -> PyTree:
        """The cotangent that a step's curve gets from that of the state at `s`."""
        interpolate = functools.partial(self.method.interpolate, s0=step.start, s1=step.end, s=s)
        return jax.vjp(interpolate, step.curve)[1](bar)[0]

    def moved(
        self, state: AdjointState, step: Step, active: jax.Array, seed: Seed, bars: Cotangents
    ) -> AdjointState:
        """To the start of the step."""
        steps, start = state.progress.steps + active, (step.start, self.start_of(step), bars.y)
        s, y, costate = select(active, start, (state.s, state.y, state.costate))
        note_progress(self.adjoint, state.s, s)
        after = state._replace(
            s=s,
            y=y,
            costate=costate,
            unseen=seed.unseen,
            behind=state.behind - active,
            progress=state.progress._replace(steps=steps, attempts=steps),
            sums=bars.sums,
            observed=seed.observed,
        )
        return note_influence(self.adjoint, state, note_read(after, seed.read))

    def _pull(
        self, active: jax.Array, apply: Apply, y: jax.Array, t: PyTree, *rest: PyTree
    ) -> PyTree:
        adjoint, inputs = self.adjoint, (y, self.adjoint.offsets, t)
        batch = adjoint.problem.settings.batch
        return pull_if(active, batch, apply, self.field, adjoint.trained.field, inputs, *rest)

    def seed(
        self, state: AdjointState, step: Step, active: jax.Array, checks: bool = False
    ) -> Seed:
        """With `checks`, also what an estimate of the step's error needs."""
        costate, dtype = state.costate, state.costate.dtype
        interpolate = functools.partial(self.method.interpolate, step.curve, step.start, step.end)

        def add(seed: Seed, due: jax.Array) -> Seed:
            unseen, mixed, power = barrier(seed.unseen - due), None, None
            s = select(due, read(self.adjoint.clock.saves, unseen), step.start)
            bar, observed = save_cotangent(self.adjoint, seed.observed, unseen, interpolate(s), due)
            if checks:
                mixed = seed.mixed + _uneven(unseen).astype(dtype) * bar
                power = seed.power + bar * jax.jvp(interpolate, (s,), (jnp.ones_like(s),))[1]
            curve = jax.tree.map(jnp.add, seed.curve, self.of_curve(step, s, bar))
            return Seed(curve, unseen, observed, seed.read + jnp.abs(bar), mixed, power)

        def is_due(seed: Seed) -> jax.Array:
            return active & (latest_save(self.adjoint, seed.unseen) >= step.start)

        curve, zeros = self.of_curve(step, state.s, costate), jnp.zeros_like(costate)
        more = (costate, zeros) if checks else (None, None)
        return loop(is_due, add, Seed(curve, state.unseen, state.observed, zeros, *more))


class ExplicitDiscrete(Discrete):
    """An explicit method's stages are on the tape, and are pulled back one by one."""

    method: Explicit

    def _step(self, carry: _Carry, stretch: Stretch, active: jax.Array) -> _Carry:
        state, step = carry.state, barrier(stretch.steps.at(carry.state.behind))
        seed, last = self.seed(state, step, active), self.method.tableau.last
        from_next = jnp.pad(carry.slope_bar[None], [(last, self.method.slopes - 1 - last), (0, 0)])
        bars = Cotangents(seed.curve[0], barrier(from_next) + seed.curve[1], state.sums)
        # The last step of a stretch has no step before it, and pulls back its own first stage.
        stop = barrier(-any_sample(active & (step.start <= stretch.floor)).astype(jnp.int32))
        (bars,) = self.pull_stages(stretch.window, step, active, [bars], stop)
        moved = self.moved(state, step, active, seed, bars)
        return _Carry(moved, select(stop < 0, 0, bars.slopes[0]))

    def start_of(self, step: Step) -> jax.Array:
        return step.curve[0]

    def of_curve(self, step: Step, s: jax.Array, bar: jax.Array) -> PyTree:
        theta = fraction(step.start, step.end, s).astype(bar.dtype)
        h = (step.end - step.start).astype(bar.dtype)
        return bar, (h * self.method.interpolation_weights(theta))[:, None] * bar[None]

    def pull_stages(
        self, window: Window, step: Step, active: jax.Array, several: Several, stop: ArrayLike
    ) -> Several:
        """From the last down to the one above `stop`."""
        (y, stages), method, h = step.curve, self.method, step.end - step.start

        def stage(j: jax.Array, several: Several) -> Several:
            t, state = (
                window.time(method.stage_time(j, step.start, step.end)),
                method.stage_state(j, y, h, stages),
            )
            given = barrier([window.sign.astype(y.dtype) * read(x.slopes, j) for x in several])
            moving = None if several[0].time is None else t
            found = self._pull(active, call_field, state, moving, (t, window.cells), given)
            weights = h.astype(y.dtype) * row(method.tableau.coupling, j, y)
            return [
                Cotangents(
                    bars.y + state_bar,
                    bars.slopes + weights[:, None] * state_bar[None],
                    self._add(bars.sums, part, offsets_bar),
                    None if bars.time is None else bars.time + t_bar.astype(y.dtype),
                )
                for bars, part, (state_bar, offsets_bar, t_bar) in zip(several, *found, strict=True)
            ]

        return repeat(method.slopes - 1, stop, stage, several, y, step=-1)


def _uneven(index: jax.Array) -> jax.Array:
    """A weight from 0.5 to 1.5 that follows no polynomial, which a difference would cancel."""
    scattered = (index + 1) * (index + 1) * np.int32(40503) & np.int32(0xFFFF)
    return 0.5 + scattered.astype(jnp.float32) / 0x10000
