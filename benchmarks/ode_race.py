"""Times ODE gradients at equal accuracy.

The loss is the mean square of the saved states. A contender is a function from a tolerance to a
call that gives the gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from adjoint import solvers

from .harness import Row, show_seconds, time_in_turn, time_once

Contender = Callable[[float], Callable[[], Any]]


def jitted(states: Callable[..., jax.Array], parameters: Any) -> Contender:
    gradient = jax.jit(jax.value_and_grad(lambda p, tol: jnp.mean(states(p, tol) ** 2)))
    parameters = jax.device_put(parameters)
    return lambda tolerance: lambda: gradient(parameters, float(tolerance))[1]


def ours(field: Callable, y0: Any, ts: Any, parameters: Any, **given: Any) -> dict[str, Contender]:
    def states(gradient: str, p: Any, tolerance: float) -> jax.Array:
        own = {"rtol": tolerance, "atol": tolerance, "gradient": gradient, "throw": False} | given
        args = own.pop("args", lambda p: p)(p)
        read = own.pop("read", lambda ys: ys)
        return read(solvers.solve(field, y0, ts, args, **own).ys)

    gradients = "continuous", "discrete"
    return {name: jitted(functools.partial(states, name), parameters) for name in gradients}


def with_diffrax(
    field: Callable, solver: Any, y0: Any, ts: Any, args: Any, **control: Any
) -> jax.Array:
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field), solver, ts[0], ts[-1], None, y0, args,
        saveat=diffrax.SaveAt(ts=ts),
        adjoint=diffrax.RecursiveCheckpointAdjoint(control.pop("checkpoints", 1024)),
        stepsize_controller=diffrax.PIDController(**control),
        throw=False,
    ).ys  # fmt: skip


def race(
    label: str, field: dict[str, Contender], error: float, target: float, tightest: float
) -> list[Row]:
    """The reference is the first peer's gradient at the `tightest` tolerance. Each contender runs
    at the loosest tolerance that brings it within `error` of that."""

    def flat(gradient: Any) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)])

    peers = list(field)[2:]
    first = {name: time_once(contender(error))[0] for name, contender in field.items()}
    expected, calls = flat(field[peers[0]](tightest)()), {}
    for name, contender in field.items():
        for tolerance in np.geomspace(
            10 * error, tightest, 1 + round(2 * np.log10(10 * error / tightest))
        ):
            gap = flat((call := contender(tolerance))()) - expected
            if np.linalg.norm(gap) <= error * np.linalg.norm(expected):
                calls[name] = call
                break
        else:
            raise AssertionError(f"{name} never gets within {error:g} of the reference.")
    seconds = time_in_turn(calls, rounds=3)

    def describe(name: str) -> str:
        return f"{name} {show_seconds(seconds[name])}, first call {first[name]:.1f} s"

    best, detail = min(map(seconds.get, peers)), "; ".join(map(describe, peers))
    return [
        Row(
            f"{label}, {name}",
            best / seconds[name],
            "x",
            goal,
            detail=f"{describe(name)}; {detail}",
        )
        for name, goal in [("continuous", target), ("discrete", None)]
    ]
