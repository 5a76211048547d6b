"""Two ways of writing a field whose singularity is in the formula, and not in the function."""

import functools
import operator
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from .graph import Atom, Constant, Node, Operand, array_type, is_real, only_reshapes
from .operations import Smoothness

Makers = Mapping[int, Node]
"""The node that computes each value."""

_Factor = tuple[Operand, jax.core.ShapedArray]
_CLAMPS = "max", "min", "clamp", "relu", "relu6", "select_n"
_DEEPEST = 8


def _maker(operand: Operand, makers: Makers) -> Node | None:
    return makers.get(operand) if isinstance(operand, int) else None


def _is_square(node: Node) -> bool:
    if node.name in ("mul", "dot_general"):
        return isinstance(node.inputs[0], int) and node.inputs[0] == node.inputs[1]
    return node.name == "square" or (node.name == "integer_pow" and node.eqn.params["y"] == 2)


def is_clamped_root(name: str, inputs: Sequence[Operand], makers: Makers) -> bool:
    """Whether this is a root of a clamped value or of a sum of squares, such as a speed."""

    def is_flat_at_zero(operand: Operand, depth: int) -> bool:
        node = _maker(operand, makers)
        if node is None or depth == _DEEPEST:
            return False
        inner = (is_flat_at_zero(x, depth + 1) for x in node.inputs)
        if node.name in _CLAMPS or _is_square(node):
            return is_real(node.eqn.outvars[0])
        if node.name in ("mul", "div"):
            return any(inner)
        return node.smoothness == Smoothness.LINEAR and all(inner)

    return name in ("sqrt", "cbrt", "pow") and is_flat_at_zero(inputs[0], 0)


def _factors(operand: Operand, var: Atom, makers: Makers, depth: int = 0) -> list[_Factor]:
    node = _maker(operand, makers)
    is_product = node and (node.name in ("mul", "neg") or only_reshapes(node))
    if node is None or not is_product or depth == _DEEPEST:
        return [(operand, array_type(var))]
    pairs = zip(node.inputs, node.eqn.invars, strict=True)
    found = [factor for x, v in pairs for factor in _factors(x, v, makers, depth + 1)]
    return found + [(Constant(-1.0), jax.typeof(-1.0))] * (node.name == "neg")


def _magnitude_of(operand: Operand, makers: Makers) -> Operand | None:
    """The real `x` that this is `abs(x)` or `sqrt(x**2)` of."""

    def reshaped(operand: Operand) -> Operand:
        node = _maker(operand, makers)
        return reshaped(node.inputs[0]) if node and only_reshapes(node) else operand

    node = _maker(operand, makers)
    if node and node.name == "sqrt":
        node = _maker(reshaped(node.inputs[0]), makers)
        node = node if node and node.name != "dot_general" and _is_square(node) else None
    elif node and node.name != "abs":
        return None
    return reshaped(node.inputs[0]) if node and is_real(node.eqn.invars[0]) else None


def quotient_as_sign(
    eqn: core.JaxprEqn, inputs: Sequence[Operand], makers: Makers
) -> tuple[core.Jaxpr, list[Operand]] | None:
    """`a * x / (b * abs(x))`, either way up, as `a / b * sign(x)`: a jaxpr and its operands."""
    result = array_type(eqn.outvars[0])
    if not is_real(eqn.outvars[0]) or result.manual_axis_type.varying:
        return None
    above, below = (_factors(x, v, makers) for x, v in zip(inputs, eqn.invars, strict=True))
    for sizes, signed in (below, above), (above, below):
        for i, (size, _) in enumerate(sizes):
            x = _magnitude_of(size, makers)
            places = [j for j, (y, _) in enumerate(signed) if isinstance(y, int) and y == x]
            if not places:
                continue
            sign, _ = signed.pop(places[0]), sizes.pop(i)

            def rewritten(*arrays: jax.Array) -> jax.Array:
                x, *rest = (y.astype(result.dtype) for y in arrays)
                x, *rest = (y.reshape(()) if y.size == 1 else y for y in (x, *rest))
                top = functools.reduce(operator.mul, rest[: len(above)], jnp.sign(x))
                whole = functools.reduce(operator.truediv, rest[len(above) :], top)
                return jnp.broadcast_to(whole, result.shape)

            operands, types = zip(sign, *above, *below, strict=True)
            like = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in types]
            return jax.make_jaxpr(rewritten)(*like).jaxpr, list(operands)
    return None
