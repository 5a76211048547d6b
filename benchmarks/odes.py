"""ODE gradients against diffrax and JAX's odeint, at equal accuracy.

Run with `python -m benchmarks.odes [small] [per-sample] [shared] [memory] [work-precision]`.
"""

import functools
import gc
import os
import statistics
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from adjoint import solvers
from adjoint._threads.targets import launcher

from .harness import Row, check_agreement, show_seconds, table, time_in_turn, time_once
from .ode_workloads import (
    CAPPED,
    CONTENDERS,
    DEFAULT,
    DISCRETE,
    ODEINT,
    THROWING,
    WORKLOADS,
    Workload,
    value_and_gradient,
)

NAMES = [*WORKLOADS, "memory", "work-precision"]
TARGETS = {"small": 3.0, "per-sample": 3.0, "shared": 1.3}
REFERENCE = "diffrax Tsit5 checkpoint"


def _flat(gradient) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)]).astype(float)


def _reference(work: Workload) -> np.ndarray:
    """A peer's gradient in float64, at a tolerance far below any that is timed."""
    with jax.enable_x64():
        exact = work.in_float64()
        tolerance = 1e-13 if work.x64 else 1e-8
        gradient = value_and_gradient(REFERENCE, exact)(exact.parameters, exact.y0, tolerance)[1]
        return _flat(gradient)


class Contender:
    """One library's compiled value and gradient of a workload."""

    def __init__(self, name: str, work: Workload, reference: np.ndarray) -> None:
        self.name, self.work, self.reference = name, work, reference
        self.inputs = jax.device_put((work.parameters, work.y0))
        self.compile_seconds, compiled = self.compile()
        self.bytes = compiled.memory_analysis().temp_size_in_bytes
        # Compiled ahead of time, one cannot change its tolerance and the other is slow to call.
        self.function = value_and_gradient(name, work) if name in (ODEINT, THROWING) else compiled

    def compile(self) -> tuple[float, jax.stages.Compiled]:
        """Trace and compile with nothing cached."""
        jax.clear_caches()
        gc.collect()
        jitted, arguments = value_and_gradient(self.name, self.work), self._arguments(1e-3)
        launcher()  # built once for a machine
        with (
            tempfile.TemporaryDirectory() as empty,
            mock.patch.dict(os.environ, XDG_CACHE_HOME=empty),
        ):
            return time_once(lambda: jitted.lower(*arguments).compile())

    def _arguments(self, tolerance: float) -> tuple:
        static = self.name == ODEINT
        return *self.inputs, float(tolerance) if static else jnp.asarray(
            tolerance, self.work.y0.dtype
        )

    def at(self, tolerance: float):
        """A call that has been warmed up, and the relative error of its gradient."""
        call = functools.partial(self.function, *self._arguments(tolerance))
        gap = _flat(call()[1]) - self.reference
        return call, np.linalg.norm(gap) / np.linalg.norm(self.reference)

    def loosest(self, patience: float) -> float | None:
        """The loosest tolerance that is accurate enough, or `None` if one that is too loose
        already takes more than `patience` seconds."""
        for tolerance in self.work.tolerances:
            call, error = self.at(tolerance)
            if error <= self.work.error:
                return tolerance
            if (seconds := time_once(call)[0]) > patience:
                print(
                    f"{self.name} is left out: {show_seconds(seconds)} at an error of {error:.1e}"
                )
                return None
        raise AssertionError(f"{self.name} never gets within {self.work.error:g} of the reference.")


def _at_equal_accuracy(work: Workload) -> tuple[dict, dict, dict]:
    """The contenders that stand a chance, with the tolerance and a call of each."""
    reference, patience = _reference(work), np.inf
    contenders, tolerances = {}, {}
    for name in CONTENDERS:
        contender = Contender(name, work, reference)
        if (tolerance := contender.loosest(patience)) is None:
            continue
        contenders[name], tolerances[name] = contender, tolerance
        if not name.startswith("adjoint"):
            patience = min(patience, 0.1 + 2 * time_once(contender.at(tolerance)[0])[0])
    calls = {name: contenders[name].at(tolerance)[0] for name, tolerance in tolerances.items()}
    return contenders, tolerances, calls


def _compile_in_turn(contenders: list[Contender], rounds: int = 3) -> None:
    """Replace each contender's one compile time by a median."""
    turns = [[contender.compile()[0] for contender in contenders] for _ in range(rounds)]
    for contender, times in zip(contenders, zip(*turns, strict=True), strict=True):
        contender.compile_seconds = statistics.median(times)


