"""Small parameter leaves share arrays. Each must keep its own gradient and error control."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from adjoint.solvers import solve
from adjoint.solvers._lax.packing import Packing
from tests.solvers.systems import TIGHT


def random_leaves(seed):
    rng = np.random.default_rng(seed)
    shapes = [(), (3,), (4, 4), (17,), (5, 9), (64,), (4096,), (65, 64)]
    return [rng.normal(size=shapes[i]) for i in rng.integers(len(shapes), size=24)]


@pytest.mark.parametrize("seed", range(3))
def test_a_bundle_gives_back_each_leaf_and_its_size(seed):
    leaves = random_leaves(seed)
    packing = Packing(leaves, 16)

    @jax.jit
    def round_trip(leaves):
        arrays = packing.join(leaves)
        return packing.split(arrays), [
            g.rms(x) for g, x in zip(packing.groups, arrays, strict=True)
        ]

    found, sizes = round_trip(leaves)
    assert len(packing.groups) < len(leaves) / 2
    for a, b in zip(found, leaves, strict=True):
        assert_array_equal(a, b, strict=True)
    for group, size in zip(packing.groups, sizes, strict=True):
        assert_allclose(size.ravel(), [np.sqrt(np.mean(leaves[i] ** 2)) for i in group.places])


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["continuous", "discrete"])
def test_leaves_of_every_size_and_dtype_get_their_own_gradients(gradient):
    leaves = [*random_leaves(3)[:12], np.float32([0.5, 2]), np.full(20, 1 + 0.1j), np.zeros((0, 2))]

    def rate(leaves):
        return sum(jnp.sum(jnp.sin(x * (i + 1))).real / 999 for i, x in enumerate(leaves))

    def final(leaves):
        sol = solve(lambda t, y, p: rate(p) * y, 1.0, [0, 2.0], leaves, gradient=gradient, **TIGHT)
        return sol.ys[-1]

    found = jax.jit(jax.grad(final))(leaves)
    expected = jax.jit(jax.grad(lambda leaves: jnp.exp(2 * rate(leaves))))(leaves)
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, rtol=1e-5 if b.dtype == np.float32 else 1e-7, strict=True)


@pytest.mark.slow
def test_a_faint_leaf_that_varies_fast_is_not_hidden_by_its_neighbours():
    def field(t, y, p):
        return p["loud"].sum() + 1e-9 * p["faint"].mean() * jnp.sin(40 * t) + p["last"].sum()

    p = {"loud": jnp.zeros(100), "faint": jnp.zeros(20), "last": jnp.zeros(33)}
    found = jax.grad(lambda p: solve(field, 0.0, [0, 1.0], p).ys[-1])(p)
    assert_allclose(found["faint"], 1e-9 * (1 - np.cos(40)) / 40 / 20, rtol=1e-5)
