"""No step passes over a narrow feature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint import circuits as qc
from adjoint.solvers import Options, solve

from ..derivatives import differentiate, ways


def gaussian(t, centre, width):
    return jnp.exp(-(((t - centre) / width) ** 2) / 2) / (width * np.sqrt(2 * np.pi))


@pytest.mark.parametrize("way", ways("forward", "batch"))
def test_a_dose_in_the_middle_of_a_day(way):
    def field(t, y, dose):
        return dose * gaussian(t, 12, 0.25) - 0.1 * y

    exact = np.exp(-1.2 + 0.025**2 / 2)
    found = differentiate(field, lambda dose: (0, [0, 24], dose), 1, way)
    assert_allclose(found, (exact, exact, 0), rtol=1e-5)


@pytest.mark.parametrize(
    "pulse",
    [
        lambda t: gaussian(t, 7.3, 1e-7),
        pytest.param(lambda t: 1e-7 / (np.pi * ((t - 7.3) ** 2 + 1e-14)), marks=pytest.mark.slow),
        pytest.param(
            lambda t: jax.grad(jax.nn.sigmoid)((t - 7.3) * 1e6) * 1e6, marks=pytest.mark.slow
        ),
    ],
    ids=["gaussian", "lorentzian", "logistic"],
)
def test_a_pulse_of_any_width(pulse):
    found = differentiate(lambda t, y, a: a * pulse(t), lambda a: (0, [0, 100], a), 1)
    assert_allclose(found, (1, 1, 0), rtol=1e-4)


def bell(x):
    return gaussian(x, 7.3, 1e-4)


def window(x):
    return 500 * (jax.nn.sigmoid((x - 7.299) / 1e-5) - jax.nn.sigmoid((x - 7.301) / 1e-5))


@pytest.mark.parametrize(
    ("bump", "way"),
    [
        (bell, "default"),
        *(pytest.param(window, x, marks=pytest.mark.slow) for x in ("default", "stiff")),
    ],
)
def test_a_bump_on_the_path_of_the_state(bump, way):
    def field(t, y, speed):
        return jnp.stack([bump(y[1]), speed])

    found = differentiate(field, lambda speed: ([0, 0], [0, 20], speed), 2, way)
    assert_allclose(found[0], 0.5, rtol=1e-5)
    # Within the bump the costate is thousands of times larger than it is afterwards.
    assert_allclose(found[1:], (-0.25, 0), rtol=3e-3)


def z_after(drive, a, **given):
    pulse = qc.Evolve([(drive, qc.PauliSum([1.0], ["X0"]))], 0.0, 2000.0, args=a, **given)
    return qc.expval(qc.Circuit(1, [pulse]), qc.PauliSum([1.0], ["Z0"]))


def three_pulses(t, a):
    return a * (gaussian(t, 10, 2) + 2 * gaussian(t, 1000, 2) + gaussian(t, 1990, 2))


def test_three_pulses_far_apart():
    found = jax.jit(jax.value_and_grad(lambda a: z_after(three_pulses, a)))(0.3)
    assert_allclose(found, (np.cos(2.4), -8 * np.sin(2.4)), rtol=1e-5)


@pytest.mark.slow
def test_max_step_finds_a_pulse_that_cannot_be_seen_into():
    def hidden(t, a):
        def bump(t):
            return np.exp(-(((t - 1030) / 2) ** 2) / 2) / np.sqrt(8 * np.pi)

        like = jax.ShapeDtypeStruct((), t.dtype)
        return a * jax.pure_callback(bump, like, jax.lax.stop_gradient(t))

    assert_allclose(z_after(hidden, 0.3, max_step=5.0), np.cos(0.6), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "diode", [lambda x: jax.nn.softplus(x / 0.026) * 0.026, jax.nn.relu], ids=["smooth", "kink"]
)
def test_a_rectifier_conducts_at_every_crest(diode):
    def voltage(amplitude, most):
        def field(t, v, amplitude):
            return 1000 * diode(amplitude * jnp.sin(314 * t) - v - 0.6) - v

        given = {"method": "stiff", "options": Options(max_step=most)}
        return solve(field, 0.0, [0, 0.3], amplitude, **given).ys[-1]

    each = jax.jit(jax.vmap(voltage, (0, None)))
    amplitudes = jnp.linspace(1, 20, 40)
    assert_allclose(each(amplitudes, 1.0), each(amplitudes, 1e-4), rtol=1e-4)
