import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from adjoint.solvers._algebra.dependence import Rank
from adjoint.solvers._algebra.jacobian import Jacobian
from adjoint.solvers._algebra.pattern import Pattern

SEEDS = st.integers(0, 2**31)
SHUFFLE = np.random.default_rng(0).permutation(14)
BAND = (np.abs(np.subtract.outer(SHUFFLE, SHUFFLE)) <= 2).astype(bool)


@jax.jit
def solved_in_a_band(matrix, b):
    jacobian = Jacobian.of(lambda _, y: matrix @ y, b[0], b, Pattern(scipy.sparse.csr_array(BAND)))
    return [solve(b) for solve in jacobian.factored(jnp.zeros(14))]


@settings(max_examples=20)
@given(SEEDS)
def test_a_band_with_no_diagonal_and_rows_of_any_size(seed):
    rng = np.random.default_rng(seed)
    plain, sizes = rng.normal(size=(14, 14)) * BAND * (1 - np.eye(14)), 10 ** rng.uniform(-9, 9, 14)
    b = rng.normal(size=14)
    found, _ = solved_in_a_band(-sizes[:, None] * plain, sizes * b)
    _, transposed = solved_in_a_band(-sizes[:, None] * plain, b)
    assert_allclose(plain @ found, b, atol=1e-9)
    assert_allclose(plain.T @ (sizes * transposed), b, atol=1e-9)


@given(SEEDS, st.integers(0, 6))
def test_dependent_rows_are_combinations_of_the_others(seed, count):
    rng = np.random.default_rng(seed)
    matrix = (
        rng.normal(size=(6, count))
        @ rng.normal(size=(count, 9))
        * 10 ** rng.uniform(-9, 9, 9)[None]
    )
    rank = Rank.of(matrix, 2.2e-16)
    assert rank.is_independent.sum() == count
    rebuilt = rank.combinations(matrix) @ matrix + rank.is_independent[:, None] * matrix
    assert_allclose(rebuilt / rank.column_sizes, matrix / rank.column_sizes, atol=1e-12)
