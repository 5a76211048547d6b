"""What generated kernels must do on a card before they are trusted: agree with XLA, and race it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._gpu.check import Verdict, best_times
from adjoint._trees import PyTree

from ._problem.options import Event, Jumps, Options, PerSample
from ._solve import solve

_TOLERANCES: dict[type, float] = {np.float64: 1e-5, np.float32: 2e-2}
"""The two round differently, and may then take other steps."""


def _predators(rates: jax.Array, options: Options) -> jax.Array:
    def field(t: jax.Array, y: jax.Array, p: jax.Array) -> jax.Array:
        return y * jnp.stack([p[0] - y[1], y[0] - p[1]])

    y0, ts = jnp.ones_like(rates), np.arange(6.0)
    return solve(field, y0, ts, PerSample(rates), batch=True, throw=False, options=options).ys


def _dosed(rates: jax.Array, options: Options) -> jax.Array:
    """With the rest of what a pass can hold."""

    def field(t: jax.Array, y: jax.Array, p: jax.Array) -> jax.Array:
        return jnp.stack([jnp.where(t < p[0], 1, 0) - p[1] * jnp.tanh(y[0]), 50 * (y[0] - y[1])])

    def one(p: jax.Array) -> jax.Array:
        dose = Jumps([1.5], lambda t, y, p, i: y + 1)
        overflow = Event(lambda t, y, p: y[0] - 0.3, lambda t, y, p: y / 2, direction=-1)
        given: PyTree = {"jumps": dose, "events": overflow, "method": "stiff", "throw": False}
        return solve(field, 0 * p, [0, 1, 8.0], p, options=options, **given).ys

    return jax.vmap(one)(rates)


def _calls(states: Callable, samples: int, dtype: type) -> list[Callable[[], PyTree]]:
    """The value and gradient, by a kernel and by XLA."""
    rates = jnp.asarray(np.random.default_rng(0).uniform(1.1, 1.3, (samples, 2)), dtype)

    def call(backend: PyTree) -> Callable[[], PyTree]:
        options = Options(backend=backend, anchors=16, max_events=4)
        loss = jax.value_and_grad(lambda p: jnp.mean(states(p, options) ** 2))
        return functools.partial(jax.jit(loss), rates)

    return [call("native"), call("xla")]


def _fault(calls: list[Callable[[], PyTree]], dtype: type) -> str:
    for name, found, expected in zip(("value", "gradient"), *(x() for x in calls), strict=True):
        error = np.max(np.abs(found - expected)) / np.max(np.abs(expected))
        if not error <= _TOLERANCES[dtype]:
            return f"its {name} in {np.dtype(dtype)} differed from XLA's by {error:.2g}"
    return ""


def compare(samples: int = 4099) -> Verdict:
    with jax.disable_jit(False), jax.debug_nans(False), jax.transfer_guard("allow"):
        with jax.enable_x64(False):
            if fault := _fault(_calls(_dosed, 33, np.float32), np.float32):
                return Verdict(False, fault)
        with jax.enable_x64(True):
            calls = _calls(_predators, samples, np.float64)
            jax.block_until_ready([call() for call in calls])
            seconds = best_times(*calls)
            # Compared last, when XLA replays any graph that it has recorded.
            fault = _fault(calls, np.float64)
    return Verdict(not fault, fault, *seconds)
