"""The hunt's reference, against closed forms and against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from . import expressions, quadrature
from .quadrature import SYSTEMS, Model
from .shapes import LAYERS, PULSES, SHAPES


def _exact(system, kind, term, y0, place, height, marks, width):
    p = {"y0": np.array(y0), "places": np.array([place]), "heights": np.array([height])}
    return quadrature.solve(Model(system, (kind,), term), p, np.array(marks), [width])


@pytest.mark.parametrize("kind", ["step", *LAYERS])
def test_friction_that_reverses(kind):
    # The speed falls from 1.3 to 0.7 at x = 0.
    end = 0.7 * (2 - 1 / 1.3)
    exact = _exact("friction", kind, "1.3 - a", [-1.0], 0.0, 0.6, [-1, end], 1e-12)
    by = [exact.jacobians[name].item() for name in ("y0", "places", "heights", "saves")]
    assert_allclose([*exact.saves, *by], [2, 7 / 13, 6 / 13, 1 / 1.3 - 2, 0.7], 1e-9)


@pytest.mark.parametrize("kind", ["step", *LAYERS])
def test_a_ball_that_meets_a_slope(kind):
    # It arrives at t = 1/2 with a speed of 2, and then slows at a rate of 1 for a time of 1.
    exact = _exact("ball", kind, "-a", [-1.0, 2.0], 0.0, 1.0, [-1, 1.5], 1e-12)
    assert_allclose([*exact.saves, *exact.states[0]], [1.5, 1.5, 1], 1e-9)
    assert_allclose(exact.jacobians["y0"][:, 0], [[0.5, -0.5], [1.25, 0.75]], 1e-9)


@pytest.mark.parametrize("kind", PULSES)
def test_a_narrow_pulse_is_a_kick(kind):
    exact = _exact("forced", kind, "a", [0.0], 1.3, 0.5, [0, 2], 1e-12)
    found = [exact.states, exact.jacobians["places"], exact.jacobians["heights"]]
    assert_allclose([x.item() for x in found], np.exp(-0.7) * np.array([0.5, 0.5, 1]), 1e-9)


def test_a_rate_that_drops_and_a_wide_pulse():
    exact = _exact("decay", "sigmoid", "-a", [1.0], 0.9, 0.7, [0, 2], 1e-4)
    assert_allclose(exact.jacobians["places"].item(), -0.7 * np.exp(-0.9 - 0.3 * 1.1), 1e-9)
    exact = _exact("forced", "gaussian", "a", [0.0], 1.2, 1.0, [0, 2.4], 0.025)
    assert_allclose(exact.states.item(), np.exp(-1.2 + 0.025**2 / 2), 1e-9)


def test_a_full_tank_remembers_only_its_level():
    exact = _exact("tank", "step", "0.5 + 0 * a", [0.2], 1.0, 1.0, [0.2, 0.7, 2.2], 1)
    assert_allclose([exact.saves, exact.states[:, 0]], [[1, 4], [0.7, 1]])
    by = [exact.jacobians[name][0, :, 0] for name in ("y0", "places")]
    assert_allclose(by, np.eye(2), atol=1e-14)


@pytest.mark.parametrize("number", [0, 1, 2, 4, 5, 6])
def test_each_system_agrees_with_scipy_where_its_features_are_wide(number):
    form, rng = expressions.form_of(number), np.random.default_rng(1)
    model, (u, rates) = form.model, SYSTEMS[form.model.system]
    p, marks, widths, _ = expressions.draw(rng, form)
    widths = np.full_like(widths, 0.1)
    exact = quadrature.solve(model, p, marks, widths)
    direction = {name: rng.normal(size=x.size) for name, x in p.items()}

    def field(t, state, q):
        names = dict(zip("xy", state, strict=False)) | {"t": t}
        gaps = eval(u, names) - q["places"]
        features = [SHAPES[kind](z, 0.1) for kind, z in zip(model.kinds, gaps, strict=True)]
        return eval(rates, names | {"e": quadrature.term(model, features, q["heights"], np)})

    def solved(step):
        q = {name: p[name] + step * direction[name] for name in p}
        span, given = (marks[0] * (u == "t"), exact.saves[-1]), {"rtol": 1e-11, "atol": 1e-11}
        return solve_ivp(field, span, q["y0"], args=(q,), max_step=0.1, **given).y[:, -1]

    ahead, behind = solved(1e-4), solved(-1e-4)
    assert_allclose(exact.states[-1], (ahead + behind) / 2, atol=1e-6)
    slope = sum(direction[name] @ exact.jacobians[name][:, -1] for name in p)
    assert_allclose(slope, (ahead - behind) / 2e-4, atol=1e-4)
