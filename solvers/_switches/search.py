"""Finds the switches of a graph, and how each depends on the time and the state."""

import dataclasses
import enum
import functools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import rules
from .continuity import Continuity
from .flatten import has_custom_rule
from .graph import Atom, Constant, Graph, Node, Operand, array_type, is_real, numbers
from .operations import Smoothness
from .orders import Order
from .rules import Comparison, Equality, Rule, Sign, TableSearch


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
    on_curve: bool = False
    """Whether it is made from a curve in time, which steps that follow the state may not."""


def _joined(parts: Sequence[Dependence]) -> Dependence:
    parts = [x._replace(on_curve=x.on_curve or x.varies == Varies.WITH_TIME) for x in parts]
    return Dependence(*map(max, zip(Dependence(), *parts, strict=True))) if parts else Dependence()


class Switch(NamedTuple):
    rule: Rule
    varies: Varies
    is_nested: bool
    """Whether its argument can jump when another switch moves."""
    is_kink: bool
    """Whether the field is continuous across it."""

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
    """A node with bodies has those of its bodies."""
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
                own = predicted, one.varies == Varies.WITH_STATE, one.is_kink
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


RULES: dict[str, type[Rule]] = {
    **dict.fromkeys(["lt", "le", "gt", "ge", "signbit"], Comparison),
    **dict.fromkeys(["eq", "ne"], Equality),
    **dict.fromkeys(["max", "min", "abs", "relu"], rules.Kink),
    **dict.fromkeys(["clamp", "relu6"], rules.Clamp),
    **dict.fromkeys(["floor", "ceil", "round", "convert_element_type"], rules.Rounding),
    **dict.fromkeys(["rem", "remainder", "floor_divide", "divmod"], rules.Rounding),
    **dict.fromkeys(["sort", "top_k", "argmax", "argmin", "reduce_max", "reduce_min"], Order),
    **dict.fromkeys(["cummax", "cummin", "reduce_window_max", "reduce_window_min"], Order),
    "sign": Sign,
    "atan2": rules.Angle,
    "searchsorted": TableSearch,
}
_DIVIDING = "rem", "remainder", "floor_divide", "divmod"
_CHOOSING = "select_n", "dynamic_slice", "dynamic_update_slice", "gather"


def _rule_of(node: Node, used: Container[int]) -> Rule | None:
    """How the node switches, if its real operands vary."""
    if node.name not in RULES or not any(map(is_real, node.eqn.invars)):
        return None
    rule, given = RULES[node.name], list(map(array_type, node.eqn.invars))
    result = array_type(node.eqn.outvars[-1])
    gives_index = jax.dtypes.issubdtype(result.dtype, jnp.integer)
    if not result.size or (node.name == "convert_element_type" and not gives_index):
        return None
    if node.eqn.params.get("num_keys", 1) > 1:
        return rules.Ranking(node, used) if gives_index else None
    if rule is TableSearch:
        one_each = given[0].shape[:-1] == result.shape and given[0].shape[-1] not in result.shape
        if len(given) != 2 or not (given[0].ndim == 1 or one_each):
            rule = rules.Ranking
    return rule(node, used)


def _turns(node: Node) -> bool:
    power = node.eqn.params.get("y") if node.name == "integer_pow" else None
    turns = (
        node.name in ("sin", "cos", "square", "cosh", "pow")
        or (power is not None and power % 2 == 0)
        or (node.name == "mul" and node.sources[:1] == node.sources[1:])
    )
    return turns and is_real(node.eqn.outvars[0])


def _is_affine(node: Node, given: Sequence[Dependence]) -> bool:
    moving = [x.varies >= Varies.AFFINELY for x in given]
    if node.name in ("mul", "dot_general"):
        return not all(moving)
    if node.name in ("div", *_DIVIDING):
        return not moving[1]
    real = list(map(is_real, (*node.eqn.invars, *node.eqn.outvars)))
    moves_index = any(m and not r for m, r in zip(moving, real, strict=False))
    is_linear = node.smoothness == Smoothness.LINEAR or node.name in _CHOOSING
    return is_linear and real[-1] and not moves_index


def search(
    graph: Graph, given: Sequence[Dependence], kinks: bool, nested: bool = False
) -> Switches:
    """`kinks` asks also for the switches in the state across which the field is continuous. Those
    matter only to second derivatives."""
    first = _Search(graph, given, kinks, nested, set())
    switches, feeding = first.run(), first.kinks_that_feed_jumps()
    return _Search(graph, given, kinks, nested, feeding).run() if feeding else switches


