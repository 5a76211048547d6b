"""A field as a list of operations, in which a switch and its uses lie side by side."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import ArrayLike

from .operations import Smoothness, smoothness_of

Atom = core.Var | core.Literal


class Constant(NamedTuple):
    value: ArrayLike


Operand = int | Constant
"""A constant, or the number of a value in its graph."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    eqn: core.JaxprEqn
    name: str
    """That of its primitive, or of the function of JAX's own that it calls."""
    inputs: tuple[Operand, ...]
    outputs: tuple[int, ...]
    bodies: tuple["Graph", ...]
    """The branches of a `cond`, or the body of a loop or of a function with the user's own rule."""
    inside: str
    """The continuous function of JAX's own that it is a part of, if any."""
    is_clamped_root: bool = False
    """Whether it is a root of something that is flat wherever it is zero, as `maximum(x, 0)` is.
    Its slope there is zero, where the chain rule would give zero times infinity."""

    @property
    def smoothness(self) -> Smoothness:
        return smoothness_of(self.eqn.primitive.name)

    @property
    def sources(self) -> list[int]:
        return numbers(self.inputs)

    def bind(self, operands: Sequence[ArrayLike]) -> list[jax.Array]:
        """The equation as it was traced."""
        if not self.is_clamped_root:
            return self._bind(operands)
        x, *rest = map(jnp.asarray, operands)
        (at_zero,) = jax.lax.stop_gradient(self._bind([jnp.zeros_like(x), *rest]))
        (result,) = self._bind([jnp.where(x == 0, jnp.ones_like(x), x), *rest])
        return [jnp.where(jnp.broadcast_to(x == 0, result.shape), at_zero, result)]

    def _bind(self, operands: Sequence[ArrayLike]) -> list[jax.Array]:
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(self.eqn.params))
        return result if primitive.multiple_results else [result]


class Graph(NamedTuple):
    inputs: tuple[int, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Operand, ...]
    is_rewritten: bool = False
    """Whether it is better behaved than its jaxpr at some singular point."""

    def needed_for(self, values: Iterable[int], effects: bool = False) -> tuple[Node, ...]:
        """The nodes that the values depend on, short of the graph's inputs."""
        live, kept = set(values), []
        for node in reversed(self.nodes):
            wanted = live.intersection(node.outputs).difference(self.inputs)
            if wanted or (effects and node.eqn.effects):
                kept.append(node)
                live.update(node.sources)
        return tuple(reversed(kept))

    def walk(self) -> Iterator[Node]:
        """All its nodes, at any depth."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def pruned(self) -> "Graph":
        return self._replace(nodes=self.needed_for(numbers(self.outputs), effects=True))


def numbers(operands: Iterable[Operand]) -> list[int]:
    return [operand for operand in operands if isinstance(operand, int)]


def array_type(var: Atom) -> jax.core.ShapedArray:
    assert isinstance(var.aval, jax.core.ShapedArray)
    return var.aval


def is_real(var: Atom) -> bool:
    return jax.dtypes.issubdtype(array_type(var).dtype, jnp.floating)


def only_reshapes(node: Node) -> bool:
    """Whether each entry of its result is its operand's one entry, or that in the same place."""
    if node.smoothness != Smoothness.LINEAR or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    before, after = node.eqn.invars[0], node.eqn.outvars[0]
    keeps = node.name in ("convert_element_type", "copy", "pvary") or (
        array_type(before).size == 1 and node.name not in ("neg", "imag", "stop_gradient")
    )
    return keeps and (is_real(after) or not is_real(before))
