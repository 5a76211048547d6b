"""The features of a random field, in NumPy: what each spelling of `spellings.py` means.

A feature is a function of the distance `z` from its place, and of its width `w`. It is smooth
except perhaps at 0 and ±w, and analytic in between, so that a complex step differentiates it.
"""

import numpy as np
from scipy.special import erf


def _ramp(z):
    return z * (z.real > 0)


def _size(z):
    return z * np.sign(z.real)


def _sigmoid(s):
    return (1 + np.tanh(s / 2)) / 2


def _sech(s):
    tail = np.exp(-_size(s))
    return 2 * tail / (1 + tail**2)


SHARP = {
    "step": lambda z, w: (z.real > 0) + 0 * z,
    "ramp": lambda z, w: _ramp(z),
}
"""These have no width."""

LAYERS = {
    "tanh": lambda z, w: _sigmoid(2 * z / w),
    "sigmoid": lambda z, w: _sigmoid(z / w),
    "erf": lambda z, w: (1 + erf(z / w)) / 2,
    "arctan": lambda z, w: 0.5 + np.arctan(z / w) / np.pi,
    "clip": lambda z, w: np.where(z.real > np.real(w), 1, _ramp(z) / w),
    "root": lambda z, w: (1 + z / np.sqrt(z**2 + w**2)) / 2,
    "quotient": lambda z, w: (1 + z / (_size(z) + w)) / 2,
}
"""Continuous steps from 0 to 1."""

PULSES = {
    "gaussian": lambda z, w: np.exp(-((z / w) ** 2) / 2) / (w * np.sqrt(2 * np.pi)),
    "sech": lambda z, w: _sech(z / w) / (np.pi * w),
    "lorentzian": lambda z, w: w / (np.pi * (z**2 + w**2)),
    "sigmoids": lambda z, w: (_sigmoid(z / w + 1) - _sigmoid(z / w - 1)) / (2 * w),
    "box": lambda z, w: (abs(z.real) < w) / (2 * w) + 0 * z,
}
"""Each has an area of 1, so that it matters however narrow it is."""

SHAPES = SHARP | LAYERS | PULSES
