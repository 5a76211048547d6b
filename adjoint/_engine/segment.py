"""The protocol that every part of a differentiated program follows."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax

from .._trees import PyTree


class Wanted(NamedTuple):
    """The cotangents that `Segment.backward` must compute. All of it is known at trace time."""

    parameters: PyTree
    """A copy of the segment with a `bool` at each leaf, true if JAX is differentiating it."""

    state: bool
    """Whether the input state and its cotangent are needed. If not, both may be `None`."""

    @property
    def any_parameter(self) -> bool:
        """Whether any leaf of the segment is being differentiated."""
        return any(jax.tree.leaves(self.parameters))


class Segment(eqx.Module):
    """One step of a computation, with a backward pass of its own, for `sweep` to run.

    A segment takes a state to a new state. It may also return observations, such as a measurement
    or a saved value, which are differentiated too. Subclass it as an Equinox module: its array
    fields are its parameters.

    `x_bar` is the cotangent of `x`, in JAX's convention. `None` stands for a cotangent that is
    exactly zero, at one leaf or for a whole subtree, in arguments and in results.
    """

    @abc.abstractmethod
    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        """Return the output state, the observations, and anything that `backward` needs saved."""

    @abc.abstractmethod
    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        """Return the input state, its cotangent, and the cotangent of the segment's parameters.

        The input is rebuilt from `y_out`, or read from what `forward` returned as `saved`. The
        parameters' cotangent has the same tree structure as the segment.
        """

    def run(self, y: PyTree) -> tuple[PyTree, PyTree]:
        """Return the output state and the observations, when no gradient will follow.

        By default it calls `forward`. Override it if `forward` does extra work to save values.
        """
        return self.forward(y)[:2]

    def hoisted(self, state_like: Callable[[], PyTree]) -> "Segment":
        """Return this segment with the arrays that its functions close over turned into leaves.

        `sweep` calls it first, since only leaves get gradients. A segment that holds no function
        need not override it. `state_like()` gives the shapes of the input state. That may trace
        all the earlier segments, so call it only if you need them.
        """
        return self
