"""On the kernel, an energy takes one statevector and its gradient two, at any depth."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from adjoint import circuits as qc


def energy(angles):
    words = [f"Z{wire} Z{wire + 1}" for wire in range(angles.shape[1] - 1)] + ["X0", "Y3 X9"]
    hamiltonian = qc.PauliSum(np.ones(len(words)), words)
    return qc.expval(qc.hardware_efficient(angles), hamiltonian, backend="native")


def hessian_product(angles):
    return jax.jvp(jax.grad(energy), (angles,), (angles + 1,))[1]


@pytest.mark.parametrize(
    ("fn", "layers", "states"),
    [
        (energy, 2, 1),
        (jax.value_and_grad(energy), 2, 2),
        (jax.value_and_grad(energy), 30, 2),
        (hessian_product, 10, 4),
    ],
)
@pytest.mark.optimised
def test_the_statevectors_in_the_compiled_program(fn, layers, states):
    memory = jax.jit(fn).lower(np.zeros((layers, 20, 2))).compile().memory_analysis()
    assert memory.temp_size_in_bytes / (16 << 20) == pytest.approx(states, abs=0.05)


_PEAK = """
import pathlib, jax, numpy as np
from tests.circuits.run.test_memory import energy

def kibibytes(name):
    return int(pathlib.Path("/proc/self/status").read_text().split(name + ":")[1].split()[0])

angles = np.full((4, 25, 2), 0.3, np.float32)
gradient = jax.jit(jax.grad(energy)).lower(angles).compile()
before = kibibytes("VmRSS")
assert np.isfinite(gradient(angles)).all()
print((kibibytes("VmHWM") - before) / (8 << 15))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.optimised
def test_the_statevectors_that_the_process_holds():
    """XLA's own count leaves out whatever the kernel allocates."""
    states = subprocess.check_output([sys.executable, "-c", _PEAK], text=True)
    assert float(states) == pytest.approx(2, abs=0.15)


@pytest.mark.slow
@pytest.mark.optimised
def test_checking_the_rounding_of_a_deep_circuit_holds_no_further_state():
    def energy(angles):
        return qc.expval(qc.hardware_efficient(angles), qc.PauliSum([1.0], ["Z0"]))

    angles = np.zeros((160, 18, 2), np.float32)
    compiled = jax.jit(jax.value_and_grad(energy)).lower(angles).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2.5 * (8 << 18)
