"""`python -m benchmarks.gpu_counts [names]` counts what XLA would have an H100 do, with no card.

All but the ensembles are in 32 bits. A transfer is one read or one write of a whole state.
"""

import argparse
import dataclasses
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adjoint import circuits as qc
from adjoint import solvers

from . import ode_workloads, training, workloads
from .h100 import compile_for_h100, generated_kernels, what_is_missing
from .hlo_counts import Module


@dataclasses.dataclass
class Row:
    launches: float
    decisions: float
    transfers: float | None = None
    states_held: float | None = None

    def __str__(self) -> str:
        figures = self.transfers, self.launches, self.decisions, self.states_held
        forms = ",.0f", ",.0f", ",.0f", ",.1f"
        cells = ("" if x is None else format(x, f) for x, f in zip(figures, forms, strict=True))
        return " | ".join(cells)


def count_circuit(work: workloads.Workload) -> tuple[Row, str]:
    """Its counts, and the compiled program's text."""
    circuit, observable = work.circuit(), work.observable()

    def energy(angles: jax.Array) -> jax.Array:
        return qc.expval(circuit.with_angles(angles), observable, backend="xla")

    compiled = compile_for_h100(jax.value_and_grad(energy), np.float32(work.angles))
    counts, state = Module(text := compiled.as_text()).counts(), 8 << work.qubits
    held = compiled.memory_analysis().temp_size_in_bytes / state
    return Row(counts.launches, counts.decisions, counts.traffic / state, held), text


def count_step(backward: bool) -> tuple[Row, str]:
    """One step of the shared neural ODE, with one trip of each loop inside it."""
    work = ode_workloads.WORKLOADS["shared"]()

    def loss(parameters: Any, y0: jax.Array) -> jax.Array:
        solve = ode_workloads.CONTENDERS[ode_workloads.DEFAULT]
        return jnp.mean(solve(work, parameters, y0, 1e-4) ** 2)

    fn = jax.value_and_grad(loss) if backward else loss
    module = Module(text := compile_for_h100(fn, work.parameters, work.y0).as_text())
    counts = module.one_trip(module.busiest_open_loop())
    return Row(counts.launches, counts.decisions), text


def count_ensemble(stiff: bool, samples: int = 65536) -> tuple[Row, str]:
    """A whole value and gradient, in float64. NVRTC's time and its report go to standard error."""
    problem = (training.robertson_ensemble if stiff else training.predator_ensemble)(samples)
    field, y0, ts, rates = problem

    def loss(rates: jax.Array, y0: jax.Array) -> jax.Array:
        given = {"batch": True, "throw": False, "rtol": 1e-7, "atol": 1e-7}
        given["method"] = "stiff" if stiff else "dopri5"
        return jnp.mean(solvers.solve(field, y0, ts, solvers.PerSample(rates), **given).ys ** 2)

    with jax.enable_x64(), generated_kernels() as builds:
        text = compile_for_h100(jax.value_and_grad(loss), rates, y0).as_text()
    for seconds, log in builds:
        sizes = ", ".join(re.findall(r"\d+ bytes stack frame|\d+ registers", log))
        print(f"NVRTC took {seconds:.1f} s: {sizes}", file=sys.stderr)
    counts = Module(text).counts()
    return Row(counts.launches, counts.decisions), text


WORKLOADS: dict[str, Callable[[], tuple[Row, str]]] = {
    "layered-26": lambda: count_circuit(workloads.layered(26)),
    "unstructured-24": lambda: count_circuit(workloads.unstructured(0, qubits=24)),
    "water-14": lambda: count_circuit(workloads.water()),
    "ode-step": lambda: count_step(backward=False),
    "ode-backward-step": lambda: count_step(backward=True),
    "ensemble": lambda: count_ensemble(stiff=False),
    "stiff-ensemble": lambda: count_ensemble(stiff=True),
}


def main() -> None:
    known = list(WORKLOADS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(known))
    parser.add_argument("--hlo", type=Path, metavar="FOLDER", help="save the compiled programs")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - set(known)):
        parser.error(f"there is no workload {unknown[0]!r}. Choose from: {', '.join(known)}.")
    # Otherwise the plugin asks for a driver and for cuDNN.
    jax.config.update("jax_platforms", "cpu")
    if missing := what_is_missing():
        sys.exit(missing)

    print("| Workload | Transfers | Launches | Decisions | States held |\n|---|---|---|---|---|")
    for name in arguments.names or known:
        row, text = WORKLOADS[name]()
        print(f"| {name} | {row} |", flush=True)
        if arguments.hlo:
            arguments.hlo.mkdir(parents=True, exist_ok=True)
            (arguments.hlo / f"{name}.txt").write_text(text)


if __name__ == "__main__":
    main()
