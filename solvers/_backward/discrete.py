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
from .._methods.explicit import Explicit, Polynomial, fraction, row
from .._methods.rosenbrock import Rosenbrock
from .._methods.stepping import Point
from .._problem.clock import Window
from .._problem.norm import SMALL_LEAF
from .state import (
    AdjointState,
    Stretch,
    call_field,
    latest_save,
    note_influence,
    note_progress,
    save_cotangent,
)
from .stepper import Stepper


class Cotangents(NamedTuple):
    """On their way back through a step: those of its start, its slopes and the parameters."""

    y: jax.Array
    slopes: jax.Array
    sums: PyTree


Several = list[Cotangents]


class Seed(NamedTuple):
    """What a step's start and slopes get from its end and from its saves."""

    y: jax.Array
    slopes: jax.Array
    unseen: jax.Array
    observed: PyTree
    mixed: PyTree
    """The same cotangents, summed with uneven weights so that no two cancel, if asked for."""


class _Carry(NamedTuple):
    state: AdjointState
    slope_bar: jax.Array
    """A step's first stage is the last of the step before, which pulls it back for both."""


class Discrete(Stepper):
    """Goes back over the forward steps, whose stages the tape holds."""

    def __init__(self, *parts: PyTree) -> None:
        super().__init__(*parts)
        adjoint, self.field = self.adjoint, self.problem.system.field
        trained = eqx.filter(self.field, adjoint.trained.field)
        self.is_own = eqx.filter(adjoint.own.field, adjoint.trained.field)
        # Apart, since one half is each sample's and the other their total.
        self.packings = [Packing(half, SMALL_LEAF) for half in eqx.partition(trained, self.is_own)]
        method = adjoint.problem.forward.method
        assert isinstance(method, Polynomial)
        self.method = method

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
        seed = self.seed(state, step, active)
        if isinstance(self.method, Explicit):
            last = self.method.tableau.last
            from_next = jnp.pad(
                carry.slope_bar[None], [(last, len(seed.slopes) - 1 - last), (0, 0)]
            )
            bars = Cotangents(seed.y, barrier(from_next) + seed.slopes, state.sums)
            # The last step of a stretch has no step before it, and pulls back its own first stage.
            stop = barrier(-any_sample(active & (step.start <= stretch.floor)).astype(jnp.int32))
            (bars,) = self.pull_stages(stretch.window, step, active, [bars], stop)
            slope_bar = select(stop < 0, 0, bars.slopes[0])
        else:
            bars = Cotangents(seed.y, seed.slopes, state.sums)
            bars, slope_bar = self._pull_whole(stretch, step, active, bars), carry.slope_bar
        return _Carry(self.moved(state, step, active, seed, bars), slope_bar)

    def moved(
        self, state: AdjointState, step: Step, active: jax.Array, seed: Seed, bars: Cotangents
    ) -> AdjointState:
        """To the start of the step."""
        steps = state.progress.steps + active
        note_progress(self.adjoint, state.s, select(active, step.start, state.s))
        state = state._replace(
            s=select(active, step.start, state.s),
            costate=select(active, bars.y, state.costate),
            unseen=seed.unseen,
            behind=state.behind - active,
            progress=state.progress._replace(steps=steps, attempts=steps),
            sums=bars.sums,
            observed=seed.observed,
        )
        return note_influence(self.adjoint, state, select(active, step.curve[0], 0))

    def _pull(
        self, active: jax.Array, apply: Apply, y: jax.Array, at: PyTree, bar: PyTree
    ) -> PyTree:
        adjoint, inputs = self.adjoint, (y, self.adjoint.offsets)
        batch = adjoint.problem.settings.batch
        return pull_if(active, batch, apply, self.field, adjoint.trained.field, inputs, at, bar)

    def pull_stages(
        self, window: Window, step: Step, active: jax.Array, several: Several, stop: ArrayLike
    ) -> Several:
        """One by one, from the stages that the tape holds, down to the one above `stop`."""
        (y, stages), method, h = step.curve, self.method, step.end - step.start
        assert isinstance(method, Explicit)

        def stage(j: jax.Array, several: Several) -> Several:
            at = window.time(method.stage_time(j, step.start, step.end)), window.cells
            given = barrier([window.sign.astype(y.dtype) * read(x.slopes, j) for x in several])
            found = self._pull(active, call_field, method.stage_state(j, y, h, stages), at, given)
            weights = h.astype(y.dtype) * row(method.tableau.coupling, j, y)
            return [
                Cotangents(
                    bars.y + state_bar,
                    bars.slopes + weights[:, None] * state_bar[None],
                    self._add(bars.sums, part, offsets_bar),
                )
                for bars, part, (state_bar, offsets_bar) in zip(several, *found, strict=True)
            ]

        return repeat(method.slopes - 1, stop, stage, several, y, step=-1)

    def _pull_whole(
        self, stretch: Stretch, step: Step, active: jax.Array, bars: Cotangents
    ) -> Cotangents:
        """An implicit step is taken again, and pulled back by JAX."""
        method = self.method
        assert isinstance(method, Rosenbrock)

        def slopes(field: PyTree, inputs: PyTree, at: PyTree) -> jax.Array:
            (y, offsets), (window, start, end) = inputs, at
            rate = window.rate(functools.partial(field, offsets=offsets))
            return method.slopes_of(rate, start, end, y)

        at = stretch.window, step.start, step.end
        part, (state_bar, offsets_bar) = self._pull(active, slopes, step.curve[0], at, bars.slopes)
        return bars._replace(y=bars.y + state_bar, sums=self._add(bars.sums, part, offsets_bar))

    def of_slopes(self, step: Step, s: jax.Array, bar: jax.Array) -> jax.Array:
        """The cotangent that a step's slopes get from that of the state at `s`."""
        theta = fraction(step.start, step.end, s).astype(bar.dtype)
        h = (step.end - step.start).astype(bar.dtype)
        return (h * self.method.interpolation_weights(theta))[:, None] * bar[None]

    def seed(self, state: AdjointState, step: Step, active: jax.Array, mixes: bool = False) -> Seed:
        costate, dtype = state.costate, state.costate.dtype

        def add(seed: Seed, due: jax.Array) -> Seed:
            unseen = barrier(seed.unseen - due)
            s = select(due, read(self.adjoint.clock.saves, unseen), step.start)
            y = self.method.interpolate(step.curve, step.start, step.end, s)
            bar, observed = save_cotangent(self.adjoint, seed.observed, unseen, y, due)
            mixed = None if seed.mixed is None else seed.mixed + _uneven(unseen).astype(dtype) * bar
            slopes = seed.slopes + self.of_slopes(step, s, bar)
            return Seed(seed.y + bar, slopes, unseen, observed, mixed)

        slopes, mixed = self.of_slopes(step, state.s, costate), costate if mixes else None
        return loop(
            lambda seed: active & (latest_save(self.adjoint, seed.unseen) >= step.start),
            add,
            Seed(costate, slopes, state.unseen, state.observed, mixed),
        )


def _uneven(index: jax.Array) -> jax.Array:
    """A weight from 0.5 to 1.5 that follows no polynomial, which a difference would cancel."""
    scattered = (index + 1) * (index + 1) * np.int32(40503) & np.int32(0xFFFF)
    return 0.5 + scattered.astype(jnp.float32) / 0x10000
