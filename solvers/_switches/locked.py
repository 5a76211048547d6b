"""Evaluates a graph with each switch locked in a given cell."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from .graph import Constant, Node, Operand, array_type
from .rules import TableSearch
from .search import Switch, Switches, Varies, scan_counts


class Locking(NamedTuple):
    """Arrays with an entry for each entry of each switch."""

    cells: jax.Array
    seen: jax.Array | None = None
    """If given, a switch that can be moved, and whose argument is not this one, is placed anew."""
    instead: jax.Array | None = None
    """Where it is then placed, if not in the cell of its argument."""


class Reading(NamedTuple):
    """Of all the switches. The last axis has their entries, and a first one the two sides."""

    cells: jax.Array
    arguments: jax.Array
    margins: jax.Array
    """Negative once the argument has left its cell on that side."""
    neighbours: jax.Array


Lookup = Callable[[Node, Callable[[jax.Array], jax.Array], jax.Array], jax.Array]
"""`(node, read, table) -> read(table)`, which may note what is read."""


class Evaluation(NamedTuple):
    real: DTypeLike
    moves: Callable[[Switch], bool] = lambda _: False
    """Which switches `Locking.seen` applies to."""
    ignores_stops: bool = False
    """Whether `stop_gradient` is the identity, for the true speed of a margin."""
    lookup: Lookup | None = None
    """For the outermost graph."""

    def __call__(
        self,
        switches: Switches,
        inputs: Sequence[ArrayLike | None],
        locking: Locking | None,
        nodes: Sequence[Node] | None = None,
    ) -> tuple[list[jax.Array], Reading | None]:
        """The graph's outputs, or with `nodes` the reading alone. With no `locking` it is as it
        was traced."""
        graph = switches.graph
        values = dict(zip(graph.inputs, inputs, strict=True))
        readings, start = [], 0

        def value(operand: Operand) -> PyTree:
            return operand.value if isinstance(operand, Constant) else values[operand]

        for node in graph.nodes if nodes is None else nodes:
            operands, found = list(map(value, node.inputs)), switches.found.get(node)
            if found is None or locking is None:
                results = self._plain(node, operands)
            else:
                size = found.size if isinstance(found, Switch) else _size(node, found)
                own, start = _part(locking, start, size), start + size
                typed = [
                    jnp.asarray(x, array_type(v).dtype) if not isinstance(x, jax.Array) else x
                    for x, v in zip(operands, node.eqn.invars, strict=True)
                ]
                if isinstance(found, Switch):
                    results, reading = self._switch(node, found, typed, own, nodes is not None)
                else:
                    inner = self._replace(lookup=None)
                    results, reading = (inner._cond if node.name == "cond" else inner._scan)(
                        node, found, typed, own
                    )
                readings.append(reading)
            values.update(zip(node.outputs, results, strict=True))
        outputs = [] if nodes is not None else list(map(value, graph.outputs))
        return outputs, _joined(readings) if readings and None not in readings else None

    def _plain(self, node: Node, operands: list[PyTree]) -> list[jax.Array]:
        if self.ignores_stops and node.name == "stop_gradient":
            return operands
        if self.lookup is None or node.name not in LOOKUPS:
            return node.bind(operands)
        return [self.lookup(node, lambda table: node.bind([table, *operands[1:]])[0], operands[0])]

    def _switch(
        self, node: Node, switch: Switch, operands: list[jax.Array], own: Locking, reads: bool
    ) -> tuple[list[jax.Array], Reading | None]:
        rule = switch.rule
        cell, seen, instead = jax.tree.map(lambda x: x.reshape(rule.shape), own)

        def shaped(x: jax.Array, dtype: DTypeLike) -> jax.Array:
            return jnp.broadcast_to(x, rule.shape).astype(dtype)

        argument = shaped(rule.argument(*operands), self.real)
        if seen is not None and self.moves(switch):
            anew = shaped(rule.cell(*operands), cell.dtype) if instead is None else instead
            cell = jnp.where(argument != seen, anew, cell)
        pairs = zip(rule.locked(cell, *operands), node.eqn.outvars, strict=True)
        results = [_as_traced(x, array_type(var)) for x, var in pairs]
        if not reads and self.lookup is not None:
            return results, None
        ends = []
        if self.lookup is not None and isinstance(rule, TableSearch):
            ends = [self.lookup(node, functools.partial(rule.ends, cell), operands[0])]
        margins = jnp.stack([shaped(x, self.real) for x in rule.margins(cell, *operands, *ends)])
        beyond = jnp.stack([shaped(x, cell.dtype) for x in rule.neighbours(cell, *operands)])
        return results, Reading(
            cell.ravel(), argument.ravel(), margins.reshape(2, -1), beyond.reshape(2, -1)
        )

    def _cond(
        self, node: Node, bodies: Sequence[Switches], operands: list[jax.Array], own: Locking
    ) -> tuple[list[jax.Array], Reading]:
        starts = np.cumsum([0, *(body.size for body in bodies)]).tolist()
        parts = [_part(own, start, body.size) for start, body in zip(starts, bodies, strict=False)]

        def idle(cells: jax.Array) -> Reading:
            far = jnp.full((2, len(cells)), jnp.inf, self.real)
            return Reading(cells, far[0], far, jnp.stack([cells, cells]))

        def branch(taken: int, *inputs: jax.Array) -> tuple[list[jax.Array], Reading]:
            outputs, reading = self(bodies[taken], inputs, parts[taken])
            each = [
                reading if i == taken and reading else idle(p.cells) for i, p in enumerate(parts)
            ]
            typed = [
                _as_traced(x, array_type(v)) for x, v in zip(outputs, node.eqn.outvars, strict=True)
            ]
            return typed, vary(_joined(each), varying_axes(operands))

        branches = [functools.partial(branch, i) for i in range(len(bodies))]
        return jax.lax.switch(operands[0], branches, *operands[1:])

    def _scan(
        self, node: Node, bodies: Sequence[Switches], operands: list[jax.Array], own: Locking
    ) -> tuple[list[jax.Array], Reading]:
        (shared, carried), params = scan_counts(node), node.eqn.params

        def one_round(carry: list[jax.Array], given: PyTree) -> PyTree:
            outputs, reading = self(bodies[0], [*operands[:shared], *carry, *given[0]], given[1])
            return outputs[:carried], (outputs[carried:], reading)

        rows = jax.tree.map(lambda x: x.reshape(params["length"], -1), own)
        carry, (stacked, reading) = jax.lax.scan(
            one_round,
            operands[shared : shared + carried],
            (operands[shared + carried :], rows),
            reverse=params["reverse"],
        )
        flat = [jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1) for x in reading]
        return [*carry, *stacked], Reading(*flat)


LOOKUPS = "dynamic_slice", "gather", "slice"


def is_of_state(switch: Switch) -> bool:
    return switch.varies == Varies.WITH_STATE or switch.is_nested


def _as_traced(x: ArrayLike, like: jax.core.ShapedArray) -> jax.Array:
    typed = jnp.broadcast_to(jnp.asarray(x).astype(like.dtype), like.shape)
    return vary(typed, like.manual_axis_type.varying)


def _size(node: Node, bodies: Sequence[Switches]) -> int:
    return node.eqn.params.get("length", 1) * sum(body.size for body in bodies)


def _part(locking: Locking, start: int, size: int) -> Locking:
    return jax.tree.map(lambda x: x[start : start + size], locking)


def _joined(readings: Sequence[PyTree]) -> Reading:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *readings)
