"""The ODE examples run, reach their result, and save a plot. Training is cut short."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from examples import (
    bouncing_ball,
    digits,
    dosing,
    kinase_cycle,
    latent_sde,
    lynx_hare,
    normalising_flow,
    population_dosing,
    reaction_diffusion,
    ten_thousand_subjects,
)


@pytest.fixture
def out(tmp_path):
    yield tmp_path
    (plot,) = tmp_path.glob("*.png")
    assert plot.stat().st_size > 10_000


@pytest.mark.quick
def test_lynx_and_hare(out):
    assert_allclose(lynx_hare.main(out), 2.018661, atol=5e-6)


@pytest.mark.slow
def test_digits(out):
    assert digits.main(out, steps=80) > 0.9


@pytest.mark.slow
def test_normalising_flow_is_a_density(out):
    gain, mass = normalising_flow.main(out, steps=60)
    assert gain > 0.1
    assert_allclose(mass, 1, atol=0.02)


@pytest.mark.slow
def test_dosing(out):
    before, after = dosing.main(out)
    assert after < 0.8 * before


@pytest.mark.slow
def test_the_aimed_ball_lands_on_its_mark_in_scipy_too(out):
    def field(t, y):
        return [
            *y[2:],
            *([0, -bouncing_ball.GRAVITY] - bouncing_ball.DRAG * np.hypot(*y[2:]) * y[2:]),
        ]

    def floor(t, y):
        return y[1]

    floor.terminal, floor.direction = True, -1
    t, y = 0.0, np.array([0, 1, *bouncing_ball.main(out)])
    for _ in range(3):
        flight = solve_ivp(field, (t, 20), y, events=floor, rtol=1e-10, atol=1e-12, max_step=0.1)
        t, y = flight.t[-1], flight.y[:, -1] * [1, 1, 1, -bouncing_ball.RESTITUTION]
    assert_allclose([y[0], t], [bouncing_ball.MARK, bouncing_ball.MOMENT], atol=1e-5)


@pytest.mark.slow
@pytest.mark.optimised
def test_many_subjects(out):
    assert min(ten_thousand_subjects.main(out, subjects=500)) > 0.95


@pytest.mark.slow
def test_population_dosing(out):
    np.testing.assert_allclose(population_dosing.main(out), [1.2, 4, 35, 0.75], rtol=0.1)


@pytest.mark.slow
def test_reaction_diffusion(out):
    assert reaction_diffusion.main(out) < 0.15


@pytest.mark.slow
def test_the_kinase_cycle_gets_its_rates_back(out):
    assert_allclose(kinase_cycle.main(out), kinase_cycle.TRUE_RATES, rtol=0.15)


@pytest.mark.slow
def test_the_latent_sde_learns_a_double_well(out):
    with jax.enable_x64(False):
        assert latent_sde.main(out, steps=400) < 0.5
