"""Loops and branches update large arrays in place, and only where nothing else still reads them."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from .programs import assert_same, kernel_of

SIZE = 100


def put(x, k, value):
    return lax.dynamic_update_index_in_dim(x, value, k, 0)


def random_block(rng, depth):
    """A function from three arrays and a counter to three arrays, which may alias one another."""
    steps = []
    for _ in range(rng.integers(1, 5)):
        kind, (a, b, c) = rng.integers(8 if depth else 5), rng.integers(3, size=3)
        inner = [random_block(rng, depth - 1) for _ in range(2 * (kind >= 5))]
        steps.append((kind, a, b, c, inner))

    def block(xs, k):
        xs = list(xs)
        for kind, a, b, c, inner in steps:
            if kind < 2:
                xs[a] = put(xs[b], k + kind, xs[c][k] + 1)
            elif kind == 2:
                xs[a] = xs[b][::-1] / 2 - xs[c].reshape(4, -1).T.ravel() / 4
            elif kind == 3:
                xs[a], xs[b] = xs[b], xs[a]
            elif kind == 4:
                xs[a] = xs[b] if c else jnp.ones_like(xs[b])
            elif kind == 5:
                branches = [lambda xs, fn=fn: fn(xs, k) for fn in inner]
                xs = lax.switch(k % 4 - 1, [*branches, list], xs)
            else:
                rounds = k % 3 if kind == 6 else 2
                xs = lax.fori_loop(0, rounds, lambda j, ys, f=inner[0], x=xs[a]: (
                    f([ys[0], ys[1], put(ys[2], j, x[j])], k + j)
                ), xs)  # fmt: skip
        return xs

    return block


@pytest.mark.parametrize(
    ("first", "size"),
    [(0, SIZE), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(20, SIZE), (40, 8)])],
)
def test_random_programs_of_loops_branches_and_updates(first, size):
    blocks = {
        seed: random_block(np.random.default_rng(seed), 2) for seed in range(first, first + 12)
    }
    functions = {seed: lambda x, k, fn=fn: fn(list(x), k) for seed, fn in blocks.items()}
    x = np.random.default_rng(0).normal(size=(8, 3, size))
    assert_same(functions, x, np.arange(8), roundings=100)


def test_a_loop_writes_rows_through_branches_and_inner_loops_without_a_copy():
    def fill(rows, count):
        def write(j, rows):
            return put(rows, j, rows[j] + 1)

        def step(k, pair):
            rows = lax.cond(k % 2, lambda x: lax.fori_loop(0, k, write, x), lambda x: x, pair[0])
            return pair[1], write(k, rows)

        return lax.fori_loop(0, count, step, (rows, jnp.zeros_like(rows)))

    kernel = kernel_of(fill, np.ones((1000, 2)), 3)
    assert kernel.longest == {0: 2000, 1: 2, 2: 2}
    assert kernel.workspace_bytes == 2 * 16000
    assert_same({"fill": fill}, np.ones((5, 1000, 2)), np.arange(5))


def test_an_array_that_is_read_after_its_update_is_copied():
    def both(x, count):
        return lax.fori_loop(0, count, lambda k, pair: (put(pair[0], k, 0.0), pair[0]), (x, x))

    assert kernel_of(both, np.ones(SIZE), 3).longest[1] == SIZE
    assert_same({"both": both}, np.ones((3, SIZE)), np.arange(3))
