"""A traced field, which can be evaluated with its switches locked."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._tracing.closures import Hoisted
from adjoint._tracing.jaxpr_key import ComparableJaxpr
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from .graph import Graph, Node, array_type, flatten
from .locked import Evaluation, Locking, Lookup, Reading, is_of_state
from .nonlinearities import Nonlinearity, find_nonlinearities
from .search import Dependence, Switch, Switches, Varies, search
from .tables import find_tables, read_shape

Offsets = tuple[jax.Array, ...]
"""Zeros that are added to what is read from each table, and so get those entries' cotangent."""

Cells = jax.Array | None
"""The cell that each switch is locked in. With `None`, the field is as the user wrote it."""

Moving = Literal["none", "nested", "state", "all"]
_MOVES: dict[Moving, Callable[[Switch], bool]] = {
    "none": lambda _: False,
    "nested": lambda switch: switch.is_nested,
    "state": is_of_state,
    "all": lambda _: True,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """What is known of a field apart from its numbers. Its graph's inputs are the parameters, the
    tables, the time and the state."""

    traced: ComparableJaxpr
    switches: Switches
    lookups: tuple[Sequence[Node], ...] = ()
    """For each table."""

    @functools.cached_property
    def deciding(self) -> tuple[Node, ...]:
        """The nodes that the margins need."""
        return self.switches.graph.needed_for(n.outputs[0] for n in self.switches.found)

    @functools.cached_property
    def nonlinearities(self) -> list[Nonlinearity] | None:
        return None if self.switches.size else find_nonlinearities(self.switches.graph)

    @functools.cached_property
    def places(self) -> dict[Node, tuple[int, int]]:
        """Each lookup's table, and its start among that table's offsets."""
        places = {}
        for table, nodes in enumerate(self.lookups):
            start = 0
            for node in nodes:
                places[node], start = (table, start), start + math.prod(read_shape(node))
        return places


class Slope(Protocol):
    """A field, or that of the state and its tangents together."""

    def __call__(
        self, t: jax.Array, y: jax.Array, cells: Cells = None, offsets: Offsets | None = None
    ) -> jax.Array: ...

    @property
    def primal(self) -> "Field": ...


class Field(eqx.Module):
    """`(t, y, cells) -> y'`. Its other methods take a state with or without its tangents."""

    parameters: tuple[jax.Array | None, ...]
    tables: tuple[jax.Array, ...]
    structure: Structure = eqx.field(static=True)

    @classmethod
    def of(cls, fn: Hoisted, finds_switches: bool) -> "Field":
        whole, structure = _analysed(fn.traced, finds_switches)
        if not structure.lookups:
            return cls(fn.captured, (), structure)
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
        return cls(tuple(parameters), tuple(map(jnp.asarray, tables)), structure)

    def with_kinks(self) -> "Field":
        """This field, locking also the switches that only second derivatives feel."""
        return Field(self.parameters, self.tables, _with_kinks(self.structure))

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
        return self.structure.nonlinearities is not None

    def nonlinear_arguments(self, t: jax.Array, y: jax.Array) -> list[jax.Array]:
        """The argument of each nonlinear function of a smooth field, on that function's scale."""
        found, graph = self.structure.nonlinearities or [], self.switches.graph
        part = graph._replace(outputs=tuple(one.argument for one in found)).pruned()
        values, _ = Evaluation(t.dtype)(Switches(part, {}, {}, False), self._inputs(t, y), None)
        return [one.scale(x) for one, x in zip(found, values, strict=True) if x.size]

    @property
    def uses_float16(self) -> bool:
        nodes = self.switches.graph.nodes
        values = (var for node in nodes for var in (*node.eqn.invars, *node.eqn.outvars))
        return any(getattr(var.aval, "dtype", None) == jnp.float16 for var in values)

    @property
    def largest_array(self) -> int:
        """The size of the largest that an evaluation computes."""
        results = (var for node in self.switches.graph.nodes for var in node.eqn.outvars)
        return max((array_type(var).size for var in results), default=0)

    def __call__(
        self, t: jax.Array, y: jax.Array, cells: Cells = None, offsets: Offsets | None = None
    ) -> jax.Array:
        if not self.switches.size:
            return jax.core.eval_jaxpr(self.structure.traced.jaxpr, self.parameters, t, y)[0]
        return _evaluate(self, t, y, cells, offsets)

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
        Evaluation(t.dtype, lookup=note)(self.switches, inputs, Locking(cells), nodes)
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
    evaluate = Evaluation(at[0].dtype, _MOVES[moving], ignores_stops, field._lookup(offsets))
    return evaluate(field.switches, field._inputs(*at), locking, field.structure.deciding)[1]


def _search(graph: Graph, kinks: bool) -> Switches:
    fixed = [Dependence()] * (len(graph.inputs) - 2)
    return search(
        graph, [*fixed, Dependence(Varies.AFFINELY), Dependence(Varies.WITH_STATE)], kinks
    )


@functools.lru_cache(maxsize=64)
def _analysed(traced: ComparableJaxpr, finds_switches: bool) -> tuple[Graph, Structure]:
    """Cached, so that equal fields have one structure, and share their compiled solves."""
    whole = flatten(traced.jaxpr)
    if not finds_switches:
        return whole, Structure(traced, Switches(whole, {}, {}, False))
    switches = _search(whole, kinks=False)
    tables = find_tables(switches) if switches.size else {}
    # A table that is a parameter already takes its place, and leaves a number that nothing reads.
    parameters = [-1 - number if number in tables else number for number in whole.inputs[:-2]]
    graph = whole._replace(inputs=(*parameters, *tables, *whole.inputs[-2:])).pruned()
    return whole, Structure(
        traced, dataclasses.replace(switches, graph=graph), tuple(tables.values())
    )


@functools.lru_cache(maxsize=64)
def _with_kinks(structure: Structure) -> Structure:
    if not structure.switches.dependence:
        return structure
    switches = _search(structure.switches.graph, kinks=True)
    return dataclasses.replace(structure, switches=switches)
