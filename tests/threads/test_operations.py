"""Each operation of the translator, built for the host, against XLA."""

import functools
import itertools

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
import pytest
from jax import lax

from adjoint._translate import Untranslatable, kernel

from .programs import assert_same, kernel_of

slow = pytest.mark.slow
REALS = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, 7, -30, 1e9, np.inf, -np.inf, np.nan]
COMPARISONS = {name: getattr(lax, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]}


def pairs(values, dtype):
    return np.array(list(itertools.product(values, values)), dtype).T


def unary(module, names):
    return {name: lambda a, b, name=name: getattr(module, name)(a) for name in names.split()}


def binary(names):
    return {name: getattr(lax, name) for name in names.split()}


def conversions(names):
    return {name: lambda a, b, name=name: a.astype(name) for name in names.split()}


def real_functions():
    functions = unary(lax, "abs neg sign floor ceil round is_finite sqrt rsqrt cbrt square exp")
    functions |= unary(lax, "exp2 expm1 log log1p sin cos tan tanh logistic erf")
    functions |= unary(jnp, "rint signbit log2 frexp real imag")
    functions |= binary("add sub mul div rem max min pow atan2 nextafter") | COMPARISONS
    functions |= conversions("bool int8 int32 int64 uint8 uint32 float32 float64 complex128")
    functions["clamp"] = lambda a, b: lax.clamp(b, a, jnp.ones_like(a))
    functions["total order"] = lambda a, b: jnp.searchsorted(a[None], b)
    functions["checkpoint"] = lambda a, b: lax.reduce_precision(a, 11, 52)
    return functions


@pytest.mark.parametrize("dtype", [pytest.param("float64", marks=pytest.mark.quick), "float32"])
def test_real_numbers(dtype):
    assert_same(real_functions(), *pairs(REALS, dtype), roundings=32)


@slow
def test_special_functions():
    functions = unary(lax, "asin acos atan sinh cosh asinh acosh atanh erfc erf_inv lgamma digamma")
    functions["i0e"] = lambda a, b: special.i0e(a)
    assert_same(functions, np.array(REALS), np.array(REALS), roundings=1000)


def integer_functions(is_signed):
    functions = unary(lax, "neg sign bitwise_not clz population_count" + " abs" * is_signed)
    functions |= binary("add sub mul div rem max min bitwise_and bitwise_or bitwise_xor")
    functions |= binary("shift_left shift_right_logical shift_right_arithmetic") | COMPARISONS
    functions |= conversions("bool int8 uint32 int64 float32 float64")
    functions["clamped index"] = lambda a, b: lax.dynamic_slice(
        jnp.arange(9.0), [a], [2], allow_negative_indices=False
    )
    return functions


@pytest.mark.parametrize(
    "dtype",
    ["int32", *(pytest.param(x, marks=slow) for x in ["int8", "int64", "uint16", "uint64"])],
)
def test_integers(dtype):
    least, most, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
    values = [0, 1, 2, 7, bits - 1, bits, most - 1, most, *[least, -1, -7] * (least < 0)]
    assert_same(integer_functions(least < 0), *pairs(values, dtype))


def test_booleans():
    functions = binary("bitwise_and bitwise_or bitwise_xor max min") | COMPARISONS
    functions |= unary(lax, "bitwise_not") | conversions("int32 float32")
    functions["constant"] = lambda a, b: np.array([True, False, True]) ^ a
    assert_same(functions, *pairs([False, True], bool))


def complex_functions():
    functions = unary(lax, "abs neg real imag conj exp log sqrt sin cos")
    return functions | binary("add sub mul div eq ne") | conversions("complex64 complex128")


@pytest.mark.parametrize(
    "dtype",
    [pytest.param("complex128", marks=pytest.mark.quick), pytest.param("complex64", marks=slow)],
)
def test_complex_numbers(dtype):
    values = [1, -2, 3j, -0.5j, 0.3 - 2j, -4 + 1e-3j, 1e-20 + 1e-21j, complex(np.nan, np.nan)]
    table = np.array(np.random.default_rng(0).normal(size=(120, 2)) @ [1, 1j], dtype)
    functions = complex_functions()
    functions["constants"] = lambda a, b: (a * table[:3], table, np.array(np.inf + 0.1j, dtype))
    functions["large quotient"] = lambda a, b: (a * 1e30) / (b * 1e30 + 1e29)
    assert_same(functions, *pairs(values, dtype), roundings=32)


