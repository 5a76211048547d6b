"""Stiff, precise and data-driven ODEs: `python -m benchmarks.modelling [names]`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import casadi
import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from adjoint import solvers

from .harness import Row, in_float64, show_seconds, table, time_once
from .ode_race import Contender, jitted, ours, race, with_diffrax
from .ode_workloads import mlp, robertson_rates


def sundials(
    field: Callable, y0: Any, ts: Any, parameters: Any, reverse: bool, constraints: int = 0
) -> Contender:
    """CVODES, or IDAS if the last entries are algebraic."""
    y, p = casadi.SX.sym("y", len(y0)), casadi.SX.sym("p", len(parameters))
    given, n, rows = casadi.MX.sym("p", len(parameters)), len(y0) - constraints, field(y, p)
    system = {"x": y[:n], "p": p, "ode": rows[:n]}
    system |= {"z": y[n:], "alg": rows[n:]} if constraints else {}

    def at(tolerance: float) -> Callable[[], Any]:
        options = {"reltol": tolerance, "abstol": tolerance, "max_num_steps": 10**6}
        options |= {"linear_solver": "csparse"}
        name = "idas" if constraints else "cvodes"
        solve = casadi.integrator("solve", name, system, ts[0], ts[1:], options)
        found = solve(x0=y0[:n], z0=y0[n:], p=given)
        total = casadi.sumsqr(casadi.vertcat(found["xf"], found["zf"])) / (len(ts) * len(y0))
        slopes = (
            casadi.gradient(total, given)
            if reverse
            else casadi.jtimes(total, given, casadi.DM.eye(len(parameters)))
        )
        gradient = casadi.Function("gradient", [given], [slopes])
        return lambda: np.ravel(gradient(parameters))

    return at


def robertson() -> list[Row]:
    def field(t: jax.Array, y: jax.Array, p: jax.Array) -> jax.Array:
        return robertson_rates(jnp.stack, jnp.exp, y, p)

    def by_diffrax(p: jax.Array, tolerance: float) -> jax.Array:
        control = {"rtol": tolerance, "atol": tolerance, "pcoeff": 0.3, "icoeff": 0.4}
        return with_diffrax(field, diffrax.Kvaerno5(), y0, ts, p, **control)

    y0, ts, p = np.eye(3)[0], np.r_[0, np.logspace(-3, 5, 15)], np.log([0.04, 3e7, 1e4])
    symbolic = functools.partial(robertson_rates, casadi.vcat, casadi.exp)
    contenders = ours(field, y0, ts, p, method="stiff") | {
        "CVODES forward": sundials(symbolic, y0, ts, p, False),
        "CVODES adjoint": sundials(symbolic, y0, ts, p, True),
        "diffrax Kvaerno5": jitted(by_diffrax, p),
    }
    return race("robertson", contenders, 1e-5, 5, 1e-11)


def _brusselator(points: int) -> tuple[Callable, Callable, tuple[np.ndarray, ...], solvers.Options]:
    def rates(join: Callable, weave: Callable, y: Any, p: Any) -> Any:
        def spread(x: Any, edge: float) -> Any:
            wide = join([0 * x[:1] + edge, x, 0 * x[:1] + edge])
            return 0.02 * (points + 1) ** 2 * (wide[:-2] - 2 * x + wide[2:])

        u, v, a, b = y[::2], y[1::2], p[:points], p[points:]
        return weave(
            a + u * u * v - (b + 1) * u + spread(u, 1.0), b * u - u * u * v + spread(v, 3.0)
        )

    x = np.arange(1, points + 1) / (points + 1)
    y0 = np.c_[1 + np.sin(2 * np.pi * x), np.full(points, 3.0)].ravel()
    p, offsets = np.repeat([1.0, 3.0], points), range(-2, 3)
    options = solvers.Options(
        sparsity=sum(scipy.sparse.eye_array(2 * points, k=k) for k in offsets)
    )
    fields = (
        lambda t, y, p: rates(jnp.concatenate, lambda *x: jnp.stack(x, axis=1).ravel(), y, p),
        functools.partial(rates, casadi.vcat, lambda *x: casadi.vec(casadi.hcat(x).T)),
    )
    return *fields, (y0, np.linspace(0, 10, 11), p), options


def brusselator() -> list[Row]:
    field, symbolic, problem, options = _brusselator(500)
    contenders = ours(field, *problem, method="stiff", options=options)
    return race(
        "brusselator",
        contenders | {"CVODES adjoint": sundials(symbolic, *problem, True)},
        1e-4,
        1,
        1e-9,
    )


def grid_growth() -> list[Row]:
    seconds, sizes = [], []
    for points in 500, 5000:
        field, _, (y0, ts, p), options = _brusselator(points)
        given = {"method": "stiff", "options": options, "rtol": 1e-4, "atol": 1e-4, "throw": False}
        solve = functools.partial(solvers.solve, field, y0, ts, **given)
        compiled = (
            jax.jit(jax.grad(lambda p, solve=solve: jnp.mean(solve(p).ys ** 2))).lower(p).compile()
        )
        seconds.append(min(time_once(functools.partial(compiled, p))[0] for _ in range(2)))
        sizes.append(compiled.memory_analysis().temp_size_in_bytes / 2**20)
    detail = "; ".join(
        f"{show_seconds(s)}, {m:.1f} MiB" for s, m in zip(seconds, sizes, strict=True)
    )
    return [
        Row(
            "brusselator, 10,000 states over 1,000", seconds[1] / seconds[0], "times", detail=detail
        )
    ]


def kepler() -> list[Row]:
    def field(t: jax.Array, y: jax.Array, mass: jax.Array) -> jax.Array:
        return jnp.concatenate([y[2:], -mass * y[:2] / jnp.sum(y[:2] ** 2) ** 1.5])

    def by_diffrax(mass: jax.Array, tolerance: float) -> jax.Array:
        return with_diffrax(field, diffrax.Dopri8(), y0, ts, mass, rtol=tolerance, atol=tolerance)

    y0, ts, mass = np.array([0.4, 0, 0, 2]), np.linspace(0, 60, 11), np.array(1.0)
    contenders = ours(field, y0, ts, mass, method="dop853")
    return race("kepler", contenders | {"diffrax Dopri8": jitted(by_diffrax, mass)}, 1e-6, 2, 1e-13)


def cde(samples: int = 32, knots: int = 20, channels: int = 3, width: int = 16) -> list[Row]:
    rng = np.random.default_rng(0)
    times = np.float32(
        np.c_[np.zeros(samples), np.sort(rng.uniform(size=(samples, knots - 2))), np.ones(samples)]
    )
    paths = np.float32(np.cumsum(rng.normal(size=(samples, knots, channels)), axis=1) / knots**0.5)
    y0, ts = np.float32(rng.normal(size=(samples, width))), np.float32([0, 1])
    shapes = (width, 64), (64, width * channels)
    layers = [
        (np.float32(rng.normal(size=s) / s[0] ** 0.5), np.zeros(s[1], np.float32)) for s in shapes
    ]

    def field(t: jax.Array, y: jax.Array, args: Any) -> jax.Array:
        layers, (times, path) = args
        k = jnp.clip(jnp.searchsorted(times, t, "right") - 1, 0, knots - 2)
        slope = (path[k + 1] - path[k]) / (times[k + 1] - times[k])
        return jnp.tanh(mlp(t, y, layers)).reshape(width, channels) @ slope

    def by_diffrax(layers: Any, tolerance: float) -> jax.Array:
        def one(y0: jax.Array, own: Any) -> jax.Array:
            control = {"rtol": tolerance, "atol": tolerance, "jump_ts": own[0], "checkpoints": 64}
            return with_diffrax(field, diffrax.Tsit5(), y0, ts, (layers, own), **control)

        return jax.vmap(one)(y0, (times, paths))

    with jax.enable_x64(False):
        marked = {"batch": True, "args": lambda layers: (layers, solvers.PerSample((times, paths)))}
        contenders = ours(field, y0, ts, layers, **marked) | {
            "diffrax Tsit5": jitted(by_diffrax, layers)
        }
        return race("cde", contenders, 1e-3, 2, 1e-6)


def jumps() -> list[Row]:
    seconds = []
    for count in 2000, 20_000:

        def level(k: jax.Array, count: int = count) -> jax.Array:
            doses = solvers.Jumps(np.arange(count) + 0.5, lambda t, y, k, i: y + 1)
            given = {"jumps": doses, "max_steps": 10**7, "throw": False}
            return solvers.solve(lambda t, y, k: -k * y, 0.0, [0, count], k, **given).ys[-1]

        call = functools.partial(jax.jit(jax.grad(level)), 1e-3)
        seconds.append(min(time_once(call)[0] for _ in range(3)))
    detail = "; ".join(map(show_seconds, seconds))
    return [Row("20,000 jumps over 2,000", seconds[1] / seconds[0], "times", 12, True, detail)]


BENCHMARKS: dict[str, Callable[[], list[Row]]] = {
    "robertson": robertson,
    "brusselator": brusselator,
    "grid-growth": grid_growth,
    "kepler": kepler,
    "cde": cde,
    "jumps": jumps,
}


run = functools.partial(in_float64, BENCHMARKS)


if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        print(table(run([name])), flush=True)
