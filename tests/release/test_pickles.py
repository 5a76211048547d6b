"""The pickles of every release open, and today's name nothing that is private."""

import copy
import importlib
import io
import os
import pickle
import pickletools
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adjoint
from adjoint import circuits as qc
from adjoint import solvers

from . import objects
from .objects import CASES, NEEDS, SINCE_0_1_0, results

HERE = Path(__file__).parent
FOLDERS = {"0.1.0": HERE / "pickles", "0.2.0": HERE / "pickles-0.2.0"}
STORED = {"0.1.0": SINCE_0_1_0, "0.2.0": CASES}
EXPECTED = {release: dict(np.load(folder / "results.npz")) for release, folder in FOLDERS.items()}
COSTLY = {
    "every_gate",
    "stiff_solution",
    "pulses",
    "settings",
    "measurements",
    "torch_module",
    "device",
    "keyed_device",
    "series_pulses",
}
FIXTURES = [
    pytest.param(release, name, marks=() if name in COSTLY else pytest.mark.quick)
    for name in CASES
    for release in FOLDERS
    if name in STORED[release]
]


def require_extras(name):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])


def old_files(release, name):
    require_extras(name)
    if (release, name) != ("0.1.0", "pulses"):
        return sorted(FOLDERS[release].glob(f"{name}.*.pickle"))
    if not (file := FOLDERS[release] / f"pulses.jax-{jax.__version__}.pickle").exists():
        pytest.skip("A 0.1.0 pulse holds a jaxpr, which only the JAX that wrote it can open.")
    return [file]


def old(release, name):
    return pickle.loads(old_files(release, name)[-1].read_bytes())


@cache
def new(name):
    return CASES[name][0]()


def assert_as_recorded(release, name, value):
    # A stored solution is only read. The others are run, by code that may round differently.
    tolerance = 1e-13 if name.endswith("solution") else 1e-6
    np.testing.assert_allclose(results(name, value), EXPECTED[release][name], tolerance, tolerance)


def assert_same_tree(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other)
    for a, b in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        assert type(a) is type(b)
        assert getattr(a, "weak_type", None) == getattr(b, "weak_type", None)
        if eqx.is_array_like(a):
            np.testing.assert_array_equal(a, b, strict=True)


def private_names(value):
    """Protocol 2 spells out each name that it imports in one instruction."""
    operations = pickletools.genops(pickle.dumps(value, 2))
    paths = {argument.replace(" ", ".") for op, argument, _ in operations if op.name == "GLOBAL"}
    ours = {path for path in paths if path.startswith("adjoint.")}

    def is_public(path):
        module, _, name = path.rpartition(".")
        return "._" not in path and name in importlib.import_module(module).__all__

    # JAX chooses how its own arrays and random keys are stored.
    of_jax = {path for path in paths if re.match("jax(?!.*(array|random|prng))", path)}
    return {path for path in ours if not is_public(path)} | of_jax


@pytest.mark.parametrize(("release", "name"), FIXTURES)
def test_an_old_pickle_gives_the_results_it_gave(release, name):
    files = old_files(release, name)
    assert files
    for file in files:
        assert_as_recorded(release, name, pickle.loads(file.read_bytes()))


@pytest.mark.parametrize(
    ("release", "name"),
    # An object of both releases opens as the same tree from each, so the older stands for both.
    [one for one in FIXTURES if one.values[0] == "0.1.0" or one.values[1] not in SINCE_0_1_0],
)
def test_an_old_object_can_be_pickled_again_and_copied(release, name):
    value = old(release, name)
    assert private_names(value) == set()
    for twin in pickle.loads(pickle.dumps(value)), copy.deepcopy(value), copy.copy(value):
        assert_as_recorded(release, name, twin)


@pytest.mark.parametrize("name", CASES)
def test_a_new_pickle_names_only_public_paths(name):
    require_extras(name)
    assert private_names(new(name)) == set()


@pytest.mark.parametrize(
    "name", sorted(CASES.keys() - {"every_gate", "references", "backend_info", *NEEDS})
)
def test_a_pickle_opens_as_the_same_tree(name):
    """So it shares compiled programs with the original, and has every field of its class."""
    value = new(name)
    for protocol in 0, 2, pickle.HIGHEST_PROTOCOL:
        assert_same_tree(pickle.loads(pickle.dumps(value, protocol)), value)
    for release in reversed(FOLDERS):  # the oldest may skip
        if name in STORED[release]:
            assert jax.tree.structure(old(release, name)) == jax.tree.structure(value), release


