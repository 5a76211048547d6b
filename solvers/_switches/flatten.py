"""From a jaxpr to a `Graph`: calls are inlined, and equal operations become one."""

import itertools
import os
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.extend import core

from .graph import Constant, Graph, Node, Operand, array_type, numbers
from .operations import Smoothness, smoothness_of
from .singularities import is_clamped_root, quotient_as_sign

_JAX_SOURCE = " at " + os.path.dirname(jax.__file__) + os.sep
_CONTROL_FLOW = {"cond": "branches", "scan": "jaxpr", "while": "body_jaxpr"}

# JAX's own functions that stay whole: some are a switch each, and others only look like one inside.
_ONE_SWITCH = "searchsorted", "remainder", "floor_divide", "divmod", "signbit", "relu", "relu6"
_SMOOTH_SOURCES = "nn", "linalg", "special"
# Those that are opened, and are continuous whatever they compare.
_KINKED = "leaky_relu", "hard_tanh", "selu", "sparse_sigmoid", "hard_sigmoid", "hard_silu"

Called = core.Jaxpr | core.ClosedJaxpr


def flatten(jaxpr: core.Jaxpr) -> Graph:
    """Its inputs are the jaxpr's constants and then its arguments."""
    return _Flattener().graph(jaxpr, [], "", False)


def opened(node: Node) -> Graph | None:
    """The body of a function of JAX's own that was left whole."""
    called = _called(node.eqn) if node.name == node.eqn.primitive.name else None
    return _Flattener().graph(*_with_constants(called), "", False) if called else None


class _Flattener:
    def __init__(self) -> None:
        self.fresh, self.is_rewritten = itertools.count(), False
        self.nodes: dict[Hashable, Node] = {}
        self.makers: dict[int, Node] = {}

    def graph(
        self, jaxpr: core.Jaxpr, constants: Sequence[Operand], inside: str, derived: bool
    ) -> Graph:
        count = len(jaxpr.constvars) + len(jaxpr.invars) - len(constants)
        inputs = tuple(itertools.islice(self.fresh, count))
        outputs = self.inline(jaxpr, [*constants, *inputs], inside, derived)
        return Graph(inputs, tuple(self.nodes.values()), tuple(outputs), self.is_rewritten).pruned()

    def inline(
        self, jaxpr: core.Jaxpr, given: Sequence[Operand], inside: str, derived: bool
    ) -> list[Operand]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def operand(var: core.Var | core.Literal) -> Operand:
            return Constant(var.val) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            is_derived = derived or "jvp(" in str(eqn.source_info.name_stack)
            results = self.add(eqn, tuple(map(operand, eqn.invars)), inside, is_derived)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(operand, jaxpr.outvars))

    def add(
        self, eqn: core.JaxprEqn, inputs: tuple[Operand, ...], inside: str, derived: bool
    ) -> Sequence[Operand]:
        """An equation is `derived` if `jax.grad` or the like made it. It then keeps the name of
        the function that it came from, but not its continuity."""
        (own, source), called, name = function_of_jax(eqn), _called(eqn), eqn.primitive.name
        is_smooth = any(word in source for word in _SMOOTH_SOURCES) and "norm" not in own
        if derived and name == "jit" and own not in ("searchsorted", "signbit"):
            own, is_smooth = "", is_smooth and "nn" not in source
        is_whole = own in _ONE_SWITCH or (is_smooth and own not in _KINKED)
        bodies = eqn.params[_CONTROL_FLOW[name]] if name in _CONTROL_FLOW else ()
        if called and has_custom_rule(eqn):
            bodies = () if own else called
        elif called and not is_whole:
            within = f"{own}/{len(inputs)}" if own in (*_KINKED, "_interp") else inside
            jaxpr, constants = _with_constants(called)
            return self.inline(jaxpr, [*constants, *inputs], within, derived)
        elif name == "div" and (found := quotient_as_sign(eqn, inputs, self.makers)):
            self.is_rewritten = True
            return self.inline(*found, inside, False)

        is_pure = not (called or bodies or eqn.effects or smoothness_of(name) == Smoothness.OPAQUE)
        key = (name, repr(eqn.params), *map(_identity, inputs)) if is_pure else object()
        if key not in self.nodes:
            graphs = tuple(
                _Flattener().graph(*_with_constants(body), inside, derived)
                for body in (bodies if isinstance(bodies, tuple) else [bodies])
            )
            clamped = is_clamped_root(name, inputs, self.makers)
            self.is_rewritten |= clamped
            results = tuple(next(self.fresh) for _ in eqn.outvars)
            name = own if own in _ONE_SWITCH else name
            self.nodes[key] = Node(eqn, name, inputs, results, graphs, inside, clamped)
            self.makers.update(dict.fromkeys(numbers(results), self.nodes[key]))
        return self.nodes[key].outputs


def _identity(operand: Operand) -> Hashable:
    if isinstance(operand, int):
        return operand
    if np.ndim(operand.value) or isinstance(operand.value, jax.Array):
        return "array", id(operand.value)
    return jax.typeof(operand.value), np.asarray(operand.value).tobytes()


def _with_constants(jaxpr: Called) -> tuple[core.Jaxpr, list[Operand]]:
    if isinstance(jaxpr, core.ClosedJaxpr):
        return jaxpr.jaxpr, list(map(Constant, jaxpr.consts))
    return jaxpr, []


def _called(eqn: core.JaxprEqn) -> Called | None:
    """The jaxpr of a call, which takes the equation's operands and gives its results."""
    if smoothness_of(eqn.primitive.name) != Smoothness.CALL or eqn.primitive.name in _CONTROL_FLOW:
        return None
    params = getattr(eqn.params.get("_prim"), "params", eqn.params)
    for found in params.values():
        if isinstance(found, Called):
            jaxpr, _ = _with_constants(found)
            inner, outer = (*jaxpr.invars, *jaxpr.outvars), (*eqn.invars, *eqn.outvars)
            if [array_type(x).shape for x in inner] == [array_type(x).shape for x in outer]:
                return found
    return None


def has_custom_rule(eqn: core.JaxprEqn) -> bool:
    """Whether its derivative may be other than that of its jaxpr."""
    if eqn.primitive.name == "call_hi_primitive":
        return "Remat" not in type(eqn.params["_prim"]).__name__
    return eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")


def function_of_jax(eqn: core.JaxprEqn) -> tuple[str, str]:
    """The name of the function that it calls and its file within JAX, if it is JAX's own. One
    with a derivative rule of the user's is not."""
    called = _called(eqn) if eqn.primitive.name in ("jit", "custom_jvp_call") else None
    info = called and _with_constants(called)[0].debug_info.func_src_info
    name, found, source = (info or "").partition(_JAX_SOURCE)
    return (name, source) if found else ("", "")
