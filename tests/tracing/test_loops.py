import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from adjoint._tracing.loops import loop, write

AXES = [axes for axes in itertools.product([0, None], repeat=3) if 0 in axes]


@pytest.mark.quick
@pytest.mark.parametrize("outer", AXES)
def test_a_write_under_two_vmaps_is_each_sample_s_own(outer):
    rng = np.random.default_rng(0)
    full = rng.normal(size=(2, 3, 5, 4)), rng.integers(5, size=(2, 3)), rng.normal(size=(2, 3, 4))
    for inner in AXES:
        places = [
            (slice(None) if a == 0 else 0, slice(None) if b == 0 else 0)
            for a, b in zip(outer, inner, strict=True)
        ]
        found = jax.vmap(jax.vmap(write, inner), outer)(
            *(jnp.asarray(x[place]) for x, place in zip(full, places, strict=True))
        )
        for i, j in np.ndindex(2, 3):
            rows, index, row = (
                x[i * (a == 0), j * (b == 0)] for x, a, b in zip(full, outer, inner, strict=True)
            )
            expected = rows.copy()
            expected[index] = row
            assert_array_equal(found[i, j], expected)


def test_a_loop_tells_its_body_which_samples_have_finished():
    def count(limit, stride):
        def body(carry, active):
            return carry[0] + active, carry[1] + stride * active

        return loop(lambda carry: carry[0] < limit, body, (jnp.int32(0), jnp.int32(0)))[1]

    limits, strides = np.int32([0, 3, 1]), np.int32([2, 5])
    assert count(limits[1], strides[0]) == 6
    by_limit = jax.vmap(jax.vmap(count, (None, 0)), (0, None))(limits, strides)
    by_stride = jax.vmap(jax.vmap(count, (0, None)), (None, 0))(limits, strides)
    assert_array_equal(by_limit, np.outer(limits, strides))
    assert_array_equal(by_stride, np.outer(strides, limits))


@pytest.mark.quick
@pytest.mark.parametrize("mapped", [(), (0,), (1,), (2,), (0, 1, 2)])
def test_the_tangent_of_a_write_under_a_vmap(mapped):
    rng = np.random.default_rng(0)
    rows, rows_dot = rng.normal(size=(2, 3, 5, 4))
    row, row_dot = rng.normal(size=(2, 3, 4))
    full = rows, np.array([4, 0, 2]), row

    def moved(rows, index, row, *dots):
        def written(rows, row):
            return write((rows, jnp.arange(5)), index, (row, index))[0]

        return jax.jvp(written, (rows, row), dots)

    axes = [0 if i in mapped else None for i in range(3)]
    given = [x if i in mapped else x[0] for i, x in enumerate(full)]
    found = jax.jit(jax.vmap(moved, (*axes, 0, 0)))(*given, rows_dot, row_dot)
    for k in range(3):
        own, index, new = (x[k * (i in mapped)] for i, x in enumerate(full))
        is_new = (np.arange(5) == index)[:, None]
        assert_array_equal(found[0][k], np.where(is_new, new, own))
        assert_array_equal(found[1][k], np.where(is_new, row_dot[k], rows_dot[k]))
