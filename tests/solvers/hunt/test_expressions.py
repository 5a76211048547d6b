"""A few of the random fields of `make hunt`."""

import jax
import numpy as np
import pytest

from . import expressions, spellings
from .shapes import SHAPES
from .trials import count, run


@pytest.mark.parametrize(
    "form", [1, 6, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 5, 9, 36))]
)
def test_each_result_is_right_or_refused_and_few_are_refused(form):
    counts = count(run(expressions, form, range(20)))
    assert not [outcome for outcome in counts if "WRONG" in outcome]
    assert counts["refused, resolvable"] <= 2
    assert counts["right"] >= 10


@pytest.mark.parametrize(
    ("state", "slope", "roundings", "outcome"),
    [
        (1 + 2e-5, 2, 1e15, "right"),
        (1 + 4e-5, 2, 1e15, "WRONG value, resolvable"),
        (1 + 4e-5, 2, 1e4, "right"),
        (1.01, np.nan, 1e-3, "WRONG value, beyond the precision"),
        (1, np.inf, 1e15, "WRONG gradient, resolvable"),
        (1, np.nan, 1e15, "refused, resolvable"),
        (np.nan, np.nan, 10, "refused, beyond the precision"),
    ],
)
def test_the_verdict(state, slope, roundings, outcome):
    results = {
        "states": (np.array([state], float), 1, 1),
        "by y0": (np.array([slope], float), 2, 2),
    }
    assert expressions.judge(results, 1e-7, roundings, (0, 0)).outcome == outcome


@pytest.mark.slow
def test_every_spelling_means_its_shape():
    rng, z = np.random.default_rng(0), np.array([-2.9, -0.4, -2e-9, -3e-10, 4e-10, 3e-9, 0.1, 2.9])
    z, w = np.tile(z, 2), np.repeat([0.3, 1e-9], z.size)
    shapes = SHAPES | {"size": lambda z, w: abs(z)}
    cases = [
        (kind, f"lambda z, w: {spellings.expand(rng, rule)}")
        for kind, rules in spellings.RULES.items()
        for rule in rules
    ]
    cases += [("root", f"{name}(on_host('root'))") for name in spellings.WRAPPERS]
    found = jax.jit(jax.vmap(lambda z, w: [spellings.read(s)(z, w) for _, s in cases]))(z, w)
    for (kind, source), values in zip(cases, found, strict=True):
        np.testing.assert_allclose(values, shapes[kind](z, w), 1e-9, 1e-14, err_msg=source)
