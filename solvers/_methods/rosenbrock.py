"""Rodas5P, a linearly implicit method: one Jacobian and one factorisation for each step.

G. Steinebach, BIT Numer. Math. 63 (2023). With `W = M / (gamma h) - J`, stage `i` solves

    W k_i = f(t + c_i h, y + sum of a_ij k_j) + M sum of C_ij k_j / h + d_i h df/dt

The mass M is the identity, but for a zero in each algebraic row.
"""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adjoint._tracing.loops import select
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from .._algebra.constraints import Constraints
from .._algebra.jacobian import Jacobian
from .._algebra.linear import Factored
from .._algebra.pattern import Pattern, with_tangent
from .._lax.reductions import greatest
from .._problem.method import Rate, Trial
from .explicit import Polynomial, combine

_GAMMA = 0.21193756319429014
_NODES = [0, 0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664,
          1, 1, 1]  # fmt: skip
_TIME_WEIGHTS = [_GAMMA, -0.42387512638858027, -0.3384627126235924, 1.8046452872882734,
                 2.325825639765069, 0, 0, 0]  # fmt: skip
_WEIGHTS = [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
            0.030198172008377946, 1, 1, 1]  # fmt: skip
_STATE_COUPLING = [
    [],
    [3],
    [2.849394379747939, 0.45842242204463923],
    [-6.954028509809101, 2.489845061869568, -10.358996098473584],
    [2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641],
    *(_WEIGHTS[:count] for count in (5, 6, 7)),
]
_SLOPE_COUPLING = [
    [],
    [-14.155112264123755],
    [-17.97296035885952, -2.859693295451294],
    [147.12150275711716, -1.41221402718213, 71.68940251302358],
    [165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306],
    [24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125,
     -0.6610691825249471],
    [30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
     -19.097331116725623, -28.087943162872662],
    [37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
     -40.06618937091002, -54.66780262877968, -9.48861652309627],
]  # fmt: skip
_INTERPOLANT = np.array([
    _WEIGHTS,
    [25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204,
     0.524948541321073, 1.1241088310450404, 0.4272876194431874, -0.17202221070155493],
    [-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796,
     20.176138334709044, 15.98066361424651, -6.789040303419874, -6.710236069923372],
    [11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643,
     -52.072871366152654, -59.78993625266729, -0.15582684282751913, 4.883087185713722],
])  # fmt: skip
"""The weights of the terms θ, θ(1 - θ), θ²(1 - θ) and θ³(1 - θ)."""


def _square(rows: PyTree) -> np.ndarray:
    return np.array([[*row, *[0.0] * (len(rows) - len(row))] for row in rows])


# A stiff step can be accurate at its end and nowhere else, and saves and gradients read the whole
# of it. So a ninth stage solves for the interpolant's defect at the middle, which is its error.
_STAGES = (
    np.array([*_NODES, 1 / 2]),
    np.array([*_TIME_WEIGHTS, 0]),
    _square([*_STATE_COUPLING, np.array([1 / 2, 1 / 4, 1 / 8, 1 / 16]) @ _INTERPOLANT]),
    _square([*_SLOPE_COUPLING, -np.array([1, 0, 1 / 4, 1 / 4]) @ _INTERPOLANT]),
)


