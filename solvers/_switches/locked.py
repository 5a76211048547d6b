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

from .graph import Constant, Node, Operand, array_type, is_real
from .rules import Kink, TableSearch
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
    reads: bool = False
    """Whether only the margins are wanted."""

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
                    results, reading = self._switch(node, found, typed, own)
                else:
                    inner = self._replace(lookup=None)
                    through = {"cond": inner._cond, "scan": inner._scan}.get(node.name, inner._call)
                    results, reading = through(node, found, typed, own)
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
        self, node: Node, switch: Switch, operands: list[jax.Array], own: Locking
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
        if isinstance(rule, Kink) and not self.reads:
            # On the kink itself, the derivative stays the one that JAX has chosen.
            results = [jnp.where(argument == 0, node.bind(operands)[0], results[0])]
        if not self.reads and self.lookup is not None:
            return results, None
        ends = []
        if self.lookup is not None and isinstance(rule, TableSearch):
            ends = [self.lookup(node, functools.partial(rule.ends, cell), operands[0])]
        margins = jnp.stack([shaped(x, self.real) for x in rule.margins(cell, *operands, *ends)])
        if self.ignores_stops and not rule.is_continuous:
            # An argument that stops on the threshold has left the cell, if the operation says so.
            left = (shaped(rule.cell(*operands), cell.dtype) != cell)[None]
            left &= (margins == jnp.min(margins, 0)[None]) & (margins >= 0) & (margins < jnp.inf)
            below = margins - jax.lax.stop_gradient(margins) - jnp.finfo(margins.dtype).tiny
            margins = jnp.where(left, below, margins)
        beyond = jnp.stack([shaped(x, cell.dtype) for x in rule.neighbours(cell, *operands)])
        return results, Reading(
            cell.ravel(), argument.ravel(), margins.reshape(2, -1), beyond.reshape(2, -1)
        )

    def _call(
        self, node: Node, bodies: Sequence[Switches], operands: list[jax.Array], own: Locking
    ) -> tuple[list[jax.Array], Reading | None]:
        """A function with the user's own rule has the values of its locked body, and that rule's
        derivative. Its switches get boundary terms only if the rule is the body's own derivative,
        since one that differs, such as a straight-through estimator, is meant to replace them."""
        if self.ignores_stops:
            return self(bodies[0], operands, own)
        stop, given = jax.lax.stop_gradient, operands
        if self.reads:
            is_true = self._has_true_rule(node, bodies[0], stop(operands))
            given = [jnp.where(is_true, x, stop(x)) if _is_float(x) else x for x in operands]
        outputs, reading = self(bodies[0], given, own)
        pairs = zip(stop(outputs), node.bind(operands), strict=True)
        return [x + (y - stop(y)) if _is_float(y) else x for x, y in pairs], reading

    def _has_true_rule(self, node: Node, body: Switches, operands: list[jax.Array]) -> jax.Array:
        first = node.eqn.params.get("num_consts", 0)
        places = [i for i, var in enumerate(node.eqn.invars) if i >= first and is_real(var)]

        # On its threshold, the derivative of x / abs(x) is rounding noise.
        aside = body.graph.is_rewritten / 16

        def gradient(fn: Callable[[list[jax.Array]], list[jax.Array]]) -> list[jax.Array]:
            def total(moving: dict[int, jax.Array]) -> jax.Array:
                results = fn([moving.get(i, x) for i, x in enumerate(operands)])
                return sum(
                    (jnp.sum(x).astype(float) for x in results if _is_float(x)), jnp.zeros(())
                )

            return jax.tree.leaves(jax.grad(total)({i: operands[i] + aside for i in places}))

        pairs = zip(gradient(node.bind), gradient(lambda x: self(body, x, None)[0]), strict=True)
        return jnp.all(
            jnp.array([jnp.allclose(*x, rtol=1e-3, atol=1e-3 * aside) for x in pairs], bool)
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


def _is_float(x: ArrayLike) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, jnp.floating)


def _as_traced(x: ArrayLike, like: jax.core.ShapedArray) -> jax.Array:
    typed = jnp.broadcast_to(jnp.asarray(x).astype(like.dtype), like.shape)
    return vary(typed, like.manual_axis_type.varying)


def _size(node: Node, bodies: Sequence[Switches]) -> int:
    return node.eqn.params.get("length", 1) * sum(body.size for body in bodies)


def _part(locking: Locking, start: int, size: int) -> Locking:
    return jax.tree.map(lambda x: x[start : start + size], locking)


def _joined(readings: Sequence[PyTree]) -> Reading:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *readings)
