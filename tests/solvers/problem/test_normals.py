import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from adjoint.solvers._problem.normals import normals, threefry

pytestmark = pytest.mark.quick


def test_the_hash_gives_the_known_answer_of_random123():
    words = jnp.array([0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3], jnp.uint32)
    assert list(map(int, threefry(words[:2], words[2:]))) == [0xC4923A9C, 0x483DF7A0]


def test_the_numbers_are_normal_independent_and_the_same_in_both_precisions():
    keys = jax.random.bits(jax.random.key(0), (2, 100_000), jnp.uint32)
    draw = jax.jit(normals, static_argnums=3)
    rows = np.array([draw(keys, *jnp.int32(at), jnp.float64) for at in [(0, 0), (1, 0), (0, 1)]])
    assert scipy.stats.kstest(rows.ravel(), "norm").pvalue > 0.01
    assert_allclose(np.cov(np.vstack([rows, (rows**2 - 1) / 2**0.5])), np.eye(6), atol=0.03)
    assert_allclose(draw(keys, *jnp.int32([0, 0]), jnp.float32), rows[0], atol=1e-4)