class Rosenbrock(Polynomial):
    pattern: Pattern | None = eqx.field(default=None, static=True)
    constraints: Constraints | None = eqx.field(default=None, static=True)
    units: jax.Array | None = None
    """Those of each entry, for one step. Pivots are chosen by size, which depends on them."""
    implicit = True
    slopes = len(_INTERPOLANT)

    def for_step(self, h: jax.Array, rtol: ArrayLike, allowed: jax.Array) -> "Rosenbrock":
        least = float(jnp.finfo(allowed.dtype).tiny) ** 0.7
        units = jnp.fmax(allowed / greatest(allowed), least)
        return dataclasses.replace(self, units=jax.lax.stop_gradient(units))

    def for_costate(self) -> "Rosenbrock":
        return dataclasses.replace(self, pattern=self.pattern and self.pattern.transposed)

    def for_tangent(self, more: int) -> "Rosenbrock":
        pattern = self.pattern and with_tangent(self.pattern, more)
        return Rosenbrock(pattern, self.constraints and self.constraints.with_tangent(more))

    def order(self) -> int:
        return 5

    def cost(self) -> int:
        return len(_STAGES[0])

    def start(self, rate: Rate, s: jax.Array, y: jax.Array, slope: PyTree = None) -> None:
        return None

    def step(self, rate: Rate, s0: jax.Array, s1: jax.Array, y: jax.Array, memory: PyTree) -> Trial:
        h = select(s1 == s0, 1, s1 - s0).astype(y.dtype)
        jacobian = Jacobian.of(rate, s0, y, self.pattern)
        stages = self._stages(rate, s0, s1, y, jacobian.in_time, self._factored(jacobian, h).solve)
        slopes, outside = _slopes(stages, h), jacobian.misses_an_entry
        error = jnp.maximum(jnp.abs(stages[-2]), jnp.abs(stages[-1]))
        y1 = y + combine(_WEIGHTS, stages[:-1])
        return Trial(y1, error, (y, slopes), None, jnp.bool_(False), jnp.bool_(True), outside)

    def curve_of(self, rate: Rate, s0: jax.Array, s1: jax.Array, y: jax.Array) -> PyTree:
        h, jacobian = (s1 - s0).astype(y.dtype), Jacobian.of(rate, s0, y, self.pattern)
        factored = self._factored(jacobian, h)

        def multiply(x: jax.Array) -> jax.Array:
            if self.pattern is None:
                change = jnp.sum(jacobian.products * x[:, None], axis=0)
            else:
                change = jax.jvp(lambda y: rate(s0, y), (y,), (x,))[1]
            return self._times_mass(x) / (_GAMMA * h) - change

        solve = functools.partial(factored.solve_implicitly, multiply)
        return y, _slopes(self._stages(rate, s0, s1, y, jacobian.in_time, solve), h)

    def _times_mass(self, x: jax.Array) -> jax.Array:
        return x if self.constraints is None else self.constraints.of_differential(x)

    def _factored(self, jacobian: Jacobian, h: jax.Array) -> Factored:
        shift = 1 / (_GAMMA * h)
        if self.constraints is None:
            return jacobian.shifted(shift, self.units)
        return jacobian.factored(self._times_mass(shift), self.units)

    def _stages(
        self,
        rate: Rate,
        s0: jax.Array,
        s1: jax.Array,
        y: jax.Array,
        in_time: jax.Array,
        solve: Callable[[jax.Array], jax.Array],
    ) -> jax.Array:
        h = select(s1 == s0, 1, s1 - s0).astype(y.dtype)

        def stage(stages: jax.Array, given: PyTree) -> tuple[jax.Array, None]:
            j, node, time_weight, of_state, of_slope = given
            slope = rate(s0 + node * (s1 - s0), y + combine(of_state, stages))
            earlier = self._times_mass(combine(of_slope, stages))
            found = solve(slope + earlier / h + time_weight * h * in_time)
            return jax.lax.dynamic_update_index_in_dim(stages, found, j, 0), None

        count = len(_STAGES[0])
        rows = (
            np.arange(count, dtype=np.int32),
            _STAGES[0].astype(s0.dtype),
            *(x.astype(y.dtype) for x in _STAGES[1:]),
        )
        blank = vary(jnp.zeros((count, len(y)), y.dtype), varying_axes(y))
        return jax.lax.scan(stage, blank, rows)[0]

    def interpolation_weights(self, theta: jax.Array) -> jax.Array:
        rest = theta * (1 - theta)
        return jnp.stack([theta, rest, rest * theta, rest * theta**2])


def _slopes(stages: jax.Array, h: jax.Array) -> jax.Array:
    return jnp.stack([combine(weights, stages[:-1]) for weights in _INTERPOLANT]) / h
