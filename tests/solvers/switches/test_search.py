"""What is found in a field, and that holding it changes nothing. No solve is compiled here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn
from numpy.testing import assert_allclose

from adjoint._tracing.closures import hoist
from adjoint.solvers._switches.field import Field
from adjoint.solvers._switches.locked import Locking

where, KNOTS = jnp.where, np.linspace(0, 3, 200)
T, Y = jnp.array(0.737), jnp.array([0.41, -1.27])


def field_of(fn):
    return Field.of(hoist(lambda t, y: jnp.broadcast_to(fn(t, y) * 1.0, y.shape), T, Y), True)


ACTIVATIONS = """
    relu relu6 leaky_relu elu celu selu gelu silu mish softplus sparse_plus soft_sign sigmoid
    sparse_sigmoid hard_sigmoid hard_silu hard_tanh log_sigmoid squareplus softmax log_softmax
    logsumexp standardize glu
"""
CONTINUOUS = {
    **{name: lambda t, y, name=name: getattr(nn, name)(y + t) for name in ACTIVATIONS.split()},
    "kinks": lambda t, y: jnp.maximum(y, t) + abs(y) + jnp.clip(y, 0, 1),
    "leaky": lambda t, y: where(y >= 0, y, 0.1 * y),
    "elu by hand": lambda t, y: where(y > 0, y, jnp.exp(y) - 1),
    "smaller": lambda t, y: where(y[0] < y[1], y[0], y[1]),
    "upwind": lambda t, y: where(y > 0, y * jnp.roll(y, 1), y * jnp.roll(y, -1)),
    "drag": lambda t, y: jnp.sign(y) * y**2,
    "spring": lambda t, y: (y > 0.3) * (y - 0.3),
    "table": lambda t, y: jnp.interp(y, KNOTS, np.sin(KNOTS)),
    "guard": lambda t, y: where(t == 0, 1, jnp.sin(t) / t),
    "network of time": lambda t, y: nn.relu(np.ones((2, 2)) @ jnp.stack([t, t])),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_field_that_is_continuous_in_the_state_holds_nothing(name):
    assert field_of(CONTINUOUS[name]).switches.size == 0


def _doses(t, y):
    return jax.lax.scan(lambda total, at: (total + where(t > at, 1.0, 0), None), 0.0, KNOTS[::50])[
        0
    ]


PREDICTED = {
    "window": lambda t, y: where((t > 0.5) & (t <= 1), 3, 0),
    "heaviside": lambda t, y: jnp.heaviside(1 - t, 0.5),
    "floor": lambda t, y: jnp.asarray(KNOTS)[jnp.floor(5 * t).astype(int)],
    "truncation": lambda t, y: (5 * t - 9).astype(int),
    "roundings": lambda t, y: jnp.ceil(3 * t) + jnp.round(7 * t) + t // 0.3,
    "period": lambda t, y: where((t - 2) % 0.5 < 0.2, t % 0.3, jnp.fmod(t - 2, 0.7)),
    "interp": lambda t, y: jnp.interp(t, KNOTS, np.sin(KNOTS), left=0, right=9),
    "searchsorted": lambda t, y: jnp.searchsorted(KNOTS, t, side="right"),
    "a table each": lambda t, y: jax.vmap(jnp.searchsorted, (0, None))(np.outer([1, 2], KNOTS), t),
    "kinks": lambda t, y: abs(t - 1) + nn.relu(t - 0.5) + jnp.clip(t, 1, 2) + nn.relu6(4 * t),
    "cond": lambda t, y: jax.lax.cond(t < 1, lambda: where(t < 0.5, t, 7.0), lambda: -t),
    "piecewise": lambda t, y: jnp.piecewise(t, [t < 1, t > 2], [1.0, jnp.sin, 3.0]),
    "scan": _doses,
}
SEARCHED = {
    "threshold": lambda t, y: where(y < 1, 1, 3),
    "dead zone": lambda t, y: where(y > 0, nn.relu(t - 5), 0) + 0 * t,
    "slope and step": lambda t, y: where(y > 0, y + 1e-9, 0),
    "friction": lambda t, y: jnp.sign(y),
    "copysign": lambda t, y: jnp.copysign(2.0, y),
    "quantised": lambda t, y: jnp.floor(3 * y),
    "angle": lambda t, y: jnp.arctan2(y[0], y[1]),
    "winner": lambda t, y: jnp.argmax(y),
    "ranks": lambda t, y: jnp.argsort(y),
    "square wave": lambda t, y: jnp.sign(jnp.sin(5 * t)),
    "table's end": lambda t, y: jnp.interp(y, KNOTS, KNOTS, left=5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PREDICTED, *SEARCHED], ids=str)
def test_a_held_field_is_the_field_within_its_margins_and_smooth_beyond(name):
    fn = (PREDICTED | SEARCHED)[name]
    field = field_of(fn)
    assert field.switches.traits.predicted.all() == (name in PREDICTED)

    @jax.jit
    @jax.vmap
    def compare(t, y, step):
        cells, later = field.place(t, y), (t + step, y + step * jnp.array([1, -2]))
        margins = [field.read(*at, Locking(cells)).margins for at in ((t, y), later)]
        held = field(t, y, cells), field(*later, cells)
        return jnp.min(margins[0]), jnp.min(margins[1]), *held, field(t, y), fn(*later) + 0 * y

    rng = np.random.default_rng(0)
    points = rng.uniform(-0.5, 3.5, 300), rng.normal(size=(300, 2)), 10 ** rng.uniform(-3, 0, 300)
    here, there, held, held_later, plain, plain_later = compare(*points)
    assert (here >= 0).all()
    assert 0 < (there > 0).sum() < 300
    assert_allclose(held, plain, atol=1e-12)
    assert_allclose(held_later[there > 0], plain_later[there > 0], atol=1e-12)


def test_a_switch_in_a_while_loop_is_known_to_be_hidden():
    def looping(step):
        return lambda t, y: jax.lax.while_loop(
            lambda c: c[0] < 3, lambda c: (c[0] + 1, step(c[1])), (0, y)
        )[1]

    assert field_of(looping(jnp.sign)).switches.hidden
    assert not field_of(looping(nn.relu)).switches.hidden
