"""The kernel refuses any buffer or index that is out of line. `.ci/sanitize` runs these too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint.circuits._plan.blocks import blocks_of
from adjoint.circuits.native._encoding import as_operand, encode
from adjoint.circuits.native._tiling import plan_tiles
from adjoint.circuits.native.backend import find_kernel

from ..random_inputs import circuit_of, complex_normal, random_ops

QUBITS = 7
SIZE = 2**QUBITS
WIDTH = find_kernel().vector_bytes
BLOCKS = blocks_of(
    QUBITS, circuit_of(QUBITS, random_ops(np.random.default_rng(0), QUBITS))._gates._operations
)
PLAN = encode(BLOCKS, plan_tiles(BLOCKS, 16, WIDTH, False), b"\1" * 10**5).view(np.int64)[1:]
# Which of these depends on whether XLA ran the call at once.
REFUSAL = jax.errors.JaxRuntimeError, ValueError


def call(name, operands, results, encoded, vector_bytes=WIDTH, **flags):
    """Operands and results are shapes, or pairs of a shape and a dtype."""

    def typed(shapes):
        return [s if isinstance(s[0], tuple) else (s, np.complex128) for s in shapes]

    handler = jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(*s) for s in typed(results)])
    arrays = [jnp.ones(*s) for s in typed(operands)]
    flags |= {"conjugate": False, "transposed": False} if "pauli" in name else {}
    found = handler(as_operand(encoded), *arrays, vector_bytes=np.int64(vector_bytes), **flags)
    return jax.block_until_ready(found)


def backward(
    encoded=PLAN,
    entries=(1, BLOCKS.entry_count),
    state=(1, SIZE),
    costates=(1, 2 * SIZE),
    **options,
):
    results = [state, costates, (1, 2 * BLOCKS.entry_count)]
    return call(
        "adjoint_backward", [entries, state, costates], results, encoded, to_start=True, **options
    )


@pytest.mark.quick
def test_the_unchanged_call_runs():
    assert np.any(backward()[2])


REAL = np.float64


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: backward(entries=(1, BLOCKS.entry_count - 1)), "wrong shape"),
        (lambda: backward(entries=(3, BLOCKS.entry_count)), "number of samples"),
        (lambda: backward(entries=((1, BLOCKS.entry_count), np.complex64)), "wrong dtype"),
        (lambda: backward(state=(1, SIZE // 2)), "wrong shape"),
        (lambda: backward(state=(SIZE,)), "wrong shape|number of samples"),
        (lambda: backward(state=((1, SIZE), REAL)), "wrong dtype"),
        (lambda: backward(costates=(1, SIZE)), "wrong shape"),
        (lambda: backward(vector_bytes=24), "vector width"),
        (lambda: backward(vector_bytes=128), "vector width"),
        (lambda: backward(PLAN[:-1]), "ends early|past the plan"),
        (lambda: backward([*PLAN, 0]), "left over"),
        (lambda: backward([QUBITS, BLOCKS.entry_count - 4, *PLAN[2:]]), "past the end"),
        (lambda: call("adjoint_forward", [(1, 0), (1, 2)], [(1, 4)], [2, 0, 0]), "differ in shape"),
        (lambda: call("adjoint_forward", [(1, 0)] * 3, [(1, 4)] * 3, [2, 0, 0]), "whole sets"),
        (lambda: call("adjoint_forward", [(1, 0)], [(1, 4)], [63, 0, 0]), "too many qubits"),
        (lambda: call("adjoint_pauli_overlap", [(1, 4)] * 2, [((1, 1), REAL)], [8, 0]), "outside"),
        (lambda: call("adjoint_pauli_overlap", [(1, 4)] * 2, [((1, 1), REAL)], [0, -1]), "outside"),
        (
            lambda: call("adjoint_pauli_overlap", [(1, 6)] * 2, [((1, 1), REAL)], [0, 0]),
            "power of two",
        ),
        (
            lambda: call("adjoint_pauli_overlap", [(1, 2), (1, 4)], [((1, 1), REAL)], [0, 0]),
            "wrong shape",
        ),
        (
            lambda: call(
                "adjoint_pauli_apply", [((1, 1), REAL), (1, 4)], [(1, 4), ((1, 1), REAL)], [0] * 4
            ),
            "wrong shape",
        ),
    ],
)
def test_bad_calls_are_refused(attempt, message):
    with pytest.raises(REFUSAL, match=f"adjoint kernel: .*({message})"):
        attempt()


GUARD = 64


def trespasses(encoded, entry_count=BLOCKS.entry_count):
    """Whether a sweep reads or writes outside its own sample's rows, or past the entries.

    Two equal samples lie between samples of NaN, with one of zeros between them. A stray read
    brings in a NaN or makes the two differ, and a stray write leaves a mark among the zeros.
    """
    rng = np.random.default_rng(0)
    entries = np.full((1, BLOCKS.entry_count + GUARD), np.nan, complex)
    entries[0, :entry_count] = np.exp(1j * rng.uniform(-1, 1, entry_count)) / 2
    samples = np.array([[np.nan], [1], [0], [1], [np.nan]])
    state, costates = (samples * complex_normal(rng, 1, size) for size in (SIZE, 2 * SIZE))
    shapes = state.shape, costates.shape, (len(samples), 2 * entries.size)
    handler = jax.ffi.ffi_call(
        "adjoint_backward", [jax.ShapeDtypeStruct(s, complex) for s in shapes]
    )
    found = handler(
        as_operand(encoded), entries, state, costates, vector_bytes=np.int64(WIDTH), to_start=True
    )
    _, first, zeros, second, _ = np.concatenate(found, axis=1)
    past_the_entries = np.reshape(found[2], (2 * len(samples), -1))[:, -GUARD:]
    return not np.array_equal(first, second) or zeros.any() or past_the_entries.any()


def test_the_guards_show_a_read_past_the_entries():
    assert not trespasses(PLAN)
    assert trespasses(PLAN, BLOCKS.entry_count - 4)


def test_a_corrupted_plan_is_refused_or_stays_in_bounds():
    rng, messages, accepted = np.random.default_rng(0), [], 0
    for _ in range(300):
        encoded = PLAN.copy()
        place = rng.integers(len(encoded))
        encoded[place] = rng.choice(
            [-1, 0, 2**62, encoded[place] + 1, encoded[place] ^ 1 << rng.integers(9)]
        )
        try:
            assert not trespasses(encoded), f"number {place} of the plan is {encoded[place]}"
            accepted += encoded[place] != PLAN[place]
        except REFUSAL as error:
            messages.append(str(error))
    assert accepted > 10
    assert len(set(messages)) > 10
    assert all("INVALID_ARGUMENT: adjoint kernel" in message for message in messages)


def test_a_series_and_a_sparse_matrix_stay_in_bounds():
    def run(name, *operands, results, **flags):
        types = [jax.ShapeDtypeStruct((1, size), np.complex128) for size in results]
        arrays = [np.asarray(x)[None] if isinstance(x, list) else x for x in operands]
        found = jax.ffi.ffi_call(name, types)(*arrays, vector_bytes=np.int64(WIDTH), **flags)
        return np.asarray(found[-1])[0]

    def series(degree, room=126):
        schedule = [1.0, 0.0, 1.0, degree]
        return run(
            "adjoint_series", as_operand([1, 0]), [0.5], schedule, [1 + 0j, 0], results=[room, 2]
        )

    def sparse(columns, starts, transposed=False):
        indices = (np.array([x], np.int32) for x in (columns, starts))
        return run("adjoint_sparse", [2.0], *indices, [1j, 3], results=[2], transposed=transposed)

    np.testing.assert_allclose(series(20), [np.cos(0.5), -1j * np.sin(0.5)])
    assert sparse([1], [0, 1, 1]).tolist() == [6, 0]
    assert sparse([1], [0, 1, 1], True).tolist() == [0, 2j]
    for attempt, message in [
        (lambda: series(np.nan), "out of range"),
        (lambda: series(20, 6), "wrong shape"),
        (lambda: sparse([2], [0, 1, 1]), "column lies outside"),
        (lambda: sparse([1], [0, 2, 2], True), "row lies outside"),
    ]:
        with pytest.raises(REFUSAL, match=message):
            attempt()
