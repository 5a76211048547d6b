"""What is known of a field apart from its numbers. It is worked out once for equal fields."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.jaxpr_key import ComparableJaxpr

from .flatten import flatten, function_of_jax, has_custom_rule
from .graph import Atom, Graph, Node, array_type
from .nonlinearities import Nonlinearities, find_nonlinearities, is_polynomial
from .pulses import ENTIRE, Arguments, StateArguments, in_network
from .search import Dependence, Switch, Switches, Varies, is_opaque, search
from .tables import find_tables, read_shape

_HARMLESS = "sin", "cos", "stop_gradient", "not", "and", "or"


class Rough(NamedTuple):
    """An operation that may make the field jump, or change steeply."""

    of_state: bool
    in_network: bool
    is_entire: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """Its graph's inputs are the parameters, the tables, the time and the state."""

    traced: ComparableJaxpr
    switches: Switches
    lookups: tuple[Sequence[Node], ...] = ()
    """For each table."""
    finds_switches: bool = True

    @functools.cached_property
    def time_functions(self) -> Arguments:
        searched = self.switches if self.finds_switches else _search(self.switches.graph, False)
        return Arguments(searched)

    @functools.cached_property
    def state_functions(self) -> Arguments | None:
        found = self.finds_switches and StateArguments(self.switches)
        return found if found and found.found else None

    @property
    def may_have_pulse(self) -> bool:
        """Waves alone make none, but their crests do through a steep function of the state."""
        steep = self.state_functions.found if self.state_functions else ()
        is_driven = any(self.switches.of(x).on_curve for node in steep for x in node.inputs)
        return any(is_driven or x.name not in ("sin", "cos") for x in self.time_functions.found)

    @property
    def reads_time(self) -> bool:
        graph = self.switches.graph.pruned()
        used = {*graph.outputs, *(number for node in graph.nodes for number in node.sources)}
        return graph.inputs[-2] in used

    @functools.cached_property
    def of_time(self) -> list[Node]:
        """The nodes that have a derivative in the time, with those in their bodies."""
        graph, found = self.switches.graph, []
        timed = {graph.inputs[-2]}
        for node in graph.nodes:
            if timed.intersection(node.sources) and node.name != "stop_gradient":
                pairs = zip(node.outputs, node.eqn.outvars, strict=True)
                timed.update(n for n, var in pairs if _is_inexact(var))
                bodies = () if has_custom_rule(node.eqn) else node.bodies
                found += [node, *(inner for body in bodies for inner in body.walk())]
        return found

    @functools.cached_property
    def lacks_time_derivative(self) -> bool:
        """As where the time is passed to a callback or a `while_loop`."""
        return any(_lacks_derivative(node, self.switches) for node in self.of_time)

    @functools.cached_property
    def rough(self) -> list[Rough]:
        """All but polynomials, sines and locked switches, which can hide no jump."""
        found = []
        for node in self.switches.graph.nodes if self.finds_switches else ():
            given = list(map(self.switches.of, node.inputs))
            moving = [x.varies >= Varies.AFFINELY for x in given]
            is_locked = isinstance(self.switches.found.get(node), Switch)
            is_plain = is_locked or node.name in _HARMLESS or is_polynomial(node, moving)
            if any(moving) and not is_plain:
                of_state = any(x.varies == Varies.WITH_STATE for x in given)
                found.append(Rough(of_state, in_network(node, given), node.name in ENTIRE))
        return found

    @functools.cached_property
    def may_differ(self) -> bool:
        """Whether its derivative may be meant to differ from the true one."""
        return self.lacks_time_derivative or any(
            node.name == "stop_gradient"
            or is_opaque(node)
            or (has_custom_rule(node.eqn) and not function_of_jax(node.eqn)[0])
            for node in self.switches.graph.walk()
        )

    @functools.cached_property
    def dtypes(self) -> set[np.dtype]:
        """The inexact ones that it computes in."""
        nodes = self.switches.graph.walk()
        values = (var for node in nodes for var in (*node.eqn.invars, *node.eqn.outvars))
        return {array_type(var).dtype for var in values if _is_inexact(var)}

    @functools.cached_property
    def deciding(self) -> tuple[Node, ...]:
        """The nodes that the margins need."""
        return self.switches.graph.needed_for(n.outputs[0] for n in self.switches.found)

    @functools.cached_property
    def nonlinearities(self) -> Nonlinearities | None:
        """`None` unless the field is known to be continuous."""
        found = None if self.switches.size else find_nonlinearities(self.switches.graph)
        return found if found and (self.finds_switches or not found.kinks) else None

    @functools.cached_property
    def has_network_kinks(self) -> bool:
        nodes = self.nonlinearities.kinks if self.nonlinearities else []
        return any(in_network(x, list(map(self.switches.of, x.inputs))) for x in nodes)

    @functools.cached_property
    def places(self) -> dict[Node, tuple[int, int]]:
        """Each lookup's table, and its start among that table's offsets."""
        places = {}
        for table, nodes in enumerate(self.lookups):
            start = 0
            for node in nodes:
                places[node], start = (table, start), start + math.prod(read_shape(node))
        return places


def _is_inexact(var: Atom) -> bool:
    return jax.dtypes.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact)


def _lacks_derivative(node: Node, switches: Switches) -> bool:
    if node.name in ("while", "pure_callback", "io_callback", "ffi_call"):
        return True
    # What reads the state has a derivative, or the field would have none.
    given = (switches.dependence.get(number, Dependence()) for number in node.sources)
    return is_opaque(node) and all(x.varies < Varies.WITH_STATE for x in given)


def _search(graph: Graph, kinks: bool) -> Switches:
    fixed = [Dependence()] * (len(graph.inputs) - 2)
    return search(
        graph, [*fixed, Dependence(Varies.AFFINELY), Dependence(Varies.WITH_STATE)], kinks
    )


@functools.lru_cache(maxsize=64)
def analysed(traced: ComparableJaxpr, finds_switches: bool) -> tuple[Graph, Structure]:
    """Cached, so that equal fields have one structure, and share their compiled solves."""
    whole = flatten(traced.jaxpr)
    if not finds_switches:
        return whole, Structure(traced, Switches(whole, {}, {}, False), (), False)
    switches = _search(whole, kinks=False)
    tables = find_tables(switches) if switches.size else {}
    # A table that is a parameter already takes its place, and leaves a number that nothing reads.
    parameters = [-1 - number if number in tables else number for number in whole.inputs[:-2]]
    graph = whole._replace(inputs=(*parameters, *tables, *whole.inputs[-2:])).pruned()
    return whole, Structure(
        traced, dataclasses.replace(switches, graph=graph), tuple(tables.values())
    )


@functools.lru_cache(maxsize=64)
def with_kinks(structure: Structure) -> Structure:
    if not structure.finds_switches:
        return structure
    switches = _search(structure.switches.graph, kinks=True)
    return dataclasses.replace(structure, switches=switches)
