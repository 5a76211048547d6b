"""A grammar of the ways to write each feature in JAX. It gives source text, for people to read.

In a rule, `{ramp:-z}` stands for any spelling of a ramp, applied to `-z`.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np

from .shapes import SHAPES

RULES = {
    "step": [
        "where(z > 0, 1.0, 0.0)",
        "heaviside(z, 0.5)",
        "(1 + sign(z)) / 2",
        "(1 + z / abs(z)) / 2",
        "lax.cond(z < 0, lambda: 0.0, lambda: 1.0)",
        "floor(1 + tanh(z) / 2)",
        "1.0 * searchsorted(zeros(1), z)",
        "1.0 * argmax(array([0, z]))",
        "1.0 * argsort(array([z, 0]))[0]",
        "1.0 * lax.top_k(array([0, z]), 1)[1][0]",
        "1.0 * (maximum(z, 0) == z)",
        "1.0 * (array([z, 0]) >= array([z, 0]).max())[0]",
        "1.0 * (array([z, 0]) == array([z, 0]).max())[0]",
        "where(clip(z, -1, 0) < 0, 0.0, 1.0)",
        "grad(nn.hard_tanh)(tanh(z) - 1)",
        "grad(lambda x: interp(x, array([-2.0, 0, 2]), array([0.0, 0, 2])))(tanh(z))",
        *2 * ["grad(lambda x: {ramp:x})(z)", "(1 + z / {size:z}) / 2"],
        "(1 + grad(lambda x: {size:x})(z)) / 2",
        "where({ramp:z} > 0, 1.0, 0.0)",
        "where({ramp:z} == 0, 0.0, 1.0)",
        "1.0 * ({ramp:-z} <= 0)",
        "sign({ramp:z})",
        "{ramp:z} / z",
        "1 - {step:-z}",
        "{step:clip(z, -0.1, 0.1)}",
        "{step:arctan(z)}",
    ],
    "ramp": [
        "maximum(z, 0)",
        "-minimum(-z, 0)",
        "clip(z, 0)",
        "nn.relu(z)",
        "2 * nn.leaky_relu(z, 0.5) - z",
        "array([z, 0]).max()",
        "sort(array([z, 0]))[1]",
        "lax.top_k(array([0, z]), 1)[0][0]",
        "(z + {size:z}) / 2",
        "where({step:z} > 0.5, z, 0)",
    ],
    "size": [
        "abs(z)",
        "sqrt(z * z)",
        "linalg.norm(array([z]))",
        "maximum(z, -z)",
        "{ramp:z} + {ramp:-z}",
    ],
    "tanh": ["(1 + tanh(z / w)) / 2", "(1 + grad(lambda x: logaddexp(x, -x))(z / w)) / 2"],
    "sigmoid": [
        "nn.sigmoid(z / w)",
        "grad(nn.softplus)(z / w)",
        "nn.softmax(array([z / w, 0]))[0]",
    ],
    "erf": ["(1 + lax.erf(z / w)) / 2", "lax.erfc(-z / w) / 2"],
    "arctan": ["0.5 + arctan(z / w) / pi", "0.5 + arctan2(z, w) / pi"],
    "clip": [
        "clip(z / w, 0, 1)",
        "(1 + nn.hard_tanh(2 * z / w - 1)) / 2",
        "interp(z / w, array([0.0, 1]), array([0.0, 1]))",
        "minimum({ramp:z} / w, 1)",
    ],
    "root": [
        "(1 + z / sqrt(z**2 + w**2)) / 2",
        "(1 + z * lax.rsqrt(z**2 + w**2)) / 2",
        "(1 + z / hypot(z, w)) / 2",
        "(1 + grad(lambda x: sqrt(x**2 + w**2))(z)) / 2",
    ],
    "quotient": ["(1 + z / ({size:z} + w)) / 2", "(1 + nn.soft_sign(z / w)) / 2"],
    "gaussian": [
        "exp(-((z / w) ** 2) / 2) / (w * sqrt(2 * pi))",
        "exp(-z * z / (2 * w * w)) / (w * sqrt(2 * pi))",
        "grad(lambda x: lax.erf(x / (w * sqrt(2.0))))(z) / 2",
    ],
    # A bare cosh overflows, and then JAX's own derivative of the field is NaN.
    "sech": [
        "1 / (pi * w * cosh(clip(z / w, -60, 60)))",
        "2 * exp(-logaddexp(z / w, -z / w)) / (pi * w)",
    ],
    "lorentzian": ["w / (pi * (z**2 + w**2))", "grad(lambda x: arctan(x / w))(z) / pi"],
    "sigmoids": ["({sigmoid:z + w} - {sigmoid:z - w}) / (2 * w)"],
    "box": ["where({size:z} < w, 0.5 / w, 0)", "({step:z + w} * {step:w - z} > 0.5) / (2 * w)"],
}


def spell(rng, kind, argument="z", depth=2):
    """A random spelling, in which rules nest at most `depth` deep."""
    rule = rng.choice([rule for rule in RULES[kind] if depth or "{" not in rule])
    return expand(rng, rule, argument, depth)


def expand(rng, rule, argument="z", depth=2):
    text = re.sub(r"\bz\b", argument if argument.isalpha() else f"({argument})", rule)
    return re.sub(r"\{(\w+):(.*?)\}", lambda m: f"({spell(rng, m[1], m[2], depth - 1)})", text)


def in_cond(f):
    return lambda z, w: jax.lax.cond(w > 0, f, lambda z, w: 0 * z, z, w)


def in_scan(f):
    def summed(z, w):
        return jax.lax.scan(lambda s, x: (s + f(x, w) / 2, None), 0 * z, jnp.stack([z, z]))[0]

    return summed


def in_custom_jvp(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return wrapped


def on_host(kind):
    """A feature that JAX cannot look into, with its true first derivatives."""

    def value_and_slopes(z, w):
        dtype, z, w = z.dtype, np.asarray(z, complex), np.asarray(w, complex)
        by_z, by_w = SHAPES[kind](z + 1e-40j, w), SHAPES[kind](z, w + 1e-40j)
        return [np.asarray(x, dtype) for x in (by_z.real, by_z.imag * 1e40, by_w.imag * 1e40)]

    def call(z, w):
        like = [jax.ShapeDtypeStruct((), z.dtype)] * 3
        return jax.pure_callback(value_and_slopes, like, z, w, vmap_method="broadcast_all")

    def rule(primals, tangents):
        value, by_z, by_w = call(*primals)
        return value, by_z * tangents[0] + by_w * tangents[1]

    feature = jax.custom_jvp(lambda z, w: call(z, w)[0])
    feature.defjvp(rule)
    return feature


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "in_cond": in_cond,
    "in_scan": in_scan,
    "in_custom_jvp": in_custom_jvp,
}


def write(rng, kind):
    """The source of a function of `z` and `w`, inside up to two wrappers."""
    source = f"lambda z, w: {spell(rng, kind)}"
    for wrapper in rng.choice(list(WRAPPERS), rng.choice(3, p=[0.55, 0.35, 0.1])):
        source = f"{wrapper}({source})"
    return source


def read(source):
    names = {"grad": jax.grad, "lax": jax.lax, "nn": jax.nn, "on_host": on_host}
    return eval(source, {name: getattr(jnp, name) for name in _NUMPY} | WRAPPERS | names)


_NUMPY = [name for name in dir(jnp) if not name.startswith("_")]
