"""A few of the random systems of `make hunt`."""

import numpy as np
import pytest

from . import piecewise_linear as exact
from . import switching
from .trials import count, run


@pytest.mark.slow
@pytest.mark.parametrize("form", [pytest.param(0, marks=pytest.mark.optimised), 10])
def test_each_gradient_is_right_or_refused_and_few_are_refused(form):
    counts = count(run(switching, form, range(60)))
    assert set(counts) <= {"right", "refused", "slides, refused"}
    assert counts["right"] >= 40
    assert counts["refused"] <= 1


def test_the_exact_gradient_is_that_of_the_exact_solution():
    p = exact.draw(np.random.default_rng([0, 2]))
    pieces, step = exact.itinerary(p, 0, False), 1e-6 * np.ones(exact.SIZE)
    assert len({which for _, _, which, _ in pieces}) > 3

    def solved(q):
        return exact.saved_states(q, exact.itinerary(q, 0, False), False)

    ahead, behind = (solved(p | {"y0": p["y0"] + sign * step}) for sign in (1, -1))
    found = exact.jacobian(p, pieces, False)[-exact.SIZE :].sum(0)
    np.testing.assert_allclose(found, (ahead - behind) / 2e-6, rtol=1e-5)
