"""Programs, traced as on a card, need nothing of a CPU. This takes no GPU, and no toolkit."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint import solvers
from benchmarks.h100 import lower_for_h100
from tests.circuits.random_inputs import circuit_of, random_hermitian, random_ops

RNG = np.random.default_rng(0)
PAULIS = qc.PauliSum([1.0, 0.5, -0.3], ["Z0 Z1", "X2", "Y1 X4"])
EVERY_GATE = circuit_of(6, random_ops(RNG, 6))
DENSE = qc.Hermitian(random_hermitian(RNG, 2), [3, 0])


def circuit(x):
    wanted = qc.Expval(PAULIS), qc.Var(PAULIS), qc.Expval(DENSE), qc.Probs([4, 1])
    angles = x[0] * EVERY_GATE.angles
    return sum(jnp.sum(r**2) for r in qc.measure(EVERY_GATE.with_angles(angles), wanted))


def hybrid_circuit(x):
    pulse = qc.Evolve([(lambda t, a: a * jnp.sin(t), PAULIS)], 0.0, x[1], args=x[0])
    return qc.expval(qc.Circuit(5, [qc.RY(x[0], 0), pulse, qc.CRX(x[1], [0, 2])]), PAULIS)


def solve(x, **options):
    def field(t, y, k):
        return jnp.stack([y[1], -k * y[0]])

    return jnp.sum(solvers.solve(field, x, jnp.arange(3.0), x[0], throw=False, **options).ys)


def solve_with_jumps_and_events(x):
    jumps = solvers.Jumps(x[1:], lambda t, y, k, i: y + k)
    bounce = solvers.Event(lambda t, y, k: y[0], lambda t, y, k: -y, direction=-1)
    return solve(x, jumps=jumps, events=(bounce,))


PROGRAMS = circuit, hybrid_circuit, solve, solve_with_jumps_and_events


@pytest.mark.quick
@pytest.mark.parametrize("fn", PROGRAMS)
def test_value_and_gradient(fn):
    text = lower_for_h100(jax.value_and_grad(fn), np.zeros(2)).as_text()
    assert not re.findall(r"custom_call @(\w+)", text)
    assert "callback" not in text
    contractions = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert contractions or fn not in (circuit, hybrid_circuit)
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in contractions)
    if fn is circuit:
        scatters = [line for line in text.splitlines() if "stablehlo.scatter" in line]
        assert scatters
        assert all("unique_indices = true" in line for line in scatters)


def test_a_step_is_accepted_behind_a_barrier():
    text = lower_for_h100(solve, np.zeros(2)).as_text()
    assert re.search(r"optimization_barrier \S+ : tensor<i1>", text)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [False, True])
def test_stages_written_out_as_for_a_card_give_the_closed_form(monkeypatch, batch):
    matrix, y0 = RNG.normal(size=(20, 20)) / 5, RNG.normal(size=(3, 20))

    def loss(matrix):
        given = {"batch": batch, "rtol": 1e-8, "options": solvers.Options(backend="xla")}
        ys = solvers.solve(lambda t, y, m: y @ m, y0, [0, 1.0], matrix, **given).ys
        return jnp.sum((ys[:, -1] if batch else ys[-1]) ** 2)

    expected = jax.grad(lambda m: jnp.sum((y0 @ jax.scipy.linalg.expm(m)) ** 2))(matrix)
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "cuda")
    program = jax.jit(jax.grad(loss)).lower(matrix)
    assert program.as_text().count("dot_general") > 20
    np.testing.assert_allclose(program.compile()(matrix), expected, atol=1e-4)
    jax.clear_caches()
