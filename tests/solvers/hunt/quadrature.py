"""Systems that reduce to quadrature, and their solutions and gradients in NumPy.

Each has a coordinate `u` that only grows, and a term `e(u)` made of features at known places. The
time and the state are integrals over `u`, taken on Gauss panels that shrink geometrically towards
each feature. A node is held as an offset from its feature, so no width is lost to rounding.

Gradients come from a complex step, in which the panels move with the features. So nothing steep is
ever differentiated, and a jump needs no formula of its own.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from .shapes import SHAPES, SHARP

_NODES, _WEIGHTS = legendre.leggauss(12)
_RUNNING = legendre.legval(
    _NODES, legendre.legint(np.linalg.inv(legendre.legvander(_NODES, 11)), lbnd=-1)
)
"""Takes the values at a panel's nodes to the integrals from its left end to each node."""


class Model(NamedTuple):
    system: str
    kinds: tuple[str, ...]
    """Of the features."""
    term: str
    """The source of `e`, from the features `a`, `b` and `c`, each already times its height."""


SYSTEMS = {
    "friction": ("x", "[e]"),
    "ball": ("x", "[y, e]"),
    "forced": ("t", "[e - x]"),
    "tank": ("x", "[e * (1 - full)]"),
    "decay": ("t", "[-(1 + e) * x]"),
    "front": ("x - t", "[1 + e]"),
    "meter": ("x", "[1 + 0 * x, e - y]"),
}
"""The source of `u`, and of the field of the state `(x,)` or `(x, y)`. A tank's last feature is
`full`: a step, at which the state comes to rest."""


def term(model, features, heights, xp):
    """The value of `e`, in NumPy or in JAX."""
    names = {name: getattr(xp, name) for name in ("exp", "sin", "sqrt", "stack", "tanh")}
    scaled = (height * feature for height, feature in zip(heights, features, strict=True))
    return eval(model.term, names | dict(zip("abcd", scaled, strict=False)))


class _Panels:
    """From the first of `marks` to the last. Arrays have the axes (complex step, panel, node)."""

    def __init__(self, marks, places, widths):
        anchors = np.concatenate([marks, places], 1)
        edges = [(i, 0.0) for i in range(anchors.shape[1])]
        for i, width in enumerate(widths, marks.shape[1]):
            edges += [(i, side * width * 3.0**k) for side in (-1, 1) for k in range(-1, 30)]
        anchor, offset = map(np.array, zip(*edges, strict=True))
        at = anchors[0, anchor].real + offset
        order = np.argsort(at)
        order = order[(at[order] >= at[0]) & (at[order] <= at[marks.shape[1] - 1])]
        base, offset = anchors[:, anchor[order], None], offset[order, None]
        self._half = (np.diff(base, axis=1) + np.diff(offset, axis=0)) / 2
        self._base, self._offset = base[:, :-1], offset[:-1] + self._half * (1 + _NODES)
        self._before_saves = [np.flatnonzero(order == i)[0] - 1 for i in range(1, marks.shape[1])]

    def beyond(self, place):
        return self._base - place[:, None, None] + self._offset

    def integral(self, values):
        """From the start to each node, and to each mark after the first."""
        values = values * self._half
        whole = values @ _WEIGHTS
        ends = np.cumsum(whole, 1)
        return (ends - whole)[..., None] + values @ _RUNNING, ends[:, self._before_saves]


def _path(model, p, marks, widths):
    """When `u` passes each mark after the first, the state there, and how large each feature is."""
    places, y0, saves = p["places"], p["y0"], marks[None, 1:]
    start = y0[:, :1] if "x" in SYSTEMS[model.system][0] else marks[0] + 0 * y0[:, :1]
    graded = [1 if kind in SHARP else w for kind, w in zip(model.kinds, widths, strict=True)]
    panels = _Panels(np.concatenate([start, saves + 0 * start], 1), places, graded)
    features = [
        SHAPES[k](panels.beyond(places[:, i]), widths[i]) for i, k in enumerate(model.kinds)
    ]
    e, gone = term(model, features, p["heights"].T[..., None, None], np), saves - start
    match model.system:
        case "friction" | "tank" | "front":
            t = panels.integral(1 / e)[1]
            state = [saves + t * (model.system == "front")]
        case "ball":
            work, work_at_saves = panels.integral(e)
            t = panels.integral((y0[:, 1, None, None] ** 2 + 2 * work) ** -0.5)[1]
            state = [saves + 0 * t, np.sqrt(y0[:, 1:] ** 2 + 2 * work_at_saves)]
        case "decay":
            t, state = saves + 0 * start, [y0 * np.exp(-gone - panels.integral(e)[1])]
        case "forced" | "meter":
            gained = panels.integral(e * np.exp(panels.beyond(start[:, 0])))[1]
            y = (y0[:, -1:] + gained) * np.exp(-gone)
            t, state = (gone, [saves + 0 * y, y]) if y0.shape[1] == 2 else (saves + 0 * y, [y])
    areas = [panels.integral(abs(feature))[1][0, -1].real for feature in features]
    variations = [abs(np.diff(feature[0].real.ravel())).sum() for feature in features]
    return t, np.stack(state, -1), np.array(areas), np.array(variations)


def _field(model, p, saves, state, widths):
    places = p["places"][0].real
    features = [SHAPES[k](saves - places[i], widths[i]) for i, k in enumerate(model.kinds)]
    e = term(model, features, p["heights"][0].real, np)
    names = dict(zip("xy", state.T, strict=False)) | {"e": e, "full": features[-1]}
    return np.stack(eval(SYSTEMS[model.system][1], names), -1)


class Exact(NamedTuple):
    saves: np.ndarray
    """The times."""
    states: np.ndarray
    jacobians: dict
    """Of `states`, at fixed times. Each leads with the axis of the numbers that it is taken by."""
    swings: dict
    """For each number, the integral of the size of the field's derivative by it, roughly. It is
    what the gradient would be if nothing cancelled, since every costate is of order 1."""


def solve(model, p, marks, widths):
    """The solution where `u` is `marks[1:]`. `p` has the `y0`, the `places` and the `heights`.

    `u` starts at `marks[0]`, which is the first time if `u` is the time. Otherwise that is 0.
    """
    cuts = np.cumsum([x.size for x in p.values()])
    steps = dict(zip(p, np.split(np.eye(cuts[-1]), cuts[:-1], 1), strict=True))
    moved = {name: p[name] + 1e-40j * steps[name] for name in p}
    t, states, areas, variations = _path(model, moved, marks, widths)
    field = _field(model, moved, marks[1:], states[0].real, widths)
    if model.system == "tank":
        level = moved["places"][:, -1, None, None]
        states = np.where(states.real > level.real, level, states)
    by_numbers = (states.imag - field * t.imag[..., None]) * 1e40
    jacobians = dict(zip(p, np.split(by_numbers, cuts[:-1]), strict=True))
    jacobians["saves"] = np.eye(len(field))[..., None] * field
    swings = {"y0": 1, "saves": 1, "heights": areas, "places": variations * abs(p["heights"])}
    return Exact(t[0].real, states[0].real, jacobians, swings)
