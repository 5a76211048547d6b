"""Valid programs under JAX's own transformations and settings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint import circuits as qc
from adjoint.solvers import Event, Jumps, odeint, solve
from tests.jax_settings import every_check
from tests.solvers.systems import decay

slow = pytest.mark.slow


def final(k, **given):
    return solve(decay, 1.0, [0.0, 1.0], k, **given).ys[-1]


forward = functools.partial(final, gradient="forward")


@pytest.mark.parametrize("setting", [jax.disable_jit, every_check])
def test_value_gradient_and_tangent(setting):
    with setting():
        found = final(0.5), -jax.grad(final)(0.5), -jax.jvp(forward, (0.5,), (1.0,))[1]
    assert_allclose(found, np.exp(-0.5), rtol=1e-6)


@slow
@pytest.mark.parametrize("setting", [jax.disable_jit, every_check])
def test_curvature_and_a_pulse(setting):
    def pulsed(k):
        pulse = qc.Evolve([(lambda t, k: k * t, qc.PauliSum([1.0], ["X0"]))], 0.0, 1.0, k)
        return qc.expval(qc.Circuit(1, [pulse]), qc.PauliSum([1.0], ["Z0"]))

    with setting():
        found = jax.jvp(jax.grad(final), (0.5,), (1.0,))[1], jax.grad(pulsed)(0.5)
    assert_allclose(found, [np.exp(-0.5), -np.sin(0.5)], rtol=1e-6)


@slow
def test_what_a_jitted_solve_saves_raises_no_alarm():
    @jax.jit
    def everything(k):
        given = {
            "jumps": Jumps([0.5, 9.0], lambda t, y, k, i: y + 1),
            "events": Event(lambda t, y, k: y - 9, lambda t, y, k: y),
        }
        rising = solve(lambda t, y, k: jnp.where(t < k, 1.0, 0.0), 0.0, [0.0, 1.0], k, **given)
        return rising.ys[-1]

    with every_check():
        assert_allclose(jax.value_and_grad(everything)(0.25), [1.25, 1])


def test_the_users_own_code_is_still_checked():
    with (
        jax.numpy_dtype_promotion("strict"),
        pytest.raises(ValueError, match="implicit dtype promotion"),
    ):
        solve(lambda t, y, _: y * jnp.int32(2), 1.0, [0.0, 1.0])
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        final(np.nan, throw=False) + 1


def test_a_batch_of_linearisations_that_may_raise():
    found = jax.jit(jax.vmap(lambda k: jax.linearize(forward, k)[1](1.0)))(jnp.array([0.5, 1.0]))
    assert_allclose(found, -np.exp([-0.5, -1]), rtol=1e-6)


@slow
def test_double_precision_inside_a_single_precision_program():
    def double(k, **given):
        with jax.enable_x64(True):
            value = final(k.astype(jnp.float64), rtol=1e-12, atol=1e-12, **given)
            return (value - np.exp(-0.5)).astype(jnp.float32)

    with jax.enable_x64(False):
        value, slope = jax.jit(jax.value_and_grad(double))(0.5)
        tangent = jax.jit(jax.jacfwd(functools.partial(double, gradient="forward")))(0.5)
        with pytest.raises(Exception, match="used all 2 steps"):
            jax.jit(functools.partial(double, max_steps=2))(0.5).block_until_ready()
    assert abs(value) < 1e-11
    assert_allclose([slope, tangent], -np.exp(-0.5), rtol=1e-6)


def test_an_exported_solve_cannot_raise_and_so_gives_nan():
    def value(k):
        return odeint(lambda y, t, k: -k * y, 1.0, jnp.array([0.0, 1.0]), k)[-1]

    exported = jax.export.export(jax.jit(jax.value_and_grad(value)))(0.5)
    assert_allclose(exported.call(0.5), np.exp(-0.5) * np.array([1, -1]), rtol=1e-6)
    assert np.isnan(exported.call(np.nan)).all()


@pytest.mark.parametrize(("chosen", "expected"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_a_fields_products_have_full_precision_unless_one_is_chosen(chosen, expected):
    def loss(w):
        return solve(lambda t, y, w: jax.jit(jnp.dot)(w, y), jnp.ones(40), [0, 1.0], w).ys.sum()

    with jax.default_matmul_precision(chosen):
        program = jax.jit(jax.grad(loss)).lower(jnp.eye(40)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) >= 3
    assert all(f"precision = [{expected}, {expected}]" in line for line in products)
