"""XLA runs a small solve's passes as single kernels, and that changes no result.

The profiler lists each operation that XLA schedules. A pass that is one kernel counts once, however
many steps it takes. These tests fail on a release of JAX that the hint has not been tried on: add
the release to `_TRIED_VERSIONS`, and see whether they then pass.
"""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint.solvers import solve
from tests.solvers.systems import oscillator

pytestmark = [
    pytest.mark.optimised,
    pytest.mark.skipif(
        jax.default_backend() != "cpu" or jax.device_count() > 1, reason="the hint is for one CPU"
    ),
]


def profiled(program, *args):
    """The result of a compiled program, and the number of operations that XLA scheduled for it."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            result = jax.block_until_ready(program(*args))
        (file,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(file))
    lines = (line for plane in profile.planes for line in plane.lines)
    return result, sum("hlo_op" in dict(event.stats) for line in lines for event in line.events)


def without_hint(field):
    """The same field, with an operation that the hint has not been tried on."""
    return lambda t, y, p: field(t + 0 * jnp.arctan(t), y, p)


def position(field, w):
    return solve(field, jnp.array([1.0, 0.0]), [0, 1.0], w, throw=False).ys[-1, 0]


@pytest.mark.quick
def test_the_operations_of_a_gradient_do_not_grow_with_its_steps():
    gradient = jax.jit(jax.grad(lambda w: position(oscillator, w))).lower(1.0).compile()
    (_, few_steps), (found, many_steps) = profiled(gradient, 1.0), profiled(gradient, 20.0)
    assert 0 < few_steps == many_steps
    np.testing.assert_allclose(found, -np.sin(20), rtol=1e-4)


def test_without_the_hint_they_grow():
    value = jax.jit(lambda w: position(without_hint(oscillator), w)).lower(1.0).compile()
    (_, few_steps), (found, many_steps) = profiled(value, 1.0), profiled(value, 20.0)
    assert many_steps > 5 * few_steps
    np.testing.assert_allclose(found, np.cos(20), rtol=1e-4)


def every_tried_operation(t, y, p):
    z, x = y
    a, b = jnp.split(x, 2)
    flags = (a > 0) & (b >= -9) | ~((a < 9) | (b <= 9)) | ((a == 7) & (b != 7))
    smooth = jnp.sin(t) * jnp.tanh(a) + jnp.cos(b) / jnp.sqrt(1 + a**2) - jnp.log(2 + jnp.square(b))
    rough = jnp.where(flags, jnp.maximum(a, -9), jnp.minimum(b, 9)) * jnp.sign(p[0]) + jnp.abs(p[1])
    rough += jnp.expm1(-(a**2)) * jax.nn.sigmoid(b) + jnp.log1p(b**2) * jax.lax.rsqrt(1 + a**2)
    steps = jnp.floor(5 * t) + jnp.ceil(3 * t) + jnp.round(4 * t) + jnp.fmod(t, 0.4)
    table = jnp.interp(t, jnp.linspace(0, 1, 8), p[1] * jnp.arange(8.0) ** 2)
    extreme = jnp.argmax(jnp.stack([t, 0.35])) - jnp.argmin(jnp.stack([t, 0.15]))
    rough += (steps + table + extreme + jax.lax.clamp(-9.0, a, 9.0)) / 9
    first, second = x[::-1].reshape(2, 2).sum(0)
    return 1j * z * jnp.exp(-first) + p[0] ** second, jnp.concatenate([smooth, rough]) + z.imag / 9


@pytest.mark.slow
def test_the_hint_changes_no_result():
    p, ts = jnp.array([0.7, 0.2]), jnp.array([0, 0.3, 0.5])

    def run(field, gradient):
        def loss(p, ts):
            z, x = solve(field, (1j, jnp.ones(4)), ts, p, gradient=gradient, throw=False).ys
            return jnp.sum(z.real) + jnp.sum(x**2)

        return profiled(jax.jit(jax.grad(loss, (0, 1))).lower(p, ts).compile(), p, ts)

    found, hinted = run(every_tried_operation, "continuous")
    expected, plain = run(without_hint(every_tried_operation), "discrete")
    assert 0 < 20 * hinted < plain
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-5)
