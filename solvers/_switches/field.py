"""A traced field, which can be evaluated with its switches locked."""

import functools
import math
from collections.abc import Callable
from typing import Literal, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.closures import Hoisted
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from .._algebra.constraints import Constraints, Verdict, solve_constraints, tied
from .._lax.reductions import every, rms
from .graph import Node, array_type
from .locked import Evaluation, Locking, Lookup, Reading, is_of_state
from .search import Switch, Switches
from .structure import Structure, analysed, with_kinks
from .tables import read_shape

Offsets = tuple[jax.Array, ...]
"""Zeros that are added to what is read from each table, and so get those entries' cotangent."""

Cells = jax.Array | None
"""The cell that each switch is locked in. With `None`, the field is as the user wrote it."""

_ARGUMENT_CHANGE = 16
"""A nonlinear function's argument may move in a step by this times the fifth root of `rtol`."""

Moving = Literal["none", "nested", "state", "all"]
_MOVES: dict[Moving, Callable[[Switch], bool]] = {
    "none": lambda _: False,
    "nested": lambda switch: switch.is_nested,
    "state": is_of_state,
    "all": lambda _: True,
}


class Slope(Protocol):
    """A field, or that of the state and its tangents together."""

    def __call__(
        self, t: jax.Array, y: jax.Array, cells: Cells = None, offsets: Offsets | None = None
    ) -> jax.Array: ...

    @property
    def primal(self) -> "Field": ...

    @property
    def constraints(self) -> Constraints | None: ...

    def consistent(self, t: jax.Array, y: jax.Array, cells: Cells) -> tuple[jax.Array, Verdict]:
        """`y`, with its algebraic entries solved for."""


