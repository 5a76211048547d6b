"""Any pytree as the state or the parameters, under any transformation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import ode
from numpy.testing import assert_allclose

from adjoint import sweep
from adjoint._tracing.closures import hoist
from adjoint.solvers import Event, Jumps, Options, odeint, solve
from adjoint.solvers._interval import interval_segment

from .systems import TIGHT, decay, lotka_volterra


@pytest.mark.slow
def test_a_state_of_mixed_leaves():
    def field(t, y, k):
        z, (single, count) = y["z"], y["pair"]
        return {**y, "z": 1j * k * z, "pair": (-k * single, -count), "empty": y["empty"]}

    def saved(k):
        y0 = {
            "z": jnp.ones((2, 1), complex),
            "pair": (jnp.float32(1), 3),
            "empty": jnp.zeros(0),
            "name": "state",
        }
        return solve(field, y0, [0, 1], k).ys

    ys = saved(0.5)
    assert (ys["z"].shape, ys["empty"].shape, ys["name"]) == ((2, 2, 1), (2, 0), "state")
    assert (ys["z"].dtype, ys["pair"][0].dtype) == (jnp.complex128, jnp.float32)
    assert_allclose(ys["pair"][1][-1], 3 / np.e, rtol=1e-4)
    found = jax.grad(lambda k: (ys := saved(k))["z"][-1].sum().imag + ys["pair"][0][-1])(0.5)
    assert_allclose(found, 2 * np.cos(0.5) - np.exp(-0.5), rtol=1e-4)


def test_an_integer_state_and_a_single_time():
    assert_allclose(
        solve(decay, jnp.array([1, 2]), [0, 1], 1).ys[-1], np.array([1, 2]) / np.e, 1e-6
    )
    assert jax.grad(lambda y0: solve(decay, y0, [5.0], 1.0).ys[0] ** 2)(3.0) == 6


@pytest.mark.slow
def test_modules_closures_integers_and_unused_inputs():
    mlp = eqx.nn.MLP(2, 2, 8, 1, activation=jnp.tanh, key=jax.random.key(0))
    y0, ts = jnp.array([0.3, -0.2]), jnp.array([0, 1.0])

    def loss(p, power, integrate):
        model, captured, _ = p
        return integrate(lambda y, args: args[0](y) * captured**power, (model, p[2], "text")).sum()

    def ours(field, args):
        return solve(lambda t, y, args: field(y, args), y0, ts, args, **TIGHT).ys

    def theirs(field, args):
        return ode.odeint(lambda y, t: field(y, args), y0, ts, rtol=1e-12, atol=1e-12)

    p = mlp, jnp.array(1.1), jnp.array([jnp.nan, 1.0])
    found = eqx.filter_jit(eqx.filter_grad(loss))(p, jnp.array(3), ours)
    expected = eqx.filter_jit(eqx.filter_grad(loss))(p, 3, theirs)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, atol=1e-8)
    assert not np.any(found[2])


def test_eager_calls_compile_once_and_never_use_stale_values(compilations):
    box = {}

    def field(t, y, k):
        return -k * box["array"] * box["number"] * jax.nn.relu(y)

    def check(k, array, number, rtol):
        box.update(array=array, number=number)
        found = solve(field, jnp.ones(1), [0, 1.0], k, rtol=rtol).ys[-1]
        assert_allclose(found, np.exp(-k * array * number), rtol=1e-5)

    check(1.0, np.array([1.0]), 0.5, 1e-7)
    compiled = len(compilations)
    check(2.0, np.array([0.25]), 0.5, 1e-8)
    assert len(compilations) == compiled > 0
    check(2.0, np.array([0.25]), 0.75, 1e-8)


def test_a_custom_derivative_rule_is_never_stale():
    def gradient(slope):
        rate = jax.custom_jvp(lambda k: k)
        rate.defjvp(lambda k, dot: (k[0], slope * dot[0]))
        return jax.grad(lambda k: solve(lambda t, y, k: rate(k), 0.0, [0, 1.0], k).ys[-1])(1.0)

    assert_allclose([gradient(2.0), gradient(3.0)], [2, 3])


@pytest.mark.parametrize("function", [jnp.floor, jax.nn.relu])
def test_a_rule_of_the_users_on_a_function_of_jax_is_never_stale(function):
    def traced(slope):
        wrapped = jax.custom_jvp(function)
        wrapped.defjvps(lambda tangent, _, x: slope * tangent)
        return hoist(wrapped, jnp.ones(())).traced

    assert traced(1.0) != traced(5.0)
    assert hoist(function, jnp.ones(())).traced == hoist(lambda x: function(x), jnp.ones(())).traced


@pytest.mark.slow
def test_grad_of_vmap_is_vmap_of_grad():
    def final(k):
        return solve(decay, 1.0, [0, 1.0], k).ys[-1]

    k = jnp.array([0.5, 1.0, 4.0])
    assert_allclose(jax.grad(lambda k: jax.vmap(final)(k).sum())(k), -np.exp(-k), rtol=1e-6)


@pytest.mark.parametrize("gradient", ["continuous", "discrete"])
def test_without_throw_a_gradient_exports_for_cuda_with_no_callback(gradient):
    def loss(k):
        given = {"jumps": Jumps([0.5]), "events": Event(lambda t, y, k: y - 0.1), "throw": False}
        return solve(
            decay, jnp.ones(3), [0, 1.0], k, batch=True, gradient=gradient, **given
        ).ys.sum()

    exported = jax.export.export(jax.jit(jax.grad(loss)), platforms=["cuda"])(1.0)
    assert "custom_call" not in exported.mlir_module()
    assert "dot_general" not in exported.mlir_module()


def test_a_failed_interval_is_nan_with_its_gradient():
    def final(k):
        y0 = jnp.ones(2, complex)
        segment = interval_segment(lambda t, y, k: 1j * k * y, y0, 0, 1, k, max_steps=2)
        return sweep(segment, y0)[0].real.sum()

    assert np.isnan(jax.value_and_grad(final)(50.0)).all()


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [jnp.float64, jnp.float32])
def test_odeint_matches_the_one_in_jax(dtype):
    def loss(integrate, y0, t, p):
        def func(y, t, p, scale):
            return list(scale * jnp.cos(t) * lotka_volterra(t, y, p))

        return jnp.sum(integrate(func, y0, t, p, dtype(1), mxstep=1000, hmax=0.5) ** 2)

    inputs = (
        jnp.ones(2, dtype),
        jnp.linspace(0, 3, 4, dtype=dtype),
        jnp.array([1.5, 1, 3, 1], dtype),
    )
    gradient = jax.jit(jax.value_and_grad(loss, (1, 2, 3)), static_argnums=0)
    found, expected = (
        np.hstack(jax.tree.leaves(gradient(f, *inputs))) for f in (odeint, ode.odeint)
    )
    assert found.dtype == dtype
    assert_allclose(found, expected, atol=1e-4 if dtype == jnp.float64 else 2e-3)


def test_args_whose_values_are_needed_in_python():
    def field(t, y, args):
        return -y[args["mask"]].sum() * y if args["switch"] > 0 else y

    args = {"mask": np.array([True, False]), "switch": 1.0}
    assert_allclose(jax.jit(lambda: solve(field, jnp.ones(2), [0, 1.0], args).ys[-1])(), 0.5, 1e-6)


@pytest.mark.slow
def test_solves_inside_scan_and_checkpoint():
    def final(k):
        step = jax.checkpoint(lambda y, t: (solve(decay, y, [t, t + 1], k).ys[-1], None))
        return jax.lax.scan(step, jnp.array(1.0), jnp.arange(3.0))[0]

    assert_allclose(jax.grad(final)(0.5), -3 * np.exp(-1.5), rtol=1e-6)


@pytest.mark.slow
def test_times_of_mixed_precision_end_where_the_state_says():
    sol = solve(decay, 1.0, [jnp.float32(0), 0.1], 1.0, options=Options(dense=16))
    assert_allclose(sol.evaluate(sol.state.t), np.exp(-sol.state.t), rtol=1e-7)


@pytest.mark.slow
def test_a_cotangent_may_be_finite_where_its_sum_is_not():
    def final(y0):
        return solve(decay, y0, np.float32([0, 1]), np.float32(0), gradient="discrete").ys[-1]

    huge = jnp.full(4000, 1e36, jnp.float32)
    assert_allclose(jax.vjp(final, jnp.ones_like(huge))[1](huge)[0], huge, rtol=1e-6)
