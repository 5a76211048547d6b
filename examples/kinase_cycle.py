"""Fit the rates of a phosphorylation cycle to its steady states.

A kinase adds a phosphate to a substrate, and a phosphatase removes it (Goldbeter and Koshland, PNAS
78, 1981). The network is closed, so each steady state depends on the three amounts that were mixed.
The data are simulated. Run with `python -m examples.kinase_cycle`.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import least_squares

from adjoint import solvers

NAMES = "binding to the kinase", "binding to the phosphatase", "turnover of the kinase"
TRUE_RATES = np.array([12.0, 5.0, 0.6])
SUBSTRATES, PHOSPHATASE, NOISE = (0.3, 2.0, 10.0), 0.1, 0.02


def field(t, y, rates):
    """Mass action. Each complex also falls apart, and the phosphatase's turns over, at rate 1."""
    on_kinase = rates[0] * y["plain"] * y["kinase"] - y["with kinase"]
    on_phosphatase = rates[1] * y["modified"] * y["phosphatase"] - y["with phosphatase"]
    added, removed = rates[2] * y["with kinase"], y["with phosphatase"]
    return {
        "plain": removed - on_kinase,
        "modified": added - on_phosphatase,
        "kinase": added - on_kinase,
        "phosphatase": removed - on_phosphatase,
        "with kinase": on_kinase - added,
        "with phosphatase": on_phosphatase - removed,
    }


@jax.jit
def modified_share(logs, kinase):
    """At steady state, for each amount of substrate and each amount of kinase."""
    substrate, kinase = (
        x.ravel() for x in jnp.meshgrid(jnp.array(SUBSTRATES), kinase, indexing="ij")
    )
    y0 = dict.fromkeys(["modified", "with kinase", "with phosphatase"], 0 * kinase)
    y0 |= {"plain": substrate, "kinase": kinase, "phosphatase": PHOSPHATASE + 0 * kinase}
    y = solvers.steady_state(field, y0, jnp.exp(logs), batch=True).y
    return ((y["modified"] + y["with phosphatase"]) / substrate).reshape(len(SUBSTRATES), -1)


def plot(kinase, data, fitted, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for substrate, seen, curve in zip(SUBSTRATES, data, fitted, strict=True):
        (line,) = axes.semilogx(kinase, curve, label=f"substrate {substrate:g}")
        axes.plot(kinase, seen, ".", color=line.get_color())
    axes.set(xlabel="kinase", ylabel="share of the substrate that is modified")
    axes.set_title("The switch sharpens as the substrate saturates the enzymes")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out")):
    """Return the fitted rates."""
    kinase = np.geomspace(0.02, 1.5, 40)
    with jax.enable_x64():
        exact = np.array(modified_share(np.log(TRUE_RATES), kinase))
        data = exact + NOISE * np.random.default_rng(0).normal(size=exact.shape)

        def misfit(logs):
            return (modified_share(logs, kinase) - data).ravel()

        result = least_squares(misfit, np.zeros(3), jax.jit(jax.jacfwd(misfit)), bounds=(-5, 5))
    plot(kinase, data, data + result.fun.reshape(data.shape), out / "kinase_cycle.png")
    for name, found, true in zip(NAMES, np.exp(result.x), TRUE_RATES, strict=True):
        print(f"{name}: {found:.3g} (simulated with {true:g})")
    print(f"Plot: {out / 'kinase_cycle.png'}")
    if not result.success:
        sys.exit(f"The optimiser stopped early: {result.message}")
    return np.exp(result.x)


if __name__ == "__main__":
    main()