def _compare(name: str) -> list[Row]:
    work = WORKLOADS[name]()
    with jax.enable_x64(work.x64):
        contenders, tolerances, calls = _at_equal_accuracy(work)
        seconds = time_in_turn(calls, rounds=9)
        peers = sorted((x for x in seconds if not x.startswith("adjoint")), key=seconds.get)
        rival = next(each for each in peers if each.startswith("diffrax"))
        _compile_in_turn([contenders[each] for each in (DISCRETE, CAPPED, DEFAULT, rival)])

    def describe(each: str) -> str:
        contender = contenders[each]
        return (
            f"{each}: {show_seconds(seconds[each])} at tolerance {tolerances[each]:.1e}, "
            f"compiled in {contender.compile_seconds:.1f} s, {contender.bytes / 2**20:.2f} MiB"
        )

    print(f"{name}, JAX {jax.__version__}", *map(describe, contenders), sep="\n  ", flush=True)

    def speed(each: str, target: float | None) -> Row:
        label = f"ODE {name}, {each.removeprefix('adjoint ')}"
        detail = f"{describe(each)}; {describe(peers[0])}"
        return Row(label, seconds[peers[0]] / seconds[each], "x", target, detail=detail)

    def compiling(each: str, target: float | None) -> Row:
        ours, theirs = (contenders[x].compile_seconds for x in (each, rival))
        label = f"ODE {name}, {each.removeprefix('adjoint ')}, compile time"
        detail = f"{ours:.1f} s; {rival}: {theirs:.1f} s"
        return Row(label, ours / theirs, "of diffrax's", target, at_most=True, detail=detail)

    rows = [speed(DEFAULT, TARGETS[name]), speed(DISCRETE, None), speed(THROWING, None)]
    return [*rows, compiling(DEFAULT, 0.7), compiling(DISCRETE, None), compiling(CAPPED, None)]


def _memory() -> list[Row]:
    """A hundred oscillators, over an interval that takes 100 steps and one that takes 10,000."""
    frequencies, found = np.linspace(0.5, 1, 100), {}

    def loss(w, steps):
        def field(t, y, w):
            return w * y[1], -w * y[0]

        y0, options = (jnp.ones_like(w), jnp.zeros_like(w)), solvers.Options(max_step=0.05)
        sol = solvers.solve(field, y0, [0, steps / 20], w, max_steps=2 * steps, options=options)
        return sol.ys[0][-1].sum(), sol.stats.steps

    with jax.enable_x64():
        for steps in 100, 10_000:
            gradient = jax.jit(jax.grad(functools.partial(loss, steps=steps), has_aux=True))
            compiled = gradient.lower(frequencies).compile()
            seconds, (w_bar, taken) = time_once(functools.partial(compiled, frequencies))
            expected = -steps / 20 * np.sin(frequencies * steps / 20)
            check_agreement(f"The gradient over {steps} steps", w_bar, expected, 1e-5)
            found[int(taken)] = compiled.memory_analysis().temp_size_in_bytes, seconds
    detail = "; ".join(
        f"{steps} steps: {size / 2**20:.2f} MiB, {show_seconds(seconds)}"
        for steps, (size, seconds) in found.items()
    )
    (few, _), (many, _) = found.values()
    return [Row("ODE memory, 10,000 steps over 100", many / few, "times", 1.01, True, detail)]


def _work_precision(path: Path = Path("out/ode_work_precision.png")) -> list[Row]:
    work = WORKLOADS["small"]()
    reference, tolerances = _reference(work), np.logspace(-4, -11, 8)
    names = [name for name in CONTENDERS if name not in (CAPPED, THROWING)]
    with jax.enable_x64():
        contenders = [Contender(name, work, reference) for name in names]
        points = {(c.name, tol): c.at(tol) for c in contenders for tol in tolerances}
        seconds = time_in_turn({key: call for key, (call, _) in points.items()}, 5, 0.02)
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for name in names:
        errors = [points[name, tol][1] for tol in tolerances]
        times = [1e3 * seconds[name, tol] for tol in tolerances]
        axes.loglog(errors, times, "o-" if name.startswith("adjoint") else ".--", label=name)
    axes.set(xlabel="relative error of the gradient", ylabel="value and gradient (ms)")
    axes.set_title("Lotka-Volterra, at tolerances from 1e-4 to 1e-11")
    axes.invert_xaxis()
    axes.legend(fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"Work-precision plot: {path}")
    return []


def run(names: Iterable[str] = NAMES) -> list[Row]:
    jobs = {name: functools.partial(_compare, name) for name in WORKLOADS}
    jobs |= {"memory": _memory, "work-precision": _work_precision}
    names = list(names)
    if unknown := set(names) - set(jobs):
        raise ValueError(f"There is no ODE benchmark {sorted(unknown)}. Choose from {NAMES}.")
    return [row for name in names for row in jobs[name]()]


if __name__ == "__main__":
    print(table(run(sys.argv[1:] or NAMES)))
