"""The protocol that events and switches follow."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._tracing.barrier import decided_once
from adjoint._tracing.loops import select
from adjoint._trees import PyTree

from .._lax.pullback import pull_if
from .._methods.stepping import Attempt, Point
from .._problem.clock import Clock, Window
from .._problem.norm import capped_ratio
from .._problem.problem import Problem, System
from .conditioning import Conditioning
from .roots import Along, Cubics, Samples, sample


class Position(NamedTuple):
    """Where a forward solve stands among its discontinuities."""

    piece: jax.Array
    fired: jax.Array
    stopped: jax.Array
    signs: PyTree
    """The `Signs` of the events' conditions, if there are any."""
    before: tuple[jax.Array, jax.Array] | None
    """The time and state just short of the latest event."""
    conditioning: Conditioning | None


class Crossing(NamedTuple):
    """The first zero within a step. It lies between the neighbouring times `before` and `after`."""

    found: jax.Array
    before: jax.Array
    after: jax.Array
    reach: jax.Array
    """What happens up to here counts as happening at the crossing. With none, the step's end."""
    due: jax.Array
    """Which of the functions have crossed."""
    samples: Samples


class Taken(NamedTuple):
    """A step from `start`, and the `point` and `position` that it leads to."""

    start: Point
    tried: Attempt
    accepted: jax.Array
    point: Point
    position: PyTree


class Surfaces(eqx.Module):
    """The zero sets of a vector of functions `g(t, y)`, at which the equations change."""

    problem: Problem
    window: Window
    parts: ClassVar[int]
    """A step is sampled in this many parts."""

    @abc.abstractmethod
    def values(self, start: Point, s: jax.Array, y: jax.Array) -> jax.Array:
        """The functions `g`, within the step from `start`."""

    @abc.abstractmethod
    def probe(self, cubics: Cubics, size: jax.Array) -> jax.Array:
        """Where in each part a function is most likely to have crossed and come back."""

    @abc.abstractmethod
    def first_zero(
        self, along: Along, samples: Samples, start: Point, tried: Attempt, active: jax.Array
    ) -> Crossing: ...

    @abc.abstractmethod
    def cross(self, step: Taken, crossing: PyTree) -> Taken:
        """Go on from a step that has been cut short at the crossing, if one was found."""

    @abc.abstractmethod
    def weigh(self, step: Taken, crossing: PyTree, so_far: Conditioning) -> Conditioning:
        """Note how well the gradient through the crossing is determined."""

    @staticmethod
    @abc.abstractmethod
    def functions(system: System) -> PyTree:
        """The part of the system that a crossing depends on."""

    @staticmethod
    @abc.abstractmethod
    def saltation(functions: PyTree, inputs: PyTree, at: PyTree) -> PyTree:
        """A map whose derivative is that of passing the crossing, which moves with its inputs."""

    @property
    def clock(self) -> Clock:
        return self.problem.clock

    def along(self, start: Point, tried: Attempt) -> Along:
        return lambda s: self.values(start, s, tried.state_at(self.problem, start.s, s))

    def locate(
        self, start: Point, tried: Attempt, reach: jax.Array, active: jax.Array
    ) -> tuple[Attempt, Crossing | None]:
        """The first crossing up to `reach`. The step's error is raised if it is too long for the
        samples to follow the functions."""
        rules, along = self.problem.forward, self.along(start, tried)
        samples = sample(along, start.s, reach, self.parts, self.probe)
        roughness, h = samples.roughness.astype(tried.error.dtype), reach - start.s
        error = decided_once(capped_ratio(rules, tried.error, roughness, h, self.clock.span))
        active &= (error <= 1) | (rules.fixed_step is not None)
        return tried._replace(error=error), self.first_zero(along, samples, start, tried, active)

    @classmethod
    def undo(cls, problem: Problem, trained: System, due: jax.Array, *sample: PyTree) -> PyTree:
        """Pull a cotangent back through `saltation`, to the functions and to the inputs."""
        given = map(cls.functions, (problem.system, trained))
        return pull_if(due, problem.settings.batch, cls.saltation, *given, *sample)

    def relative_error(
        self, g: Callable[..., jax.Array], step: Taken, s: jax.Array, so_far: Conditioning
    ) -> tuple[jax.Array, jax.Array]:
        """That of the boundary term where `g(s, y)` crosses zero at `s`, and how far rounding
        alone can move `g` there."""
        problem, (start, tried, *_), one = self.problem, step, jnp.ones_like(s)

        def speed_at(s: jax.Array) -> jax.Array:
            return jax.jvp(lambda s: g(s, tried.state_at(problem, start.s, s)), (s,), (one,))[1]

        speed, bend = jax.jvp(speed_at, (s,), (one,))
        y, state = tried.state_at(problem, start.s, s), problem.norm.state
        in_time, in_state = jax.tree.map(jnp.abs, jax.grad(g, (0, 1))(s, y))
        rounding = (in_time + jnp.abs(speed)) * self.clock.rounding(s) / 4
        rounding += problem.settings.eps * jnp.sum(in_state * jnp.abs(y))
        share = ((s - start.s) / (tried.end - start.s)).astype(y.dtype)
        error = jnp.maximum(so_far.error, share**3 * jnp.abs(state(tried.trial.error)))
        blur = rounding + (problem.forward.fixed_step is None) * jnp.sum(state(in_state) * error)
        relative = (blur / jnp.abs(speed)) * jnp.abs(bend / speed)
        return select(speed == 0, jnp.inf, relative).astype(s.dtype), rounding