class Field(eqx.Module):
    """`(t, y, cells) -> y'`. Its other methods take a state with or without its tangents."""

    parameters: tuple[jax.Array | None, ...]
    tables: tuple[jax.Array, ...]
    structure: Structure = eqx.field(static=True)
    constraints: Constraints | None = eqx.field(default=None, static=True)
    """In their rows it gives a residual, and no slope."""

    @classmethod
    def of(
        cls, fn: Hoisted, finds_switches: bool, constraints: Constraints | None = None
    ) -> "Field":
        whole, structure = analysed(fn.traced, finds_switches)
        if not structure.lookups:
            return cls(fn.captured, (), structure, constraints)
        # Tables that the field computes from its parameters are computed once, here.
        graph, count = structure.switches.graph, len(fn.captured)
        making = whole._replace(outputs=graph.inputs[count:-2])
        making = making._replace(nodes=making.needed_for(graph.inputs[count:-2]))
        tables, _ = Evaluation(float)(
            Switches(making, {}, {}, False), [*fn.captured, None, None], None
        )
        used = {number for node in graph.nodes for number in node.sources} | set(graph.outputs)
        parameters = [
            x if n in used else None for x, n in zip(fn.captured, graph.inputs, strict=False)
        ]
        return cls(tuple(parameters), tuple(map(jnp.asarray, tables)), structure, constraints)

    def with_kinks(self) -> "Field":
        """This field, locking also the switches that only second derivatives feel."""
        return Field(self.parameters, self.tables, with_kinks(self.structure), self.constraints)

    @property
    def primal(self) -> "Field":
        return self

    @property
    def size(self) -> int:
        return array_type(self.structure.traced.jaxpr.invars[-1]).size

    @property
    def switches(self) -> Switches:
        return self.structure.switches

    @property
    def is_smooth(self) -> bool:
        """Whether it surely has no switch and no kink."""
        found = self.structure.nonlinearities
        return found is not None and not found.kinks

    def turns_sharply(self, ts: jax.Array, ys: jax.Array, rtol: jax.Array) -> jax.Array:
        """Whether a step between two points is too long for a nonlinear function of the field.
        An error estimate can see under a hundredth of a feature that no step was shortened for."""
        assert self.structure.nonlinearities is not None
        found, graph = self.structure.nonlinearities.smooth, self.switches.graph
        part = graph._replace(outputs=tuple(one.argument for one in found)).pruned()

        def arguments(t: jax.Array, y: jax.Array) -> list[jax.Array]:
            values, _ = Evaluation(t.dtype)(Switches(part, {}, {}, False), self._inputs(t, y), None)
            return [one.scale(x) for one, x in zip(found, values, strict=True) if x.size]

        # A high power, as the error has, but a mean, since a layer's units share one tolerance.
        changes = (rms(jnp.abs(x[1] - x[0]) ** 2) for x in jax.vmap(arguments)(ts, ys))
        return ~every([True, *(x <= (_ARGUMENT_CHANGE * rtol**0.2) ** 2 for x in changes)])

    def time_measures(self, t: jax.Array) -> list[jax.Array]:
        """The arguments of its nonlinear functions of time alone, each on that function's scale."""
        return self.structure.time_functions([*self.parameters, *self.tables, t, None])[1]

    def state_measures(self, t: jax.Array, y: jax.Array) -> list[jax.Array]:
        """Likewise for its functions of the state that can make a bump."""
        functions = self.structure.state_functions
        return functions(self._inputs(t, y[: self.size]))[1] if functions else []

    @property
    def eps(self) -> float:
        """The precision of the coarsest numbers that it computes."""
        return max((float(jnp.finfo(dtype).eps) for dtype in self.structure.dtypes), default=0)

    @property
    def uses_float16(self) -> bool:
        return np.dtype(np.float16) in self.structure.dtypes

    @property
    def largest_array(self) -> int:
        """The size of the largest that an evaluation computes."""
        results = (var for node in self.switches.graph.nodes for var in node.eqn.outvars)
        return max((array_type(var).size for var in results), default=0)

    def __call__(
        self, t: jax.Array, y: jax.Array, cells: Cells = None, offsets: Offsets | None = None
    ) -> jax.Array:
        if not (self.switches.size or self.switches.graph.is_rewritten):
            return jax.core.eval_jaxpr(self.structure.traced.jaxpr, self.parameters, t, y)[0]
        return _evaluate(self, t, y, cells, offsets)

    def consistent(self, t: jax.Array, y: jax.Array, cells: Cells) -> tuple[jax.Array, Verdict]:
        assert self.constraints is not None
        found, verdict = solve_constraints(self, t, y, cells)
        return tied(self, t, jnp.where(self.constraints.algebraic, found, y), cells), verdict

    def read(
        self, t: jax.Array, y: jax.Array, locking: Locking, moving: Moving = "none"
    ) -> Reading:
        return _read(self, (t, y[: self.size]), locking, moving, None, True)

    def margins(
        self, t: jax.Array, y: jax.Array, cells: jax.Array, offsets: Offsets | None
    ) -> jax.Array:
        """With the derivative that the user's `stop_gradient` leaves them."""
        return _read(self, (t, y), Locking(cells), "none", offsets, False).margins

    def place(self, t: jax.Array, y: jax.Array) -> jax.Array:
        """The cell of each switch."""
        blank = jnp.zeros(self.switches.size, int), jnp.full(self.switches.size, jnp.nan, t.dtype)
        return self.read(t, y, Locking(*vary(blank, varying_axes(y))), "all").cells

    def moves_with(self, trained: "Field") -> bool:
        """Whether a switch that the field jumps across can move as the trained leaves do."""
        traits, graph = self.switches.traits, self.switches.graph
        flags = zip(graph.inputs, (*trained.parameters, *trained.tables), strict=False)
        moving = {number for number, flag in flags if flag}
        deciding = self.switches.graph.needed_for(
            n for node in self.switches.found for n in node.sources
        )
        sources = {number for node in (*deciding, *self.switches.found) for number in node.sources}
        return bool((~traits.is_kink & (traits.of_state | bool(moving & sources))).any())

    def blank_offsets(self) -> Offsets:
        sizes = [
            sum(math.prod(read_shape(node)) for node in nodes) for nodes in self.structure.lookups
        ]
        zeros = [
            jnp.zeros(size, table.dtype) for size, table in zip(sizes, self.tables, strict=True)
        ]
        return vary(tuple(zeros), varying_axes(self.tables))

    def entries_read(self, t: jax.Array, y: jax.Array, cells: jax.Array) -> Offsets:
        """Where each offset lies in its flattened table."""
        found: dict[Node, jax.Array] = {}

        def note(node: Node, read: Callable[[jax.Array], jax.Array], table: jax.Array) -> jax.Array:
            if node in self.structure.places:
                places = jnp.arange(table.size, dtype=jnp.int32).reshape(table.shape)
                found[node] = read(vary(places, varying_axes(table))).ravel()
            return read(table)

        inputs, nodes = self._inputs(t, y), self.switches.graph.nodes
        Evaluation(t.dtype, lookup=note, reads=True)(self.switches, inputs, Locking(cells), nodes)
        return tuple(jnp.concatenate([found[n] for n in nodes]) for nodes in self.structure.lookups)

    def _inputs(self, t: jax.Array, y: jax.Array) -> list[jax.Array | None]:
        return [*self.parameters, *self.tables, t, y]

    def _lookup(self, offsets: Offsets | None) -> Lookup:
        def lookup(
            node: Node, read: Callable[[jax.Array], jax.Array], table: jax.Array
        ) -> jax.Array:
            entries = read(table)
            if offsets is None or node not in self.structure.places:
                return entries
            which, start = self.structure.places[node]
            return entries + offsets[which][start : start + entries.size].reshape(entries.shape)

        return lookup


# These two are jitted so that their many uses share a few traces.
@jax.jit
def _evaluate(
    field: Field, t: jax.Array, y: jax.Array, cells: Cells, offsets: Offsets | None
) -> jax.Array:
    evaluate = Evaluation(t.dtype, lookup=field._lookup(offsets))
    locking = None if cells is None else Locking(cells)
    return evaluate(field.switches, field._inputs(t, y), locking)[0][0]


@functools.partial(jax.jit, static_argnums=(3, 5))
def _read(
    field: Field, at: PyTree, locking: Locking, moving: Moving, offsets: PyTree, ignores_stops: bool
) -> PyTree:
    evaluate = Evaluation(at[0].dtype, _MOVES[moving], ignores_stops, field._lookup(offsets), True)
    return evaluate(field.switches, field._inputs(*at), locking, field.structure.deciding)[1]
