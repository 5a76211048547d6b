"""Random piecewise-linear systems, and their exact solutions and gradients.

In `z = (y, t, 1)` each mode is `z' = M z`, and each switch and event is the zero of `row @ z`. The
solution is a product of matrix exponentials. Its gradient is taken by a complex step, with the
crossings found again by Newton's method, so it shares no formula with the solver.
"""

import itertools

import numpy as np
from scipy.linalg import expm
from scipy.optimize import brentq

SIZE, SWITCHES, EVENT = 2, 4, 4
"""Switches 0 and 1 open and close a window in time. The others, and the event, see the state."""

_MOST_EVENTS, _MOST_CROSSINGS, _GRID = 256, 3000, 128


class Slides(Exception):
    """The solution stays on a switch, or fires events without end. It has no gradient."""


def draw(rng):
    """The system's numbers, all of which are trained."""
    turn = rng.normal() * 2 * np.array([[0, 1], [-1, 0]])
    opens, width = rng.uniform(0, 3), 10 ** rng.uniform(-6, 0.3)
    strength = 10 ** rng.uniform(-2, 0, (3, 1))
    pushes = rng.normal(size=(3, SIZE)) * strength
    pushes[0] /= np.sqrt(width)
    return {
        "y0": rng.normal(size=SIZE),
        "ts": np.append(0, np.sort(rng.uniform(0.5, 4, 2))),
        "matrix": turn + rng.normal(size=(SIZE, SIZE)) * 0.4,
        "changes": rng.normal(size=(3, SIZE, SIZE)) * strength[:, None] * 0.5,
        "pushes": pushes,
        "window": np.array([opens, opens + width]),
        "planes": rng.normal(size=(3, SIZE + 2))
        * [[1, 1, 0, 0.5], [1, 1, 0.3, 0.5], [1, 1, 0.1, 1]],
        "kick": rng.normal(size=SIZE) * 0.5,
    }


def _rows(p):
    of_time = [[0] * SIZE + [1, -edge] for edge in p["window"]]
    return np.concatenate([of_time, p["planes"]])


def _generator(p, signs):
    on = np.array([signs[0] and not signs[1], signs[2], signs[3]])
    m = np.zeros((SIZE + 2, SIZE + 2), p["matrix"].dtype)
    m[:SIZE, :SIZE] = p["matrix"] + np.tensordot(on, p["changes"], 1)
    m[:SIZE, -1], m[SIZE, -1] = on @ p["pushes"], 1
    return m


def _first_zero(m, rows, z, span):
    """When the first of `rows @ z` turns negative within `span`, and which."""
    step, states = expm(m * span / _GRID), [z]
    for _ in range(_GRID):
        states.append(step @ states[-1])
    times, first = np.linspace(0, span, _GRID + 1), (span, None)
    for which, row in enumerate(rows):

        def at(s, row=row):
            return row @ expm(m * s) @ z

        values, slopes = states @ row, states @ (row @ m)
        for i in np.flatnonzero((values[1:] < 0) | ((slopes[:-1] < 0) & (slopes[1:] > 0))):
            low, high = times[i : i + 2]
            if slopes[i] * slopes[i + 1] < 0:
                turn = brentq(at, low, high, (row @ m,))
                low, high = (low, turn) if slopes[i] < 0 else (turn, high)
            if at(high) < 0:
                root = brentq(at, low, high, xtol=1e-15) if at(low) > 0 else low
                first = min(first, (root, which), key=lambda found: found[0])
                break
    return first


def itinerary(p, direction, stops):
    """Each smooth piece's mode and length, and what ends it: a row, or `None` for a save."""
    rows, z, pieces = _rows(p), np.append(p["y0"], [p["ts"][0], 1]), []
    signs = rows @ z > 0
    for end in p["ts"][1:]:
        which = 0
        while which is not None:
            m, inward = _generator(p, signs), rows * np.where(signs, 1, -1)[:, None]
            length, which = _first_zero(m, inward, z, end - z[SIZE])
            fires = which == EVENT and direction != (1 if signs[EVENT] else -1)
            pieces.append((signs, length, which, fires))
            z = expm(m * length) @ z
            if fires and stops:
                return pieces
            if fires:
                z[:SIZE] += p["kick"]
                signs = rows @ z > 0
            elif which is not None:
                signs = signs ^ (np.arange(len(rows)) == which)
                if inward[which] @ _generator(p, signs) @ z > 0:
                    raise Slides
            if len(pieces) > _MOST_CROSSINGS or sum(piece[3] for piece in pieces) > _MOST_EVENTS:
                raise Slides
    return pieces


def saved_states(p, pieces, stops):
    """Along a given itinerary. It is analytic in `p`."""
    rows, z, saved = _rows(p), np.append(p["y0"], [p["ts"][0], 1]), [p["y0"]]
    for signs, length, which, fires in pieces:
        m = _generator(p, signs)
        if which is None:
            length = p["ts"][len(saved)] - z[SIZE]
        else:
            near = expm(m * length) @ z
            length -= (rows[which] @ near) / (rows[which] @ m @ near)
        z = expm(m * length) @ z
        if which is None:
            saved.append(z[:SIZE])
        if fires and not stops:
            z = z + np.append(p["kick"], [0, 0])
    return np.array(saved + [z[:SIZE]] * (len(p["ts"]) - len(saved)))


def jacobian(p, pieces, stops):
    """Of the saved states, with a row for each number of `p` in the order of its keys."""
    found = []
    for name in sorted(p):
        for index in itertools.product(*map(range, p[name].shape)):
            moved = {key: value.astype(complex) for key, value in p.items()}
            moved[name][index] += 1e-30j
            found.append(saved_states(moved, pieces, stops).imag * 1e30)
    return np.array(found)
