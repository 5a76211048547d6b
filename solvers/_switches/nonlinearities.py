"""The nonlinear functions of a field, and how far each one's argument moves in a step.

A pulse or a steep sigmoid whose amplitude is zero does not affect the state, so the forward steps
can pass over it, and an error estimate sees nothing between two stages. Its argument still moves a
long way in such a step, which shows that the step is too long for the gradient.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .flatten import function_of_jax
from .graph import Graph, Node, array_type, is_real
from .operations import Smoothness

Scale = Callable[[jax.Array], jax.Array]

_HIGHEST_POWER = 4
_FLAT = 8


def _sigmoid(steepness: float) -> Scale:
    """It is flat beyond `_FLAT`. Only the argument's relative change counts there, which shows one
    that dips in and out again within a step, as that of a smoothed window does."""

    def scale(x: jax.Array) -> jax.Array:
        beyond = _singular_at_zero(jnp.maximum(jnp.abs(x) * (steepness / _FLAT), 1))
        return jnp.clip(steepness * x, -_FLAT, _FLAT) + jnp.sign(x) * beyond

    return scale


def _entire(x: jax.Array) -> jax.Array:
    return 2 * x


def _singular_at_zero(x: jax.Array) -> jax.Array:
    return 4 * jnp.log(jnp.abs(x))


# The same change on any of these scales costs a Runge-Kutta step about the same error.
_SCALES: dict[str, Scale] = {
    **dict.fromkeys(["tanh", "erf", "erfc", "mish"], _sigmoid(1)),
    **dict.fromkeys(["logistic", "silu", "softplus", "log_sigmoid", "logaddexp"], _sigmoid(0.5)),
    **dict.fromkeys(["exp", "exp2", "expm1", "sin", "cos", "sinh", "cosh"], _entire),
    **dict.fromkeys(["div", "pow", "integer_pow", "sqrt", "rsqrt", "log"], _singular_at_zero),
    "log1p": lambda x: _singular_at_zero(1 + x),
}
_NO_SCALE = "eq", "ne", "lu", "custom_linear_solve", "triangular_solve", "cholesky"
"""Tests for special values, and linear solves. A pivot's choice does not show in the result."""


class Nonlinearity(NamedTuple):
    argument: int
    """The number of a value in the graph."""
    scale: Scale


class Nonlinearities(NamedTuple):
    smooth: list[Nonlinearity]
    kinks: list[Node]
    """The operations whose derivative may jump. None of them is locked."""


def find_nonlinearities(graph: Graph) -> Nonlinearities | None:
    """In the time and the state, which are the graph's last two inputs. `None` if they pass through
    a loop, a callback, or a derivative that may not be the true one."""
    varying, found = set(graph.inputs[-2:]), Nonlinearities([], [])
    for node in graph.nodes:
        varies = [isinstance(x, int) and x in varying for x in node.inputs]
        if not any(varies):
            continue
        varying.update(node.outputs)
        (own, source), kind = function_of_jax(node.eqn), node.smoothness
        name = own or node.name
        if is_polynomial(node, varies) or kind == Smoothness.DISCRETE or name in _NO_SCALE:
            continue
        if name in _SCALES or kind == Smoothness.SMOOTH:
            found.smooth.extend(_arguments(node, name, varies))
        elif "linalg" in source:
            continue
        elif own or kind in (Smoothness.SWITCH, Smoothness.ROUGH):
            found.kinks.append(node)
        else:
            return None
    return found


def _arguments(node: Node, name: str, varies: list[bool]) -> Iterator[Nonlinearity]:
    for place, (x, var) in enumerate(zip(node.inputs, node.eqn.invars, strict=True)):
        scale = _SCALES.get(name, _sigmoid(1))
        if (name, place) == ("pow", 1) or not (is_real(var) or scale is _singular_at_zero):
            scale = _entire
        if varies[place] and (name, place) != ("div", 0):
            assert isinstance(x, int)
            yield Nonlinearity(x, scale)


def is_polynomial(node: Node, varies: list[bool]) -> bool:
    if node.name == "div":
        return not varies[1]
    if node.name == "integer_pow":
        return 0 <= node.eqn.params["y"] <= _HIGHEST_POWER
    if node.name == "convert_element_type":
        return jax.dtypes.issubdtype(array_type(node.eqn.outvars[0]).dtype, jnp.inexact)
    is_plain = node.smoothness in (Smoothness.LINEAR, Smoothness.POLYNOMIAL)
    return is_plain and node.name != "stop_gradient"
