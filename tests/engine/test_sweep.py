import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import sweep
from adjoint._engine.combinators import Chain, Scan
from adjoint._engine.observe import Observe
from adjoint._tracing.closures import hoist

from .segments import Reversible, Step


def rotate(y, angle):
    c, s = jnp.cos(angle), jnp.sin(angle)
    return jnp.stack([c * y[0] - s * y[1], s * y[0] + c * y[1]])


def rotations(angles):
    return Scan.over(Reversible(rotate, angles, inverse=lambda y, a: rotate(y, -a)))


def swept(angles):
    return sweep(rotations(angles), jnp.array([1.0, 0.0]))[0][0]


def closed_form(angles):
    return jnp.cos(jnp.sum(angles))


def _summed(transform):
    return lambda f: transform(lambda x: jnp.sum(f(x)))


TRANSFORMS = {"jit": jax.jit, "vmap": jax.vmap, "grad": _summed(jax.grad), "jacrev": jax.jacrev}


# Each order of the other three, with a jit between the first two and between the last two.
COMPOSITIONS = [x for x in itertools.permutations(TRANSFORMS) if "jit" in x[1:3]]


@pytest.mark.parametrize("order", COMPOSITIONS, ids="-".join)
def test_transforms_compose_in_any_order(order):
    angles = jnp.array([[0.1, 0.2, 0.3], [0.5, -0.2, 0.9]])
    actual, expected = swept, closed_form
    for name in order:
        actual, expected = TRANSFORMS[name](actual), TRANSFORMS[name](expected)
    np.testing.assert_allclose(actual(angles), expected(angles), atol=1e-12)


@pytest.mark.quick
def test_unused_inputs_get_exact_zeros():
    def loss(parameters, y0):
        segment = Step(lambda y, p: {**y, "a": y["a"] * p["used"]}, parameters)
        return sweep(segment, y0)[0]["a"]

    parameters = {"used": jnp.array(2.0), "unused": jnp.array([jnp.inf, 1.0])}
    y0 = {"a": jnp.array(3.0), "b": jnp.array(jnp.nan)}
    parameters_bar, y0_bar = jax.grad(loss, (0, 1))(parameters, y0)
    assert (parameters_bar["used"], y0_bar["a"]) == (3.0, 2.0)
    assert not np.any(parameters_bar["unused"])
    assert y0_bar["b"] == 0


@pytest.mark.quick
def test_captured_integers_and_keys_may_be_traced():
    @jax.jit
    def loss(x, power, key):
        step = Step(lambda y, _: y * x**power * jax.random.uniform(key))
        return sweep(step, jnp.array(1.0))[0]

    key = jax.random.key(1)
    np.testing.assert_allclose(jax.grad(loss)(2.0, 3, key), 12 * jax.random.uniform(key))


def test_backward_pass_stops_at_the_earliest_trained_segment():
    class Untouchable(Step):
        def backward(self, *args):
            raise AssertionError("reached")

    def loss(first, second):
        chain = Chain((Untouchable(jnp.multiply, first), Step(jnp.multiply, second)))
        return sweep(chain, jnp.array(2.0))[0]

    assert jax.grad(loss, 1)(jnp.array(3.0), jnp.array(5.0)) == 6.0
    with pytest.raises(AssertionError, match="reached"):
        jax.grad(loss, 0)(jnp.array(3.0), jnp.array(5.0))


def test_reversible_scan_keeps_nothing_that_grows_with_its_length():
    def residual_size(length):
        def final(angles):
            segment = Scan.over(Reversible(jnp.add, angles, inverse=jnp.subtract))
            return sweep(segment, jnp.ones(1000))[0]

        return sum(leaf.size for leaf in jax.tree.leaves(jax.vjp(final, jnp.ones(length))[1]))

    assert residual_size(50) - residual_size(5) == 45