class _Search:
    def __init__(
        self,
        graph: Graph,
        given: Sequence[Dependence],
        kinks: bool,
        nested: bool,
        feeding: set[Node],
    ) -> None:
        self.graph, self.kinks, self.nested, self.hidden = graph, kinks, nested, False
        self.feeding, self.used = feeding, set(numbers(graph.outputs))
        self.used.update(number for node in graph.nodes for number in node.sources)
        self.kinked: dict[int, set[Node]] = {}
        """For each value, the kinks in the state that it has been through since the last layer."""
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

    def kinks_that_feed_jumps(self) -> set[Node]:
        """A kink can flatten a switch's argument, which then comes to rest on the threshold and
        never crosses it. With that kink locked too, the argument passes through."""
        jumps = [
            n for n, one in self.found.items() if not (isinstance(one, Switch) and one.is_kink)
        ]
        return {kink for node in jumps for kink in self._kinks_before(node)}

    def _kinks_before(self, node: Node) -> set[Node]:
        return {kink for number in node.sources for kink in self.kinked.get(number, ())}

    def _of_operation(self, node: Node, given: list[Dependence]) -> list[Dependence]:
        whole = _joined(given)
        if whole.varies < Varies.AFFINELY:
            return [whole] * len(node.outputs)
        is_layer = node.name in ("dot_general", "conv_general_dilated")
        whole = whole._replace(on_layer=whole.on_layer or is_layer)
        curved = whole._replace(varies=max(whole.varies, Varies.WITH_TIME))
        rule, kinked = _rule_of(node, self.used), set() if is_layer else self._kinks_before(node)
        if rule is not None and not self._can_switch(node, rule, given):
            rule, whole = None, curved
        is_kink = rule is not None and self._is_kink(node, rule, whole)
        self.kinked.update(dict.fromkeys(node.outputs, kinked | {node} if is_kink else kinked))
        is_timed = whole.varies < Varies.WITH_STATE or (whole.on_curve and not node.inside)
        in_time = rule and rule.is_affine and is_timed and not whole.on_layer
        if rule is None or (is_kink and not (self.kinks or in_time or node in self.feeding)):
            result = whole if rule is None and _is_affine(node, given) else curved
            return [result] * len(node.outputs)
        argument = curved if node.name in _DIVIDING and not _is_affine(node, given) else whole
        is_kink &= node not in self.feeding and rule.is_continuous
        self.found[node] = Switch(rule, argument.varies, whole.on_switch or self.nested, is_kink)
        step = Dependence(Varies.BY_PIECE, True)
        follows = (curved if node.name == "atan2" else argument)._replace(on_switch=True)
        if isinstance(rule, Order | rules.Ranking):
            return [follows if is_real(var) else step for var in node.eqn.outvars]
        if rule.is_continuous or node.name in ("rem", "remainder", "atan2"):
            return [follows]
        return [step, follows] if node.name == "divmod" else [step]

    def _can_switch(self, node: Node, rule: Rule, given: list[Dependence]) -> bool:
        pairs = zip(node.eqn.invars, given, strict=True)
        if not any(is_real(var) and x.varies >= Varies.AFFINELY for var, x in pairs):
            return False
        if isinstance(rule, Equality):
            levels = [np.asarray(x.value) for x in node.inputs if isinstance(x, Constant)]
            is_test = node.sources[:1] == node.sources[1:] or not all(
                np.isfinite(x).all() for x in levels
            )
            return bool(self._kinks_before(node)) and not is_test and not node.inside
        return not node.inside.startswith("_interp") or _places_in_table(node, rule, given)

    def _is_kink(self, node: Node, rule: Rule, whole: Dependence) -> bool:
        """Whether the field is surely continuous across it. It is not asked of a comparison in
        time, which costs only a step."""
        if rule.is_continuous or (whole.varies < Varies.WITH_STATE and not whole.on_layer):
            return rule.is_continuous
        # `interp` with more than three arguments may jump at the ends of its table.
        may_jump = node.inside.startswith("_interp") and node.inside != "_interp/3"
        if node.inside and (not may_jump or isinstance(rule, TableSearch)):
            return True
        return isinstance(rule, Comparison | Sign) and self.continuity.across(node)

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
        elif has_custom_rule(node.eqn):
            whole, (body,) = _joined(given), node.bodies
            if whole.varies >= Varies.AFFINELY:
                whole = whole._replace(varies=max(whole.varies, Varies.WITH_TIME))
            # What an iteration compares on its way to a root is no switch of the field.
            if any(n.name in ("scan", "while") or is_opaque(n) for n in body.walk()):
                return [whole] * len(node.outputs)
            bodies = (search(body, given, False, self.nested),)
            results = list(map(bodies[0].of, body.outputs))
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
        """Before each switch whose argument is a curve in time."""
        curved = [
            number
            for node, one in self.found.items()
            if isinstance(one, Switch)
            and _joined([self.dependence[n] for n in node.sources]).on_curve
            for number in node.sources
        ]
        for node in self.graph.needed_for(curved):
            if node not in self.found and _turns(node):
                first = _joined([self.dependence[x] for x in numbers(node.inputs[:1])])
                if first.varies == Varies.AFFINELY:
                    is_nested, rule = first.on_switch or self.nested, rules.Turn(node, self.used)
                    self.found[node] = Switch(rule, first.varies, is_nested, True)


def is_opaque(node: Node) -> bool:
    return node.smoothness == Smoothness.OPAQUE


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
