"""Small systems with closed forms. Tests share them, and so share their compiled solves."""

import jax.numpy as jnp

TOLERANCES = {"rtol": 1e-8, "atol": 1e-8}
TIGHT = {"rtol": 1e-10, "atol": 1e-12}


def decay(t, y, k):
    return -k * y


def oscillator(t, y, w):
    return jnp.stack([y[1], -w * w * y[0]])


def oral_dose(t, y, k):
    return jnp.stack([-k * y[0], k * y[0] - 0.1 * y[1]])


def concentration(k, t=24.0, dose=100.0):
    """The second entry of `oral_dose` from `(dose, 0)`."""
    return dose * k / (k - 0.1) * (jnp.exp(-0.1 * t) - jnp.exp(-k * t))


def fall(t, y, g):
    return jnp.stack([y[1], -g + 0 * t])


def lotka_volterra(t, y, p):
    return jnp.stack([(p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]])
