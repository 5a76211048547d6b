"""Finds the switches of a graph, and how each depends on the time and the state."""

import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .continuity import Continuity
from .graph import Atom, Constant, Graph, Node, Operand, array_type, numbers
from .rules import Comparison, Rule, Sign, TableSearch, rule_of, turn_of


class Varies(enum.IntEnum):
    """How a value varies while every switch is locked."""

    NEVER = 0
    BY_PIECE = 1
    AFFINELY = 2
    WITH_TIME = 3
    WITH_STATE = 4


class Dependence(NamedTuple):
    varies: Varies = Varies.NEVER
    on_switch: bool = False
    on_layer: bool = False
    """Whether it has been through a product of matrices, as in a network."""


def _joined(parts: Sequence[Dependence]) -> Dependence:
    return Dependence(*map(max, zip(Dependence(), *parts, strict=True))) if parts else Dependence()


class Switch(NamedTuple):
    rule: Rule
    varies: Varies
    is_nested: bool
    """Whether its argument can jump when another switch moves."""

    @property
    def size(self) -> int:
        return math.prod(self.rule.shape)


class Traits(NamedTuple):
    """For each entry of each switch, in the order of evaluation."""

    predicted: np.ndarray
    """Whether its margins are affine in time, so that its crossings are known without a step."""
    of_state: np.ndarray
    is_kink: np.ndarray

    @property
    def jumps_with_state(self) -> np.ndarray:
        return self.of_state & ~self.is_kink


@dataclasses.dataclass(frozen=True, eq=False)
class Switches:
    graph: Graph
    found: dict[Node, "Switch | tuple[Switches, ...]"]
    """A `cond` or a `scan` has those of its bodies."""
    dependence: dict[int, Dependence]
    hidden: bool
    """Whether one lies in a `while_loop`, where it cannot be locked."""

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "found", {n: self.found[n] for n in self.graph.nodes if n in self.found}
        )

    @functools.cached_property
    def traits(self) -> Traits:
        parts = [np.zeros((3, 0), bool)]
        for node, one in self.found.items():
            if isinstance(one, Switch):
                predicted = one.varies == Varies.AFFINELY and one.rule.is_affine
                own = predicted, one.varies == Varies.WITH_STATE, one.rule.is_continuous
                parts.append(np.repeat(np.array(own)[:, None], one.size, axis=1))
            else:
                rounds = node.eqn.params.get("length", 1)
                parts += [np.tile(np.stack(body.traits), rounds) for body in one]
        return Traits(*np.concatenate(parts, axis=1))

    @property
    def size(self) -> int:
        return len(self.traits.predicted)

    @functools.cached_property
    def are_nested(self) -> bool:
        return any(not isinstance(one, Switch) or one.is_nested for one in self.found.values())

    def of(self, operand: Operand) -> Dependence:
        return self.dependence[operand] if isinstance(operand, int) else Dependence()


_LINEAR = """
    add add_any sub neg convert_element_type broadcast_in_dim reshape slice squeeze concatenate
    stack unstack split transpose reduce_sum cumsum rev pad stop_gradient copy pvary
"""
_DIVIDING = "rem", "remainder", "floor_divide", "divmod"
_CHOOSING = "select_n", "dynamic_slice", "dynamic_update_slice", "gather"


def _is_affine(node: Node, given: Sequence[Dependence]) -> bool:
    moving = [x.varies >= Varies.AFFINELY for x in given]
    if node.name in ("mul", "dot_general"):
        return not all(moving)
    if node.name in ("div", *_DIVIDING):
        return not moving[1]
    dtypes = [array_type(var).dtype for var in (*node.eqn.invars, *node.eqn.outvars)]
    real = [jax.dtypes.issubdtype(dtype, jnp.floating) for dtype in dtypes]
    moves_index = any(m and not r for m, r in zip(moving, real, strict=False))
    return node.name in (*_LINEAR.split(), *_CHOOSING) and real[-1] and not moves_index


def search(
    graph: Graph, given: Sequence[Dependence], kinks: bool, nested: bool = False
) -> Switches:
    """`kinks` asks also for the switches in the state across which the field is continuous. Those
    matter only to second derivatives."""
    return _Search(graph, given, kinks, nested).run()


