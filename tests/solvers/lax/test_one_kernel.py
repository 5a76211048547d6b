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
from tests.solvers.systems import TIGHT, decay

pytestmark = [
    pytest.mark.filterwarnings("ignore:builtin type event_stats:DeprecationWarning"),
    pytest.mark.optimised,
    pytest.mark.usefixtures("on_xla"),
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


@pytest.mark.quick
def test_a_gradient_takes_a_few_operations_however_many_its_steps():
    """From JAX 0.12 XLA makes a kernel of a small loop unasked, but not of a whole pass."""

    def relax(t, y, k):
        return -k * jnp.tanh(y)

    def gradient(field):
        def final(k):
            sol = solve(field, 1.0, [0, 1.0], k, throw=False)
            return sol.ys[-1], sol.stats.steps

        return jax.jit(jax.grad(final, has_aux=True)).lower(1.0).compile()

    hinted = gradient(relax)
    (_, few_steps), short = profiled(hinted, 0.1)
    (found, many_steps), long = profiled(hinted, 5.0)
    _, plain = profiled(gradient(without_hint(relax)), 5.0)
    assert many_steps > 2 * few_steps
    assert 0 < short == long < plain / 4
    np.testing.assert_allclose(found, -np.tanh(np.arcsinh(np.sinh(1) * np.exp(-5))), rtol=1e-4)


def test_a_vmap_takes_the_hint_away():
    gradient = jax.grad(lambda k: solve(decay, 1.0, [0, 1.0], k, throw=False).ys[-1])
    alone, mapped = jax.jit(gradient).lower(1.0), jax.jit(jax.vmap(gradient)).lower(jnp.ones(2))
    assert ["small_call" in x.as_text() for x in (alone, mapped)] == [True, False]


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
    """XLA may decline the hint for a pass as large as this, but must not abort or go wrong."""

    def loss(x, field):
        z, y = solve(field, (1j, jnp.ones(4)), x[2:], x[:2], throw=False, **TIGHT).ys
        return jnp.sum(z.real) + jnp.sum(y**2)

    x = np.array([0.7, 0.2, 0.01, 0.3, 0.5])
    hinted = jax.jit(lambda x: jax.value_and_grad(loss)(x, every_tried_operation)).lower(x)
    # Differences are the reference, since a backward pass takes far longer to compile.
    plain = jax.jit(lambda x: loss(x, without_hint(every_tried_operation))).lower(x)
    assert ["small_call" in one.as_text() for one in (hinted, plain)] == [True, False]
    value = plain.compile()
    slopes = [(value(x + step) - value(x - step)) / 2e-4 for step in 1e-4 * np.eye(5)]
    np.testing.assert_allclose(np.hstack(hinted.compile()(x)), [value(x), *slopes], rtol=1e-5)
