"""What the loops need of a stepping method, and the rules by which it steps."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
from jax.typing import ArrayLike

from adjoint._trees import PyTree

Rate = Callable[[jax.Array, jax.Array], jax.Array]
"""The derivative of a state in the solver's own time: `(s, y) -> dy/ds`."""


class Trial(NamedTuple):
    """A step that has yet to be accepted."""

    y: jax.Array
    error: jax.Array
    curve: PyTree
    """All that `Method.interpolate` needs."""
    memory: PyTree
    stiff: jax.Array
    """Whether the step was as long as stability allows."""
    converged: jax.Array
    outside_pattern: jax.Array | None = None
    """Whether the Jacobian has an entry that the given sparsity lacks."""


class Method(eqx.Module):
    implicit = False

    def for_costate(self) -> "Method":
        """For the equation whose Jacobian is the transpose of the state's."""
        return self

    def for_tangent(self, more: int) -> "Method":
        """For the state, its tangent, and `more` entries that do not move."""
        return self

    def for_step(self, h: jax.Array, rtol: ArrayLike, allowed: jax.Array) -> "Method":
        """For a step whose implicit stages may each be in error by `allowed`."""
        return self

    @abc.abstractmethod
    def order(self) -> float:
        """The power of the step size that the error estimate goes by."""

    @abc.abstractmethod
    def cost(self) -> int:
        """Evaluations of the field in a step."""

    @abc.abstractmethod
    def start(self, rate: Rate, s: jax.Array, y: jax.Array, slope: PyTree = None) -> PyTree:
        """The method's memory, at the start or after a discontinuity. `slope` is `rate(s, y)`."""

    @abc.abstractmethod
    def step(self, rate: Rate, s0: jax.Array, s1: jax.Array, y: jax.Array, memory: PyTree) -> Trial:
        """A step from `s0` to `s1`."""

    def curve_of(self, rate: Rate, s0: jax.Array, s1: jax.Array, y: jax.Array) -> PyTree:
        """That of a step from `y`, in a form that reverse mode can follow."""
        return self.step(rate, s0, s1, y, self.start(rate, s0, y)).curve

    @abc.abstractmethod
    def interpolate(self, curve: PyTree, s0: jax.Array, s1: jax.Array, s: jax.Array) -> jax.Array:
        """The state at `s`, within the step from `s0` to `s1`."""

    @abc.abstractmethod
    def curve_like(self, s: jax.Array, y: jax.Array) -> PyTree:
        """The shapes of `Trial.curve`."""


Number = jax.Array | float


class Control(eqx.Module):
    """How one pass chooses its steps."""

    method: Method
    rtol: jax.Array
    atol: jax.Array
    max_steps: ArrayLike
    max_step: Number | None
    fixed_step: Number | None
    safety: Number
    growth: Number
    shrink: Number