class _Search:
    def __init__(
        self, graph: Graph, given: Sequence[Dependence], kinks: bool, nested: bool
    ) -> None:
        self.graph, self.kinks, self.nested, self.hidden = graph, kinks, nested, False
        self.dependence = dict(zip(graph.inputs, given, strict=True))
        self.found: dict[Node, Switch | tuple[Switches, ...]] = {}

    @functools.cached_property
    def continuity(self) -> Continuity:
        return Continuity(self.graph)

    def run(self) -> Switches:
        for node in self.graph.nodes:
            given = [
                Dependence() if isinstance(x, Constant) else self.dependence[x] for x in node.inputs
            ]
            results = (self._of_bodies if node.bodies else self._of_operation)(node, given)
            self.dependence.update(zip(node.outputs, results, strict=True))
        self._add_turns()
        return Switches(self.graph, self.found, self.dependence, self.hidden)

    def _of_operation(self, node: Node, given: list[Dependence]) -> list[Dependence]:
        whole = _joined(given)
        if whole.varies < Varies.AFFINELY:
            return [whole] * len(node.outputs)
        whole = whole._replace(on_layer=whole.on_layer or node.name == "dot_general")
        curved = whole._replace(varies=max(whole.varies, Varies.WITH_TIME))
        rule = rule_of(node)
        if rule is None or not self._matters(node, rule, given, whole):
            result = whole if rule is None and _is_affine(node, given) else curved
            return [result] * len(node.outputs)
        argument = curved if node.name in _DIVIDING and not _is_affine(node, given) else whole
        self.found[node] = Switch(rule, argument.varies, whole.on_switch or self.nested)
        step = Dependence(Varies.BY_PIECE, True)
        follows = curved if node.name in ("atan2", "sort", "top_k") else argument
        follows = follows._replace(on_switch=True)
        if rule.is_continuous or node.name in ("rem", "remainder", "atan2"):
            return [follows]
        if node.name == "divmod":
            return [step, follows]
        return [*[follows] * (len(node.outputs) - 1), step]

    def _matters(self, node: Node, rule: Rule, given: list[Dependence], whole: Dependence) -> bool:
        real = [jax.dtypes.issubdtype(array_type(v).dtype, jnp.floating) for v in node.eqn.invars]
        if not any(r and x.varies >= Varies.AFFINELY for r, x in zip(real, given, strict=True)):
            return False
        if node.inside.startswith("_interp") and not _places_in_table(node, rule, given):
            return False
        if self.kinks or (whole.varies < Varies.WITH_STATE and not whole.on_layer):
            return True
        # `interp` with more than three arguments may jump at the ends of its table.
        may_jump = node.inside.startswith("_interp") and node.inside != "_interp/3"
        if rule.is_continuous or (node.inside and (not may_jump or isinstance(rule, TableSearch))):
            return False
        return not (isinstance(rule, Comparison | Sign) and self.continuity.across(node))

    def _of_bodies(self, node: Node, given: list[Dependence]) -> list[Dependence]:
        if node.name == "cond":
            bodies = tuple(search(body, given[1:], self.kinks, True) for body in node.bodies)
            chooser = given[0]
            if chooser.varies >= Varies.AFFINELY:
                chooser = chooser._replace(varies=max(chooser.varies, Varies.WITH_TIME))
            columns = zip(*(map(body.of, body.graph.outputs) for body in bodies), strict=True)
            results = [_joined([chooser, *column]) for column in columns]
        elif node.name == "scan":
            bodies, results = self._of_scan(node, given)
        else:
            whole = _joined(given)
            if whole.varies >= Varies.AFFINELY:
                whole = whole._replace(varies=Varies.WITH_STATE)
            (body,), carried = node.bodies, len(node.outputs)
            inner = search(body, given[-len(body.inputs) : -carried] + [whole] * carried, False)
            self.hidden |= inner.hidden or inner.size > 0
            return [whole] * len(node.outputs)
        self.hidden |= any(body.hidden for body in bodies)
        if any(body.size for body in bodies):
            self.found[node] = bodies
        return results

    def _of_scan(
        self, node: Node, given: list[Dependence]
    ) -> tuple[tuple[Switches], list[Dependence]]:
        shared, carried = scan_counts(node)
        while True:
            body = search(node.bodies[0], given, self.kinks, self.nested)
            results = list(map(body.of, body.graph.outputs))
            before = given[shared : shared + carried]
            after = [_joined(pair) for pair in zip(before, results, strict=False)]
            if after == before:
                return (body,), after + results[carried:]
            given = given[:shared] + after + given[shared + carried :]

    def _add_turns(self) -> None:
        """Before each jump whose argument is a curve in time."""
        curved = [
            number
            for node, one in self.found.items()
            if isinstance(one, Switch)
            and one.varies == Varies.WITH_TIME
            and not one.rule.is_continuous
            for number in node.sources
        ]
        for node in self.graph.needed_for(curved):
            if node not in self.found and (rule := turn_of(node)):
                first = _joined([self.dependence[x] for x in numbers(node.inputs[:1])])
                if first.varies == Varies.AFFINELY:
                    self.found[node] = Switch(rule, first.varies, first.on_switch or self.nested)


def _places_in_table(node: Node, rule: Rule, given: list[Dependence]) -> bool:
    """Inside `interp`, all but these guard against rounding."""
    if not isinstance(rule, Comparison):
        return not rule.is_continuous and not isinstance(rule, Sign)
    return len(node.sources) == 2 and not any(
        x.on_switch and x.varies == Varies.BY_PIECE for x in given
    )


def scan_counts(node: Node) -> tuple[int, int]:
    """How many operands all rounds share, and how many are carried. Only their shapes say so in
    every version of JAX."""
    body = node.eqn.params["jaxpr"].jaxpr

    def unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(array_type(a).ndim == array_type(b).ndim for a, b in pairs)

    carried = unstacked(node.eqn.outvars, body.outvars)
    return unstacked(node.eqn.invars, body.invars) - carried, carried
