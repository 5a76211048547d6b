"""Fixed steps, a DAE and an SDE: `python -m benchmarks.equations [names]`."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import casadi
import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from adjoint import solvers

from .harness import Row, check_agreement, in_float64, show_seconds, table, time_in_turn, time_once
from .modelling import sundials
from .ode_race import ours, race
from .ode_workloads import WORKLOADS, mlp, robertson_rates

States = Callable[[Any], jax.Array]


def dae() -> list[Row]:
    def rows(stack: Callable, exp: Callable, y: Any, p: Any) -> Any:
        rates = robertson_rates(stack, exp, y, p)
        return stack([rates[0], rates[1], y[0] + y[1] / 1e4 + y[2] - 1])

    y0, ts, p = np.eye(3)[0], np.r_[0, np.logspace(-3, 5, 15)], np.log([0.04, 3e7, 1e4])
    symbolic = functools.partial(rows, casadi.vcat, casadi.exp)
    contenders = ours(lambda t, y, p: rows(jnp.stack, jnp.exp, y, p), y0, ts, p, mass=[1, 1, 0])
    # Its adjoint finds no consistent start on this problem.
    contenders["IDAS forward"] = sundials(symbolic, y0, ts, p, False, constraints=1)
    return race("dae", contenders, 1e-5, 5, 1e-10)


def _timed(
    label: str, contenders: dict[str, States], parameters: Any, target: float, *on_other_paths: str
) -> list[Row]:
    """The first contender is ours. The loss is the mean square of the saved states."""
    parameters, calls, notes, gradients = jax.device_put(parameters), {}, {}, {}
    for name, states in contenders.items():
        both = jax.jit(jax.value_and_grad(lambda p, states=states: jnp.mean(states(p) ** 2)))
        compiling, compiled = time_once(lambda both=both: both.lower(parameters).compile())
        calls[name] = functools.partial(compiled, parameters)
        gradients[name], held = calls[name]()[1], compiled.memory_analysis().temp_size_in_bytes
        notes[name] = f"compiled in {compiling:.1f} s, {held / 2**20:.3g} MiB"
        if name not in on_other_paths:
            check_agreement(name, gradients[name], gradients["adjoint"], 1e-3)
    seconds = time_in_turn(calls, rounds=5)
    detail = "; ".join(f"{name} {show_seconds(seconds[name])}, {notes[name]}" for name in calls)
    own = seconds.pop("adjoint")
    return [Row(label, min(seconds.values()) / own, "x", target, detail=detail)]


def _rk4(name: str, steps: int) -> list[Row]:
    work = WORKLOADS[name]()
    ts = np.asarray(work.ts)
    h, between = float(ts[-1]) / steps, steps // (len(ts) - 1)

    def by_adjoint(p: Any) -> jax.Array:
        given = {"method": "rk4", "options": solvers.Options(fixed_step=h), "throw": False}
        return solvers.solve(work.field, work.y0, ts, p, **given).ys

    def by_scan(nested: bool, p: Any) -> jax.Array:
        def step(y: jax.Array, _: None) -> tuple[jax.Array, None]:
            a = work.field(0, y, p)
            b = work.field(0, y + h / 2 * a, p)
            c = work.field(0, y + h / 2 * b, p)
            return y + h / 6 * (a + 2 * b + 2 * c + work.field(0, y + h * c, p)), None

        def to_save(y: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            y, _ = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), y, length=between)
            return y, y

        outer = jax.checkpoint(to_save, prevent_cse=False) if nested else to_save
        _, ys = jax.lax.scan(outer, jnp.asarray(work.y0), length=len(ts) - 1)
        return jnp.concatenate([work.y0[None], ys])

    contenders = {
        "adjoint": by_adjoint,
        "scan with a checkpoint for each step": functools.partial(by_scan, False),
        "scan with two levels": functools.partial(by_scan, True),
    }
    with jax.enable_x64(work.x64):
        return _timed(f"rk4, {name}, {steps} steps", contenders, work.parameters, 1)


def rk4() -> list[Row]:
    sizes = ("small", 1000), ("shared", 100), ("shared", 1000), ("per-sample", 100)
    return [row for name, steps in sizes for row in _rk4(name, steps)]


def neural_sde(paths: int = 256, steps: int = 1000) -> list[Row]:
    work, key = WORKLOADS["shared"](), jax.random.key(0)
    y0 = np.float32(np.random.default_rng(1).normal(size=(paths, 8)))
    ts, parameters = np.asarray(work.ts), (work.parameters, np.full(8, 0.3, np.float32))
    h = float(ts[-1]) / steps

    def drift(t: jax.Array, y: jax.Array, p: Any) -> jax.Array:
        return mlp(t, y, p[0])

    def diffusion(t: jax.Array, y: jax.Array, p: Any) -> jax.Array:
        return jnp.broadcast_to(p[1], y.shape) * jax.nn.sigmoid(y)

    def by_adjoint(p: Any) -> jax.Array:
        return solvers.solve_sde(
            drift, diffusion, y0, ts, key, p, step=h, batch=True, throw=False
        ).ys

    class Diagonal(diffrax.ControlTerm):
        """For all the paths as one state, which is quicker than `vmap`."""

        def prod(self, vf: jax.Array, control: jax.Array) -> jax.Array:
            return vf * control

    def by_diffrax(path: Any, adjoint: Any, p: Any) -> jax.Array:
        terms = diffrax.MultiTerm(diffrax.ODETerm(drift), Diagonal(diffusion, path))
        control = diffrax.StepTo(np.linspace(0, ts[-1], steps + 1, dtype=np.float32))
        return diffrax.diffeqsolve(
            terms, diffrax.Euler(), ts[0], ts[-1], None, jnp.asarray(y0), p,
            saveat=diffrax.SaveAt(ts=ts), stepsize_controller=control, adjoint=adjoint,
            max_steps=steps, throw=False,
        ).ys  # fmt: skip

    class SteppedPath(diffrax.AbstractPath):
        """One draw for each step. diffrax's own `UnsafeBrownianPath` has no reverse mode."""

        draw: Callable
        t0, t1 = -math.inf, math.inf

        def evaluate(self, t0: Any, t1: Any = None, left: bool = True, **_: Any) -> jax.Array:
            return h**0.5 * self.draw(jnp.round(t0 / h).astype(jnp.int32))

    # The increments of adjoint's paths, which are drawn before the timing begins.
    every_time = np.linspace(0, float(ts[-1]), steps + 1)
    still, unit = (lambda t, y, _, x=x: jnp.full_like(y, x) for x in (0, 1))
    motion = solvers.solve_sde(still, unit, 0 * y0, every_time, key, step=h, batch=True).ys
    stored = jnp.diff(motion, axis=1).swapaxes(0, 1) / h**0.5

    def at_once(step: jax.Array) -> jax.Array:
        return jax.random.normal(jax.random.fold_in(key, step), y0.shape)

    shape = jax.ShapeDtypeStruct(y0.shape, y0.dtype)
    tree = diffrax.VirtualBrownianTree(0, float(ts[-1]), h / 2, shape, key)
    every_step = diffrax.RecursiveCheckpointAdjoint(steps)
    contenders = {
        "adjoint": by_adjoint,
        "diffrax, stored noise": functools.partial(
            by_diffrax, SteppedPath(lambda step: stored[step]), every_step
        ),
        "diffrax, one draw": functools.partial(by_diffrax, SteppedPath(at_once), every_step),
        "diffrax, tree": functools.partial(by_diffrax, tree, every_step),
    }
    with jax.enable_x64(False):
        return _timed("neural-sde", contenders, parameters, 2, *list(contenders)[2:])


BENCHMARKS: dict[str, Callable[[], list[Row]]] = {"rk4": rk4, "dae": dae, "neural-sde": neural_sde}


run = functools.partial(in_float64, BENCHMARKS)


if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        print(table(run([name])), flush=True)
