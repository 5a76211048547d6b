"""Fit the Lotka-Volterra model to the lynx and hare pelts of 1900 to 1920.

Run with `python -m examples.lynx_hare`.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize
from tqdm import tqdm

from adjoint import solvers

DATA = Path(__file__).parent / "data" / "lynx_hare.csv"
BEST_FIT = 2.0187
"""The sum of squares that SciPy's solver and least-squares fit reach, to four decimals."""


def field(t, y, rates):
    hare, lynx = y
    birth, predation, death, growth = rates
    return jnp.stack([(birth - predation * lynx) * hare, (growth * hare - death) * lynx])


def populations(logs, years):
    """The unknowns are the logarithms of the four rates and of the two populations in 1900."""
    return solvers.solve(field, jnp.exp(logs[4:]), years, jnp.exp(logs[:4])).ys


def fit(years, pelts):
    @jax.jit
    @jax.value_and_grad
    def misfit(logs):
        return jnp.sum((jnp.log(populations(logs, years)) - jnp.log(pelts)) ** 2)

    # A ten-year cycle about the mean populations.
    rate, (hare, lynx) = 2 * np.pi / 10, pelts.mean(axis=0)
    guess = np.log([rate, rate / lynx, rate, rate / hare, *pelts[0]])
    with tqdm(desc="lynx and hare", unit=" steps") as bar:

        def report(intermediate_result):
            bar.set_postfix(sum_of_squares=f"{intermediate_result.fun:.6f}", refresh=False)
            bar.update()

        return minimize(misfit, guess, jac=True, method="BFGS", tol=1e-4, callback=report)


def plot(years, pelts, logs, path):
    fine = np.linspace(years[0], years[-1], 400)
    curves = populations(logs, fine)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for i, name in enumerate(["hare", "lynx"]):
        axes.plot(fine, curves[:, i], f"C{i}", label=f"{name}, fitted")
        axes.plot(years, pelts[:, i], f"C{i}o", label=f"{name}, counted")
    axes.set(xlabel="year", ylabel="pelts (thousands)", xticks=years[::5], ylim=(0, 100))
    axes.set_title("Lotka-Volterra fitted to Hudson's Bay Company pelts")
    axes.legend(ncols=2, loc="upper center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out")):
    """Return the sum of squares, or exit with an error if it is not the best fit's."""
    table = np.loadtxt(DATA, delimiter=",", comments=["#", "year"])
    years, pelts = table[:, 0], table[:, 1:]
    with jax.enable_x64():
        result = fit(years, pelts)
        plot(years, pelts, result.x, out / "lynx_hare.png")
    a, b, c, d, hare, lynx = np.exp(result.x)
    print(f"hare' = ({a:.5f} - {b:.6f} lynx) hare, from {hare:.3f}")
    print(f"lynx' = ({d:.6f} hare - {c:.5f}) lynx, from {lynx:.4f}")
    print(f"Sum of squares {result.fun:.6f}. Plot: {out / 'lynx_hare.png'}")
    if round(result.fun, 4) != BEST_FIT:
        sys.exit(f"The fit missed the sum of squares {BEST_FIT}.")
    return result.fun


if __name__ == "__main__":
    main()
