"""The ODE workloads, and each library's best form of their value and gradient."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint

from adjoint import solvers


@dataclasses.dataclass
class Workload:
    """The loss is the mean square of the saved states, and the gradient is in `parameters`."""

    field: Callable
    parameters: Any
    y0: Any
    ts: Any
    error: float
    """The relative error that a gradient must be within."""
    tolerances: np.ndarray
    checkpoints: int
    """More than diffrax's steps at that error, so that it never recomputes."""
    per_sample: bool = False

    @property
    def x64(self) -> bool:
        return self.y0.dtype == np.float64

    def in_float64(self) -> "Workload":
        arrays = jax.tree.map(lambda x: np.asarray(x, float), (self.parameters, self.y0, self.ts))
        return dataclasses.replace(self, parameters=arrays[0], y0=arrays[1], ts=arrays[2])


def lotka_volterra(t, y, p):
    return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]])


def robertson_rates(stack: Callable, exp: Callable, y: Any, p: Any) -> Any:
    """In the logarithms of the rates, with the second species scaled to a size near 1."""
    k = exp(p)
    slow, fast = k[0] * y[0] - k[2] * y[1] * y[2] / 1e4, k[1] * y[1] ** 2 / 1e8
    return stack([-slow, 1e4 * (slow - fast), fast])


def mlp(t, y, layers):
    for weights, bias in layers[:-1]:
        y = jnp.tanh(y @ weights + bias)
    return y @ layers[-1][0] + layers[-1][1]


def _ladder(loosest: int, tightest: int) -> np.ndarray:
    """Four tolerances to the decade, loosest first."""
    return np.logspace(loosest, tightest, 4 * (loosest - tightest) + 1)


def _network(widths: list[int], ts: Any, per_sample: bool) -> Workload:
    rng = np.random.default_rng(0)
    layers = [
        (np.float32(rng.normal(size=(m, n)) * 1.5 / np.sqrt(m)), np.zeros(n, np.float32))
        for m, n in itertools.pairwise(widths)
    ]
    y0 = np.float32(rng.normal(size=(64, widths[0])))
    return Workload(mlp, layers, y0, np.float32(ts), 1e-3, _ladder(-2, -6), 64, per_sample)


def small() -> Workload:
    p, ts = np.array([1.5, 1, 3, 1]), np.linspace(0, 10, 101)
    return Workload(lotka_volterra, p, np.ones(2), ts, 1e-6, _ladder(-6, -11), 256)


WORKLOADS = {
    "small": small,
    "per-sample": lambda: _network([64, 256, 256, 64], [0, 1, 2], True),
    "shared": lambda: _network([8, 64, 64, 8], np.linspace(0, 5, 21), False),
}


def _ours(gradient, throw, work, parameters, y0, tolerance, capped=False):
    limits = {"max_steps": work.checkpoints, "options": solvers.Options(anchors=work.checkpoints)}
    return solvers.solve(
        work.field,
        y0,
        work.ts,
        parameters,
        rtol=tolerance,
        atol=tolerance,
        batch=work.per_sample,
        gradient=gradient,
        throw=throw,
        **(limits if capped else {}),
    ).ys


def _diffrax(solver, backsolve, work, parameters, y0, tolerance):
    ts = jnp.asarray(work.ts)
    checkpointed = diffrax.RecursiveCheckpointAdjoint(work.checkpoints)

    def one(y0):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(work.field),
            solver,
            ts[0],
            ts[-1],
            None,
            y0,
            parameters,
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=diffrax.PIDController(tolerance, tolerance),
            adjoint=diffrax.BacksolveAdjoint() if backsolve else checkpointed,
            throw=False,
        ).ys

    return jax.vmap(one)(y0) if work.per_sample else one(y0)


def _odeint(work, parameters, y0, tolerance):
    def field(y, t, parameters):
        return work.field(t, y, parameters)

    def one(y0):
        return odeint(field, y0, jnp.asarray(work.ts), parameters, rtol=tolerance, atol=tolerance)

    return jax.vmap(one)(y0) if work.per_sample else one(y0)


DEFAULT, DISCRETE, THROWING = "adjoint continuous", "adjoint discrete", "adjoint continuous, throw"
CAPPED, ODEINT = "adjoint discrete, max_steps=anchors", "jax odeint"
CONTENDERS = {
    DEFAULT: functools.partial(_ours, "continuous", False),
    DISCRETE: functools.partial(_ours, "discrete", False),
    CAPPED: functools.partial(_ours, "discrete", False, capped=True),
    THROWING: functools.partial(_ours, "continuous", True),
    "diffrax Dopri5 checkpoint": functools.partial(_diffrax, diffrax.Dopri5(), False),
    "diffrax Tsit5 checkpoint": functools.partial(_diffrax, diffrax.Tsit5(), False),
    "diffrax Dopri5 backsolve": functools.partial(_diffrax, diffrax.Dopri5(), True),
    "diffrax Tsit5 backsolve": functools.partial(_diffrax, diffrax.Tsit5(), True),
    ODEINT: _odeint,
}


def value_and_gradient(name: str, work: Workload) -> Callable:
    """A fresh jitted function of the parameters, the first state and the tolerance."""

    def loss(parameters, y0, tolerance):
        return jnp.mean(CONTENDERS[name](work, parameters, y0, tolerance) ** 2)

    # odeint alone cannot trace its tolerance.
    return jax.jit(jax.value_and_grad(loss), static_argnums=(2,) if name == ODEINT else ())