@pytest.mark.quick
def test_the_check_of_names_can_fail():
    assert private_names(jax.tree.structure(qc.RX(0.1, wires=0))) >= {
        "jax._src.tree_util.default_registry"
    }
    assert private_names(qc.PauliSum([1.0], ["Z0"])._words[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "check"),
    [
        ("pickles/every_gate.4.pickle", "len(value) == {count} and 'Twist' in str(value)"),
        ("pickles/tree_solution.2.pickle", "abs(value.evaluate(1.0)['pair'][0] - 2) < 1e-6"),
        ("pickles-0.2.0/every_gate.4.pickle", "len(value) == {count} and 'Twist' in str(value)"),
    ],
    ids=["circuit", "solution", "format 1"],
)
def test_an_old_pickle_opens_with_nothing_imported(file, check):
    check = check.format(count=len(objects.every_gate()))
    program = f"import pickle, sys; value = pickle.load(sys.stdin.buffer); assert {check}"
    subprocess.run(
        [sys.executable, "-c", program],
        input=(HERE / file).read_bytes(),
        env=os.environ | {"JAX_ENABLE_X64": "1"},
        cwd=HERE.parents[1],
        check=True,
    )


@pytest.mark.parametrize("release", FOLDERS)
def test_torch_save(release):
    torch = pytest.importorskip("torch")
    module = torch.load(FOLDERS[release] / "torch_module.pt", weights_only=False)
    assert_as_recorded(release, "torch_module", module)
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    assert_as_recorded(release, "torch_module", torch.load(file, weights_only=False))


@pytest.mark.quick
def test_a_module_that_never_was_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("adjoint.circuits._never")


@pytest.mark.quick
def test_a_pickle_from_a_later_version_says_to_upgrade():
    _, (kind, version, data) = qc.Projector("1", 0).__reduce__()
    for arguments in (kind, version + 1, data), ("adjoint.circuits.Later", version, data):
        with pytest.raises(pickle.UnpicklingError, match="Upgrade adjoint"):
            adjoint.unpickle(*arguments)


@pytest.mark.quick
def test_a_field_that_a_pickle_lacks_takes_its_default():
    _, (kind, version, _) = solvers.Options().__reduce__()
    assert_same_tree(adjoint.unpickle(kind, version, {"safety": 0.5}), solvers.Options(safety=0.5))


class Labelled(qc.Circuit):
    pass


@pytest.mark.quick
def test_a_subclass_keeps_its_class_and_attributes():
    circuit = Labelled(1, qc.RX(0.5, wires=0))
    circuit.label = ["mine"]
    for twin in pickle.loads(pickle.dumps(circuit)), copy.deepcopy(circuit):
        assert (type(twin), twin.label, twin.angles[0]) == (Labelled, ["mine"], 0.5)
        assert twin.label is not circuit.label


@pytest.mark.quick
def test_a_pulse_with_a_function_is_copied_but_not_pickled():
    gate = qc.Evolve([(lambda t, a: a * jnp.sin(t), qc.PauliSum([1.0], ["X0"]))], 0, 1, 0.5)
    assert_same_tree(copy.deepcopy(gate), jax.tree.map(lambda leaf: leaf, gate))
    with pytest.raises(pickle.PicklingError, match="build the gate again"):
        pickle.dumps(gate)


@pytest.mark.quick
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_traced_values_are_copied(duplicate):
    def energy(x):
        circuit, observable = qc.Circuit(1, qc.RX(x, wires=0)), qc.PauliSum(x[None], ["Z0"])
        return qc.expval(duplicate(circuit), duplicate(observable))

    slope = jax.jit(jax.grad(energy))(0.3)
    np.testing.assert_allclose(slope, np.cos(0.3) - 0.3 * np.sin(0.3))


@pytest.mark.quick
def test_a_deep_copy_has_its_own_arrays():
    original = qc.Hermitian(np.eye(2), 0)
    assert copy.copy(original).matrix is original.matrix
    assert not np.shares_memory(copy.deepcopy(original).matrix, original.matrix)
