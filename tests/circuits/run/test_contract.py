import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint.circuits._dispatch.backend import choose_backend
from adjoint.circuits._run.energy import Energy
from adjoint.circuits._state.register import Register
from tests.circuits import reference as ref
from tests.circuits.random_inputs import random_state
from tests.engine.contract import Case, check_contract
from tests.engine.segments import Reversible

from .cases import CASES, MIXED_CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_segment_keeps_the_contract(case):
    check_contract(case())


@pytest.mark.slow
@pytest.mark.parametrize("case", MIXED_CASES, ids=lambda case: case.__name__)
def test_segment_of_an_open_circuit_keeps_the_contract(case):
    check_contract(case())


@pytest.mark.quick
def test_energy_keeps_the_contract():
    paulis = qc.PauliSum([1.0, 1.0], ["X0 Y1", "Z1"])
    matrices = np.stack([ref.pauli("XY"), ref.pauli("IZ")])
    register = Register((0, 1), choose_backend("native"))

    def turn(y, angle):
        return y * jnp.exp(1j * angle * jnp.arange(4))

    def reference(p, y):
        y = turn(y, p[0])
        return y, jnp.einsum("k,i,kij,j->", p[1], y.conj(), matrices, y).real

    def build(p):
        return Energy(
            Reversible(turn, p[0], inverse=lambda y, a: turn(y, -a)), p[1], paulis._words, register
        )

    start = jnp.asarray(random_state(np.random.default_rng(0), 2))
    check_contract(Case(build, reference, (jnp.array(0.7), jnp.array([0.5, -1.2])), start))
