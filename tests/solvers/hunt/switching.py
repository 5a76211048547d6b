"""The hunt over random switching systems, whose gradients are known in closed form.

A form fixes how the switches are written, the event and the kind of gradient, and compiles once.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from adjoint.solvers import Event, solve

from . import piecewise_linear as exact
from .trials import Trial

FORMS, DRAWS = 12, 300

TOLERANCES = 100
"""The bound on the error's norm, in units of `rtol` times the norm that the gradient would have if
the terms of the loss did not cancel."""

STEPS = [
    lambda g: jnp.where(g > 0, 1.0, 0.0),
    lambda g: (jnp.sign(g) + 1) / 2,
    lambda g: jnp.where(g <= 0, 0.0, 1.0),
    lambda g: jnp.heaviside(g, 0.5),
    lambda g: jax.lax.cond(g < 0, lambda: 0.0, lambda: 1.0),
    lambda g: jnp.array([0.0, 1.0])[jnp.floor(1 + jnp.tanh(g / 99) / 2).astype(int)],
    lambda g: jnp.searchsorted(jnp.zeros(1), g) * 1.0,
    lambda g: (g >= 0) * 1.0,
]
"""Ways to write 1 where `g` is positive, and 0 where it is negative."""


def form_of(number):
    """The gradient, and the event's direction and whether it stops the solve."""
    direction, stops = [(0, False), (1, False), (-1, True), (-1, False)][number % 4]
    return ["continuous", "discrete", "forward"][number % 3], direction, stops


def describe(number):
    return "gradient={!r}, direction={}, stops={}".format(*form_of(number))


@functools.partial(jax.jit, static_argnums=0)
def _gradient(number, p, weights, units, rtol):
    """The solver sees the time, the state and the loss in their own units."""
    (gradient, direction, stops), (second, metre, worth) = form_of(number), units

    def planes(t, y, p):
        return p["planes"] @ jnp.append(y / metre, jnp.stack([t / second, 1]))

    def field(t, y, p):
        gaps = *(t / second - p["window"]), *planes(t, y, p)[:2]
        a, b, *others = (STEPS[(number + 3 * i) % len(STEPS)](g) for i, g in enumerate(gaps))
        on = jnp.stack([a * (1 - b), *others])
        matrix = p["matrix"] + jnp.tensordot(on, p["changes"], 1)
        return (matrix @ y + metre * on @ p["pushes"]) / second

    def loss(p):
        update = None if stops else lambda t, y, p: y + metre * p["kick"]
        event = Event(lambda t, y, p: planes(t, y, p)[2], update, direction)
        given = {"rtol": rtol, "atol": metre * rtol / 100, "max_steps": 5000, "throw": False}
        start, ts = metre * p["y0"], second * p["ts"]
        ys = solve(field, start, ts, p, events=event, gradient=gradient, **given).ys
        return jnp.sum(worth * weights * ys)

    found = (jax.jacfwd if gradient == "forward" else jax.grad)(loss)(p)
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(found)]) / (worth * metre)


def trial(number, seed):
    rng, (_, direction, stops) = np.random.default_rng([number, seed]), form_of(number)
    p, weights = exact.draw(rng), rng.normal(size=(3, exact.SIZE))
    units = 10 ** rng.uniform(-9, 9, 3) * [rng.choice([-1, 1]), 1, 1]
    rtol = 10 ** rng.uniform(-9, -4)
    found = np.asarray(_gradient(number, p, weights, units, rtol))
    # An event that stops the solve has no use for the kick.
    refused = np.isnan(found).sum() >= found.size - stops * exact.SIZE
    try:
        pieces = exact.itinerary(p, direction, stops)
    except exact.Slides:
        return Trial("slides, refused" if refused else "WRONG", cause="it slides")
    if refused:
        return Trial("refused", cause="NaN")
    terms = exact.jacobian(p, pieces, stops) * weights
    error = np.linalg.norm(found - terms.sum((1, 2))) / np.linalg.norm(abs(terms).sum((1, 2)))
    error /= TOLERANCES * rtol
    details = f"{p}\nunits {units}, rtol {rtol}\nfound {found}\nright {terms.sum((1, 2))}"
    return Trial("right" if error <= 1 else "WRONG", error, details=details)
