"""The longest step that cannot pass over a narrow feature, such as a Gaussian pulse.

No sampling of the field finds such a pulse, since it is zero to rounding on either side. But every
pulse is a nonlinear function of an argument that is not narrow at all: the Gaussian's is a
parabola. So the arguments of the field's functions of time alone are sampled, each on a scale on
which a step may change it by 1. Far from where a function is active, that scale is logarithmic.
An argument that dips toward the active range then shows from any distance, and the steps close in.

A bump in the state is found in the same way, but only once a step has given the states to sample.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._trees import PyTree

from .._lax.reductions import greatest, largest
from .flatten import opened
from .graph import Constant, Graph, Node, Operand, array_type, is_real
from .operations import Smoothness
from .search import Dependence, Switches, Varies, is_opaque, scan_counts, search

Values = list[PyTree]
"""Arrays, with `None` for each that depends on the state."""

SAMPLES = np.linspace(0, 1, 5)
"""Among these, the distance to any point within the step varies by a factor of 5 or more,
which is over 1 on the logarithmic scale."""

STATE_SAMPLES = np.insert(SAMPLES, 1, 1 / 32)
"""The second shows whether an argument is coming nearer."""

ENTIRE = "exp", "exp2", "expm1", "cosh", "tanh", "logistic", "erf", "erfc"
"""These have no singularity, so that steps which follow their arguments resolve them."""

_E_FOLDS, _WIDE = 1.5, 8


def _logarithmic(x: jax.Array) -> jax.Array:
    return jnp.log(jnp.maximum(jnp.abs(x), jnp.finfo(x.dtype).tiny)) / _E_FOLDS


def _ramp(x: jax.Array, active: float, unit: float) -> jax.Array:
    beyond = _logarithmic(jnp.maximum(jnp.abs(x) / active, 1))
    return jnp.clip(x, -active, active) / unit + jnp.sign(x) * beyond


def _exponential(x: jax.Array) -> list[jax.Array]:
    return [_ramp(x.real, 40, 8), *([x.imag / 4] if jnp.iscomplexobj(x) else [])]


def _power(x: jax.Array, exponent: PyTree) -> list[jax.Array]:
    x, exponent = jnp.broadcast_arrays(x, jnp.asarray(exponent).real.astype(x.real.dtype))
    logarithm = _logarithmic(x)
    return [*_exponential(_E_FOLDS * exponent * logarithm), jnp.where(exponent < 0, logarithm, 0)]


def _measures(node: Node, x: jax.Array, *rest: jax.Array) -> list[jax.Array]:
    """The arguments of a smooth function, on its scale."""
    if node.name in ("exp", "exp2", "expm1", "exp2m1", "sinh", "cosh"):
        return _exponential(x)
    if node.name in ("sin", "cos", "tan", "sinpi", "cospi", "tanpi"):
        return [x.real / (1 if "pi" in node.name else 4)]
    if node.name in ("tanh", "logistic", "erf", "erfc"):
        return [_ramp(x.real, *((6, 4) if "erf" in node.name else (20, 6)))]
    if node.name in ("pow", "integer_pow"):
        return _power(x, rest[0] if rest else node.eqn.params["y"])
    if node.name in ("div", "sqrt", "rsqrt", "cbrt", "log", "log2"):
        return [_logarithmic((x, *rest)[-1])]
    return [_ramp(operand.real, 2, 4) for operand in (x, *rest)]


class Arguments:
    """Those of the nonlinear functions in a graph that depend on the time, and not on the state."""

    known = Varies.WITH_TIME
    """The most that a value may vary, and still be computed."""

    def __init__(self, switches: Switches) -> None:
        self.switches, self.graph = switches, switches.graph
        self.found: dict[Node, Sequence[Arguments]] = {}
        """Each of them, and each node that has some in its bodies, with those bodies."""
        for node in self.graph.nodes:
            given = list(map(switches.of, node.inputs))
            if not self._follows(node, given):
                continue
            if node.smoothness == Smoothness.SMOOTH and self._is_nonlinear(node, given):
                self.found[node] = ()
            elif node.smoothness == Smoothness.CALL and node.name != "while":
                inputs = self._inputs(node, given)
                bodies = [type(self)(search(body, inputs, kinks=False)) for body in _bodies(node)]
                if any(body.found for body in bodies):
                    self.found[node] = bodies

    def _follows(self, node: Node, given: list[Dependence]) -> bool:
        return any(Varies.AFFINELY <= x.varies < Varies.WITH_STATE for x in given)

    def _is_nonlinear(self, node: Node, given: list[Dependence]) -> bool:
        if node.name == "div":
            return Varies.AFFINELY <= given[1].varies < Varies.WITH_STATE
        is_polynomial = node.name == "integer_pow" and 0 <= node.eqn.params["y"] <= 4
        return not is_polynomial and all(x.varies < Varies.WITH_STATE for x in given)

    def _inputs(self, node: Node, given: list[Dependence]) -> list[Dependence]:
        if node.name != "scan":
            return given[node.name == "cond" :]
        shared, carried = scan_counts(node)
        carry = map(self.switches.of, node.outputs[:carried])
        return [*given[:shared], *carry, *given[shared + carried :]]

    def __call__(self, inputs: Values, whole: bool = False) -> tuple[Values, list[jax.Array]]:
        """The graph's outputs if `whole`, and the measure of each function's argument."""
        values, measures = dict(zip(self.graph.inputs, inputs, strict=True)), []

        def value(operand: Operand) -> PyTree:
            return operand.value if isinstance(operand, Constant) else values.get(operand)

        needed = self.graph.needed_for(number for node in self.found for number in node.outputs)
        for node in self.graph.nodes if whole else needed:
            operands, bodies = list(map(value, node.inputs)), self.found.get(node)
            known = [x is not None for x in operands]
            if bodies:
                results, found = self._through(node, bodies, operands)
                values.update(zip(node.outputs, results, strict=False))
                measures += found
            elif bodies is not None and (known[-1] if node.name == "div" else all(known)):
                measures += _measures(node, *(jnp.asarray(x) for x in operands if x is not None))
            if all(known) and _can_repeat(node) and values.get(node.outputs[0]) is None:
                values.update(zip(node.outputs, node.bind(operands), strict=True))
        return list(map(value, self.graph.outputs)), measures

    def _through(
        self, node: Node, bodies: Sequence["Arguments"], operands: Values
    ) -> tuple[Values, list[jax.Array]]:
        if node.name == "cond":
            return [], [x for body in bodies for x in body(operands[1:])[1]]
        if node.name != "scan":
            return bodies[0](operands, True)
        (shared, carried), params = scan_counts(node), node.eqn.params
        free = [self.switches.of(x).varies <= self.known for x in node.outputs[:carried]]

        def one_round(carry: Values, row: Values) -> PyTree:
            outputs, measures = bodies[0]([*operands[:shared], *carry, *row], True)
            pairs = zip(carry, outputs, strict=False)
            return [old if old is None or new is None else new for old, new in pairs], measures

        start = [x if flag else None for x, flag in zip(operands[shared:], free, strict=False)]
        rows = operands[shared + carried :]
        return [], jax.lax.scan(one_round, start, rows, params["length"], params["reverse"])[1]


class StateArguments(Arguments):
    """Those that depend on the state, of the functions whose tails vanish to rounding."""

    known = Varies.WITH_STATE

    def _follows(self, node: Node, given: list[Dependence]) -> bool:
        return any(x.varies == Varies.WITH_STATE for x in given) and not in_network(node, given)

    def _is_nonlinear(self, node: Node, given: list[Dependence]) -> bool:
        return node.name in ENTIRE and is_real(node.eqn.outvars[0])


def in_network(node: Node, given: Sequence[Dependence]) -> bool:
    """Whether it is a wide layer's activation. Its units change one at a time, which hardly shows
    in their sum."""
    is_wide = any(array_type(var).size > _WIDE for var in node.eqn.outvars)
    return is_wide and any(x.on_layer and x.varies == Varies.WITH_STATE for x in given)


def _bodies(node: Node) -> Sequence[Graph]:
    return node.bodies or [body for body in [opened(node)] if body]


def _can_repeat(node: Node) -> bool:
    """A callback is not run more often than the field is."""
    inner = (one for body in node.bodies for one in body.walk())
    return not node.eqn.effects and not any(map(is_opaque, (node, *inner)))


def is_too_long(measures_at: Callable, times: jax.Array) -> jax.Array:
    """Whether a step is. The first two `times` are the ends of a shortest step, a little earlier,
    and the others are its `SAMPLES`. An argument that no step could follow even there, as at a
    pole or in rounding noise, is left to error control."""
    flags = [jnp.bool_(False)]
    for x in jax.vmap(measures_at)(times):
        can_follow = jnp.abs(x[1] - x[0]) < 0.25
        flags.append(jnp.any(can_follow & (jnp.max(x[2:], 0) - jnp.min(x[2:], 0) > 1)))
    return functools.reduce(jnp.logical_or, flags)


def approach(measures: Sequence[jax.Array]) -> jax.Array:
    """How far an argument that is coming nearer moves, over the `STATE_SAMPLES` of a step."""

    def nears(x: jax.Array) -> jax.Array:
        # One that recedes at first may turn back, as a rectifier's does.
        return jnp.any(jnp.abs(x[1:]) < jnp.abs(x[:-1]), 0)

    moves = [jnp.where(nears(x), jnp.max(x, 0) - jnp.min(x, 0), 0) for x in measures]
    return largest(
        [
            jnp.float32(0),
            *(greatest(jnp.nan_to_num(x)).astype(jnp.float32) for x in moves if x.size),
        ]
    )
