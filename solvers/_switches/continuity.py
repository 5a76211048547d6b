"""Shows that a field is continuous across a switch, as it is for `where(x > 0, x, a * x)`.

The operations that follow the switch are evaluated on its threshold, once for each side, on one
number that stands for each array. A number that is not known is scattered by a hash of all that it
comes from, so two sides agree only if they are the same function. Whatever cannot be followed
counts as a jump, which costs time and no accuracy.
"""

import math
import zlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import numpy as np

from .graph import Constant, Graph, Node, Operand, only_reshapes

_ANALYTIC: dict[str, Callable[..., float]] = {
    **{name: getattr(np, name) for name in "exp expm1 log log1p sqrt tanh sin cos square".split()},  # noqa: SIM905
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
}
_PIECEWISE: dict[str, Callable[..., float]] = {
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "gt": np.greater,
    "not": np.logical_not,
    "and": np.logical_and,
    "or": np.logical_or,
}
_FURTHEST = 64


class _Number(NamedTuple):
    value: float
    known: bool


def _scattered(*origin: Hashable) -> _Number:
    return _Number(0.5 + zlib.crc32(repr(origin).encode()) / 2**32, False)


def _constant(operand: Constant) -> _Number:
    value = operand.value
    if np.size(value) == 1 and getattr(jax.typeof(value).dtype, "kind", "") in tuple("biuf"):
        return _Number(float(np.asarray(value).item()), True)
    return _scattered(id(operand.value))


def _is_elementwise(node: Node) -> bool:
    return only_reshapes(node) or node.name in (*_ANALYTIC, *_PIECEWISE, "select_n", "integer_pow")


def _evaluate(node: Node, given: list[_Number]) -> _Number:
    name, values = node.name, [np.float64(x.value) for x in given]
    known = all(x.known for x in given)
    if only_reshapes(node):
        return given[0]
    if name == "select_n" and (given[0].known or len(set(given[1:])) == 1):
        return given[1 + int(values[0]) * given[0].known]
    if name == "mul" and _Number(0.0, True) in given and np.isfinite(values).all():
        return _Number(0.0, True)
    if name == "sub" and given[0] == given[1]:
        return _Number(0.0, True)
    if name == "integer_pow":
        return _Number(float(values[0] ** node.eqn.params["y"]), known)
    if name in _ANALYTIC or (name in _PIECEWISE and known):
        return _Number(float((_ANALYTIC | _PIECEWISE)[name](*values)), known)
    return _scattered(name, *(x.value for x in given))


class Continuity:
    """Answers for the switches of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.maker = {number: node for node in graph.nodes for number in node.outputs}

    def _name(self, operand: Operand) -> Hashable:
        return operand if isinstance(operand, int) else _constant(operand)

    def across(self, switch: Node) -> bool:
        """`switch` is a comparison or a `sign`."""
        with np.errstate(all="ignore"):
            return self._across(switch)

    def _across(self, switch: Node) -> bool:
        fixed: dict[Hashable, _Number] = {}

        def on_threshold(operand: Operand, depth: int = 0) -> _Number:
            if isinstance(operand, Constant):
                return _constant(operand)
            name, node = operand, self.maker.get(operand)
            if name not in fixed:
                if node is None or depth > _FURTHEST or not _is_elementwise(node):
                    fixed[name] = _scattered(name)
                else:
                    fixed[name] = _evaluate(node, [on_threshold(x, depth + 1) for x in node.inputs])
            return fixed[name]

        moving, level = (*switch.inputs, Constant(0.0))[:2]
        if isinstance(moving, Constant):
            moving, level = level, moving
        fixed[self._name(moving)] = on_threshold(level)
        sides = _Number(-float(switch.name == "sign"), True), _Number(1.0, True)
        differing: dict[int, tuple[_Number, _Number]] = {}
        for node in self.graph.nodes:
            if node is switch:
                differing[node.outputs[0]] = sides
            elif differing.keys() & node.sources:
                if not _is_elementwise(node):
                    return False
                pairs = [
                    differing[x]
                    if isinstance(x, int) and x in differing
                    else (on_threshold(x),) * 2
                    for x in node.inputs
                ]
                low, high = (_evaluate(node, [pair[side] for pair in pairs]) for side in (0, 1))
                if math.isfinite(low.value) and math.isclose(low.value, high.value, rel_tol=1e-14):
                    fixed[self._name(node.outputs[0])] = low._replace(
                        known=low.known and high.known
                    )
                else:
                    differing[node.outputs[0]] = low, high
        return not any(isinstance(x, int) and x in differing for x in self.graph.outputs)
