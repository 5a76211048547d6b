"""Fit a saturable drug model to each of ten thousand subjects, all at once.

The data are simulated. Each subject has three parameters of their own, which a prior pulls toward
the population's mean, and that mean is fitted too. Each subject's solve gets a thread.

Run with `python -m examples.ten_thousand_subjects`.
"""

import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

from adjoint import solvers

NAMES = "absorption (1/h)", "greatest elimination (mg/h)", "volume (L)"
TYPICAL, SPREAD, NOISE = np.log([1.0, 12.0, 30.0]), 0.3, 0.03
TIMES = np.array([0, 0.25, 0.5, 1, 2, 4, 8, 12, 20])
DOSE, SATURATION = 300.0, 4.0


def field(t, amounts, parameters):
    (absorption, greatest, volume), (gut, blood) = parameters, amounts
    elimination = greatest * blood / (SATURATION * volume + blood)
    return -absorption * gut, absorption * gut - elimination


def log_concentrations(logarithms):
    """Of one subject."""
    parameters = jnp.exp(logarithms)
    _, blood = solvers.solve(field, (DOSE, 0.0), TIMES, parameters, rtol=1e-5, atol=1e-4).ys
    return jnp.log(blood[1:] / parameters[2])


def misfit(logarithms, measured):
    residuals = (jax.vmap(log_concentrations)(logarithms) - measured) / NOISE
    deviations = (logarithms - logarithms.mean(axis=0, keepdims=True)) / SPREAD
    return (jnp.sum(residuals**2) + jnp.sum(deviations**2)) / 2


def fit(measured, rounds=120):
    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, rounds), b1=0.8, b2=0.8)

    @jax.jit
    def step(logarithms, state):
        updates, state = optimiser.update(jax.grad(misfit)(logarithms, measured), state)
        return logarithms + updates, state

    logarithms = jnp.tile(jnp.log(jnp.array([2.0, 8, 40])), (len(measured), 1))
    state = optimiser.init(logarithms)
    for path in solvers.backend_info(step, logarithms, state):
        print(f"The {path.name} is {path.backend}. {path.detail}")
    for _ in range(rounds):
        logarithms, state = step(logarithms, state)
    return np.asarray(logarithms)


def plot(true, fitted, path):
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    for axes, name, *pair in zip(figure.subplots(1, 3), NAMES, true.T, fitted.T, strict=True):
        axes.plot(*np.exp(pair), ".", markersize=1)
        axes.set(title=name, xlabel="true", ylabel="fitted")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out"), subjects=10_000):
    """Return each parameter's correlation with the truth, or exit with an error if one is poor."""
    rng, start = np.random.default_rng(0), time.perf_counter()
    true = rng.normal(TYPICAL, SPREAD, (subjects, 3))
    with jax.enable_x64():
        exact = jax.jit(jax.vmap(log_concentrations))(true)
        fitted = fit(exact + rng.normal(0, NOISE, exact.shape))
    print(f"Fitted {subjects} subjects in {time.perf_counter() - start:.0f} s.")
    correlations = [np.corrcoef(*pair)[0, 1] for pair in zip(true.T, fitted.T, strict=True)]
    for name, mean, correlation in zip(NAMES, fitted.mean(axis=0), correlations, strict=True):
        print(f"{name}: typically {np.exp(mean):.3g}; correlation with the truth {correlation:.3f}")
    plot(true, fitted, path := out / "ten_thousand_subjects.png")
    print(f"Plot: {path}")
    if min(correlations) < 0.9:
        sys.exit("The fit did not recover the subjects' parameters.")
    return correlations


if __name__ == "__main__":
    main()