def array_functions(n):
    """Of a matrix of `n` rows and three columns, and indices that may be out of range."""
    places = np.array([2, 0, 2, 1])
    return {
        "transpose": lambda x, k: jnp.transpose(x.reshape(1, n, 3), (2, 0, 1)) * 2,
        "reshaped view": lambda x, k: (x.T + 1).reshape(n, 3)[::-1] * x,
        "slice": lambda x, k: x[1::2, ::-1],
        "broadcast": lambda x, k: x[:, None] - x[0][None, :, None],
        "iota": lambda x, k: lax.broadcasted_iota(x.dtype, x.shape, 0) * x,
        "concatenate": lambda x, k: jnp.concatenate([x, x[:, :0], -x[:, :1]], axis=1),
        "pad": lambda x, k: lax.pad(x, 7.0, [(-1, 2, 1), (1, -2, 2)]),
        "dynamic slice": lambda x, k: lax.dynamic_slice(x, k[:2], (2, 2)),
        "update": lambda x, k: (lax.dynamic_update_slice(x, -x[:2, :2], k[:2]), x + 1),
        "gather": lambda x, k: (x.at[k].get(mode="clip"), x.at[k, k[::-1]].get(mode="fill")),
        "batched gather": lambda x, k: jnp.take_along_axis(x, abs(k[None, :3]) % n, axis=0),
        "scatter": lambda x, k: (x.at[k].add(x[:4]), x.at[k, 1].max(x[:4, 0], mode="clip")),
        "fixed scatter": lambda x, k: (x.at[places].mul(x[:4]), x.at[1:3].set(0)),
        "segment sum": lambda x, k: jax.ops.segment_sum(x[:4], places % 2, 2),
        "batched scatter": lambda x, k: jax.vmap(lambda r, j: r.at[j].set(9.0))(x[:4], k),
        "window out of bounds": lambda x, k: lax.scatter_add(
            x, k[:1], x[:2], lax.ScatterDimensionNumbers((0, 1), (), (0,)), mode="drop"
        ),
        "reduce": lambda x, k: (x.sum(0), x.max(), x.prod(1), (x > 0).all(1), x[:0].sum()),
        "argmax": lambda x, k: (jnp.argmax(x, 0), jnp.argmin(x)),
        "cumulative": lambda x, k: (jnp.cumsum(x, 0), lax.cummax(x, 1, reverse=True)),
        "pool": lambda x, k: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 1), "SAME"),
        "sort": lambda x, k: (jnp.sort(x, 0), jnp.argsort(jnp.round(x[:, 0])), lax.top_k(x, 2)),
        "dot": lambda x, k: (x.T @ x, x @ x[0], jnp.einsum("ab,ac->cab", x, x[::-1])),
        "interp": lambda x, k: jnp.interp(x[0], np.arange(n) - 2.0, x[:, 1]),
    }


@pytest.mark.parametrize(
    ("rows", "small"), [(5, 64), (5, 8), *(pytest.param(40, x, marks=slow) for x in (64, 8))]
)
def test_arrays_as_scalars_and_in_loops(rows, small, monkeypatch):
    monkeypatch.setattr(kernel, "_STYLES", [(small, 10**5)])
    rng = np.random.default_rng(rows)
    x, k = rng.normal(size=(12, rows, 3)), rng.integers(-rows - 2, rows + 2, (12, 4))
    x[0, 1, 1], k[1, 0] = np.nan, rows - 1
    assert_same(array_functions(rows), x, k, roundings=200)


@pytest.mark.parametrize("count", [1, pytest.param(12, marks=slow)])
def test_linear_algebra(count):
    def triangular(a, b, **given):
        return lax.linalg.triangular_solve(a + 1j * a.mT, b + 0j, **given)

    functions = {
        "solve": jnp.linalg.solve,
        "cholesky": lambda a, b: (jnp.linalg.cholesky(a @ a.mT), jnp.linalg.cholesky(-a)),
    }
    flags = ["left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"]
    for bits in "00000", "11000", "10110", "01101", "11111", "00010":
        given = {flag: bit == "1" for flag, bit in zip(flags, bits, strict=True)}
        functions[bits] = functools.partial(triangular, **given)
    a, b = np.random.default_rng(0).normal(size=(2, 4, count, 3, 3))
    assert_same(functions, a + 6 * np.eye(3), b, roundings=200)


@slow
def test_random_bits():
    def draw(seed):
        return jax.random.normal(jax.random.fold_in(jax.random.key(seed), 3), (3,))

    assert_same({"normal": draw}, np.arange(5), roundings=200)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x.view(jnp.uint8), "reads the bits of float64 as uint8"),
        (jnp.fft.fft, "has the operation fft"),
        (lambda x: x.astype(jnp.bfloat16) * 2, "computes in bf16"),
        (lambda x: jnp.tanh(x + 1j), "has the operation tanh on complex128"),
        (lambda x: lax.reduce_precision(x, 5, 10), "has the operation reduce_precision"),
    ],
)
def test_what_is_not_known_is_named(fn, cause):
    with pytest.raises(Untranslatable, match=cause):
        kernel_of(fn, np.ones(4))


def sources():
    """Of kernels that hold these operations, for another compiler to try."""
    for functions, args in [
        *((real_functions(), np.ones(2, dtype)) for dtype in ("float32", "float64")),
        (integer_functions(True), np.ones(2, "int64")),
        (integer_functions(False), np.ones(2, "uint8")),
        *((complex_functions(), np.ones(2, dtype)) for dtype in ("complex64", "complex128")),
        (array_functions(40), (np.ones((40, 3)), np.arange(4))),
    ]:
        yield kernel_of(lambda *x, own=functions: [fn(*x) for fn in own.values()], *args).source
