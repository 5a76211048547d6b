"""`python -m benchmarks [names]` times everything, and writes a table and a plot to out/."""

import argparse
import importlib.metadata
import os
import platform
from pathlib import Path

import jax
import matplotlib.pyplot as plt

from adjoint import circuits as qc

from . import (
    changing_circuits,
    circuits,
    dynamics,
    equations,
    modelling,
    odes,
    open_systems,
    pennylane_device,
    training,
)
from .harness import Row, table
from .ode_workloads import WORKLOADS as ODE_WORKLOADS

OUT = Path("out")
_PACKAGES = "jax", "diffrax", "pennylane-lightning", "qulacs"


def describe_machine() -> str:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    has_peer = os.access(os.environ.get("MINDQUANTUM_PYTHON", ""), os.X_OK)
    return (
        f"{os.cpu_count()} cores, {platform.machine()}, {qc.backend_info().detail}; {versions}"
        + ("" if has_peer else "; MindQuantum was not installed, and is left out")
    )


def plot(rows: list[Row], path: Path) -> None:
    ratios = [row for row in reversed(rows) if row.unit == "x"]
    figure, axes = plt.subplots(figsize=(9, 1.2 + 0.3 * len(ratios)), layout="constrained")
    colours = ["tab:red" if row.met is False else "tab:blue" for row in ratios]
    places = range(len(ratios))
    bars = axes.barh(places, [row.figure for row in ratios], color=colours, log=True)
    axes.bar_label(bars, fmt="{:.3g}", padding=3)
    axes.scatter([row.target for row in ratios], places, marker="|", s=250, c="k", label="target")
    axes.set_yticks(places, [row.workload for row in ratios])
    axes.set(xlabel="times as fast as the fastest peer", xlim=(0.3, None))
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    groups = dict.fromkeys(circuits.BENCHMARKS, circuits.run)
    groups |= dict.fromkeys(changing_circuits.BENCHMARKS, changing_circuits.run)
    groups |= dict.fromkeys(dynamics.BENCHMARKS, dynamics.run)
    groups |= dict.fromkeys(open_systems.BENCHMARKS, open_systems.run)
    groups |= dict.fromkeys(modelling.BENCHMARKS, modelling.run)
    groups |= dict.fromkeys(equations.BENCHMARKS, equations.run)
    groups |= dict.fromkeys(training.BENCHMARKS, training.run)
    groups |= {
        "pennylane": lambda _: pennylane_device.run(pennylane_device.BENCHMARKS),
        "odes": lambda _: odes.run(),
    }
    groups |= dict.fromkeys(ODE_WORKLOADS, odes.run)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(groups))
    names = parser.parse_args().names or [name for name in groups if name not in ODE_WORKLOADS]
    if unknown := sorted(set(names) - set(groups)):
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from: {', '.join(groups)}.")

    OUT.mkdir(exist_ok=True)
    rows: list[Row] = []
    for name in names:
        rows += groups[name]([name])
        jax.clear_caches()
        (OUT / "benchmarks.md").write_text(f"{describe_machine()}\n\n{table(rows)}\n")
    plot(rows, OUT / "benchmarks.png")
    print((OUT / "benchmarks.md").read_text())


if __name__ == "__main__":
    main()