@pytest.mark.parametrize("chunk", [1, 3, 100])
def test_chunked_jacobian_and_hessian(chunk):
    powers = jnp.arange(1, 8)

    def outputs(angles):
        segment = Chain(
            (rotations(angles), Observe(hoist(lambda y, _: y[0] ** powers, jnp.zeros(2), None)))
        )
        return sweep(segment, jnp.array([1.0, 0.0]), chunk=chunk)[1][1]

    angles = jnp.array([0.1, 0.2])
    for transform in jax.jacrev, jax.hessian:
        expected = transform(lambda a: closed_form(a) ** powers)(angles)
        np.testing.assert_allclose(jax.jit(transform(outputs))(angles), expected, atol=1e-12)


def test_scan_refuses_ragged_parameters():
    with pytest.raises(ValueError, match="one length"):
        Scan.over(Step(jnp.add, (jnp.ones(2), jnp.ones(3))))


ORDERS = [order for n in (1, 2) for order in itertools.product(["jacfwd", "jacrev"], repeat=n)]
ORDERS += [("jacrev", "jacrev", "jacrev"), ("jacrev", "jacfwd", "jacrev")]


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("gradient", ["adjoint", "forward"])
def test_derivatives_of_any_order(order, gradient):
    def actual(angles):
        return sweep(rotations(angles**2), jnp.array([1.0, 0.0]), gradient=gradient)[0][0] ** 2

    def expected(angles):
        return closed_form(angles**2) ** 2

    for name in order:
        actual, expected = getattr(jax, name)(actual), getattr(jax, name)(expected)
    angles = jnp.array([0.4, -0.7])
    if gradient == "adjoint" and order[0] == "jacfwd":
        with pytest.raises(TypeError, match="forward-mode"):
            actual(angles)
    else:
        np.testing.assert_allclose(jax.jit(actual)(angles), jax.jit(expected)(angles), atol=1e-12)


def test_a_gradient_of_a_gradient_keeps_nothing_that_grows_with_length():
    def residual_size(length):
        def final(angles):
            segment = Scan.over(Reversible(jnp.multiply, angles, inverse=jnp.divide))
            return sweep(segment, jnp.ones(1000))[0].sum()

        kept = jax.eval_shape(lambda x: jax.vjp(jax.grad(final), x)[1], jnp.ones(length))
        return sum(leaf.size for leaf in jax.tree.leaves(kept))

    assert residual_size(50) - residual_size(5) < 1000


def apart(p, gradient="adjoint"):
    """Each result ignores one parameter, and both ignore the last."""
    step = Step(lambda y, q: (jnp.sin(q[0] * y[0]), y[1] * q[1] ** 3), tuple(p))
    return sweep(step, (jnp.arange(3.0), jnp.ones(2)), gradient=gradient)[0]


def apart_plainly(p):
    return jnp.sin(p[0] * jnp.arange(3.0)), jnp.ones(2) * p[1] ** 3


@pytest.mark.quick
def test_the_hessian_of_a_vector_that_ignores_an_input():
    def hessian(f):
        return jax.jit(jax.hessian(jax.jit(lambda p: f(p)[0])))(jnp.array([0.3, 0.7, 1.1]))

    np.testing.assert_allclose(hessian(apart), hessian(apart_plainly), atol=1e-12)


@pytest.mark.quick
@pytest.mark.parametrize(("gradient", "first"), [("adjoint", "jacrev"), ("forward", "jacfwd")])
def test_derivatives_of_a_batch_in_which_a_result_is_shared(gradient, first):
    def derivatives(f):
        batch = jax.jit(jax.vmap(lambda a, b: jnp.concatenate(f((a, b))), (0, None)))
        slopes = getattr(jax, first)(lambda p: batch(p[:2], p[2]))
        return jax.jit(lambda p: (slopes(p), jax.jacfwd(slopes)(p)))(jnp.array([0.3, 0.7, 1.1]))

    found, expected = derivatives(lambda p: apart(p, gradient)), derivatives(apart_plainly)
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-12)
