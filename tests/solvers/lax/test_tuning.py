"""The sizes that suit XLA change how a solve is written, and not which steps it takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint.solvers import BackwardProbe, Options, solve
from adjoint.solvers._lax import tuning

OTHER = tuning.Tuning(0, 0, 1, 0, 0, 0, 0, 0, fused_stages=0, unrolled_stage=300, few_jumps=0)


@pytest.mark.slow
@pytest.mark.usefixtures("on_xla")
@pytest.mark.parametrize("method", ["dopri5", "stiff"])
def test_other_sizes_give_the_same_steps_and_gradient(method, monkeypatch):
    def loss(p, probe):
        def field(t, y, p):
            return jnp.sin(p[0] * y[::-1]) - p[1] * y

        given = {"method": method, "options": Options(probe=probe), "throw": False}
        sol = solve(field, jnp.array([1.0, 2, 3]), [0.0, 1, 2], p, **given)
        return jnp.sum(sol.ys**2), sol.stats.steps

    def run():
        gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
        arguments = (jnp.array([1.0, 2, 3]), 0.7), BackwardProbe()
        compiled = gradient.lower(*arguments)
        (bars, report), steps = compiled.compile()(*arguments)
        jax.clear_caches()
        return compiled.as_text(), np.hstack(bars), (steps, report.steps, report.rejected)

    program, expected, counts = run()
    monkeypatch.setattr(tuning, "CPU", OTHER)
    monkeypatch.setattr(tuning, "GPU", OTHER)
    other_program, found, other_counts = run()
    assert other_program != program
    assert other_counts == counts
    np.testing.assert_allclose(found, expected, rtol=1e-9)
