"""What measurements in mid-circuit cost, and postselection."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint.circuits._plan.outcomes import on_density_matrix
from tests.circuits.random_inputs import all_nan, assert_close

Z = qc.PauliSum([1.0], ["Z0"])


def test_only_outcomes_that_are_still_needed_take_room():
    def spare_wires(gates, *wanted):
        return on_density_matrix(2, qc.Circuit(2, gates)._gates._operations, wanted).spare_wires

    def round_of(name):
        return [qc.MidMeasure(name, 0), qc.Hadamard(0), qc.When({name: 1}, qc.PauliX(1))]

    rounds = [round_of(str(k)) for k in range(40)]
    assert spare_wires(rounds) == 1
    assert spare_wires(rounds, "3", "17") == 3
    assert spare_wires([qc.MidMeasure("a", 0), qc.When({"a": 1}, qc.PauliX(1))], "a") == 0


@pytest.mark.slow
def test_many_measurements_resets_and_postselections():
    """The chance of all the outcomes together is far below the least float."""

    def weakly_measured(angle):
        select = qc.RY(3.0, 1), qc.MidMeasure("b", 1, postselect=0), qc.Reset(1)
        one = qc.CRY(angle, [0, 1]), qc.MidMeasure("a", 1, postselect=0), select
        return qc.expval(qc.Circuit(2, [qc.Hadamard(0), [one] * 200]), Z)

    def expected(angle):
        return 2 / (1 + jnp.cos(angle / 2) ** 400) - 1

    assert_close(*(jax.value_and_grad(f)(0.2) for f in (weakly_measured, expected)))


def test_a_wide_circuit_with_few_measurements_stays_a_statevector():
    gates = [
        *(qc.RY(0.8, 0), qc.CNOT([0, 17]), qc.MidMeasure("a", 0), qc.Reset(0)),
        *(qc.When({"a": 0}, qc.Hadamard(17)), qc.MidMeasure("b", 17, postselect=1)),
    ]
    weights = np.array([np.cos(0.4) ** 2 / 2, np.sin(0.4) ** 2])
    found = qc.probs(qc.Circuit(18, gates), [17], outcomes=["b", "a"])
    assert_close(found, np.r_[np.zeros(6), weights / weights.sum()])


@pytest.mark.slow
@pytest.mark.parametrize("noise", [[], [qc.PhaseFlip(0.1, 0)]], ids=["statevector", "density"])
def test_postselecting_on_the_impossible(noise):
    def energy(angle):
        gates = qc.RX(angle, 0), noise, qc.MidMeasure("a", 0, postselect=0)
        return qc.expval(qc.Circuit(2, gates), Z)

    with pytest.raises(ValueError, match="postselects on what is impossible"):
        jax.grad(energy)(np.pi)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(energy)))(jnp.array([np.pi, 3.0]))
    assert all_nan((values[0], slopes[0]))
    assert_close((values[1], slopes[1]), (1.0, 0.0))
