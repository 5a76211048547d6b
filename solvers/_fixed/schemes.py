"""What one fixed step does, in a form that JAX can differentiate in every input."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from .._methods.explicit import Explicit
from .._problem.clock import Window
from .._problem.problem import Problem
from .._problem.status import Status


class Span(NamedTuple):
    """The step that has this `number`, from the time `s` over the length `h`."""

    number: jax.Array
    s: jax.Array
    h: jax.Array
    is_whole: jax.Array | bool = False
    """Whether it is known to have the full length."""


Within = Callable[[jax.Array], jax.Array]
"""From a time elapsed in a step, to the state then."""


class Scheme(abc.ABC):
    interpolates = True
    """If not, the state within a step costs as much as the step."""

    @abc.abstractmethod
    def step(
        self, problem: Problem, window: Window, span: Span, y: jax.Array
    ) -> tuple[jax.Array, Within]: ...

    @abc.abstractmethod
    def cost(self, problem: Problem) -> int:
        """Evaluations of the field in a step."""

    def cause(self, has_grown: jax.Array) -> list[tuple[jax.Array | bool, Status]]:
        """Of a state that is not finite, for `first_failure`."""
        return [(True, Status.FIXED_STEP_FAILED)]


@dataclasses.dataclass(frozen=True)
class RungeKutta(Scheme):
    """The problem's tableau, written out. Its last stage only begins the next step, and is left
    to that."""

    def cost(self, problem: Problem) -> int:
        return problem.forward.method.cost()

    def step(
        self, problem: Problem, window: Window, span: Span, y: jax.Array
    ) -> tuple[jax.Array, Within]:
        method, rate = cast(Explicit, problem.forward.method), window.rate(problem.system.field)
        tableau, h, slopes = method.tableau, span.h.astype(y.dtype), list[jax.Array]()

        def state(j: int) -> jax.Array:
            pairs = zip(tableau.coupling[j].tolist(), slopes, strict=False)
            terms = [weight * slope for weight, slope in pairs if weight]
            return y + h * sum(terms[1:], terms[0]) if terms else y

        def within(elapsed: jax.Array) -> jax.Array:
            theta = (elapsed / jnp.where(span.h == 0, 1, span.h)).astype(y.dtype)
            weights = method.interpolation_weights(theta)
            return y + h * sum(weights[j] * slope for j, slope in enumerate(slopes))

        for j in range(tableau.last):
            slopes.append(rate(span.s + tableau.nodes[j] * span.h, state(j)))
        return state(tableau.last), within
