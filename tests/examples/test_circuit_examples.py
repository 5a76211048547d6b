import jax
import numpy as np
import pytest
from scipy.linalg import expm

from examples import (
    adapt_vqe,
    decay_rates,
    learn_hamiltonian,
    natural_gradient,
    noisy_vqe,
    pulse_control,
    qaoa_maxcut,
    quantum_classifier,
    vqe_h2o,
    vqe_lih,
)
from examples.vqe import Molecule, find_ground_state
from tests.circuits import reference as ref


@pytest.fixture
def out(tmp_path):
    with jax.enable_x64(False):  # as a user runs them
        yield tmp_path
    (plot,) = tmp_path.glob("*.png")
    assert plot.stat().st_size > 10_000


@pytest.mark.quick
def test_lithium_hydride(out, capsys):
    assert vqe_lih.main(out) == pytest.approx(-7.880982, abs=1e-4)
    assert "Back end: native" in capsys.readouterr().out


def test_water_to_chemical_accuracy(out):
    assert 0 < vqe_h2o.main(out) + 75.012980 < 1.6e-3


def test_adapt_vqe_reaches_chemical_accuracy(out):
    assert 0 < adapt_vqe.main(out) + 7.880982 < 1.6e-3


@pytest.mark.slow
@pytest.mark.optimised
def test_natural_gradient_finds_the_ising_ground_state(out):
    assert natural_gradient.main(out) == pytest.approx(-12.784906, abs=1e-3)


def test_a_missed_energy_is_an_error(out):
    with pytest.raises(SystemExit, match="missed"):
        find_ground_state(Molecule("H2", 2, exact_energy=-1.2, target_error=1e-4), out)


@pytest.mark.slow
@pytest.mark.optimised
def test_maxcut_on_twenty_qubits(out):
    assert 0.85 < qaoa_maxcut.main(out) < 1


@pytest.mark.slow
def test_classifier(out):
    assert quantum_classifier.main(out) > 0.93


@pytest.mark.slow
@pytest.mark.optimised
def test_the_pulse_is_a_cnot_to_scipy_too(out):
    amplitudes, duration, phase = pulse_control.unpack(pulse_control.main(out))
    pulse = np.eye(4)
    for x, y in amplitudes.T:
        hamiltonian = (ref.pauli("ZZ") + x * ref.pauli("IX") + y * ref.pauli("IY")) / 2
        pulse = expm(-1j * hamiltonian * duration / pulse_control.SLICES) @ pulse
    gate = ref.pauli_rotation(phase, "ZI") @ pulse
    assert abs(np.vdot(ref.controlled(ref.PAULI["X"]), gate) / 4) ** 2 > 1 - 1e-5


@pytest.mark.slow
def test_a_hamiltonian_is_learned_from_its_time_series(out):
    assert learn_hamiltonian.main(out) < 0.05


@pytest.mark.slow
def test_training_with_the_noise_wins_some_of_the_energy_back(out):
    ideal, retrained = noisy_vqe.main(out)
    chain = ref.pauli_sum(noisy_vqe.CHAIN.coefficients, noisy_vqe.WORDS, noisy_vqe.SPINS)
    assert 0 < ideal[0] - np.linalg.eigvalsh(chain)[0] < 0.05
    assert (retrained[1:] < ideal[1:] - 0.01).all()


@pytest.mark.slow
def test_decay_rates_are_learned_from_a_time_series(out):
    assert decay_rates.main(out) < 0.01
