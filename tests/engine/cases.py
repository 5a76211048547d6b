"""A contract case for each of the engine's own segments, on a state of mixed leaves."""

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._engine.combinators import Chain, Checkpointed, Scan
from adjoint._engine.observe import Observe
from adjoint._tracing.closures import hoist
from adjoint._tracing.vmap_apart import vmap_apart

from .contract import Case
from .segments import Reversible, Step


def mixed_state():
    return {
        "x": jnp.array([0.3, -0.2]),
        "pair": (jnp.array([0.5 + 0.1j]), jnp.array(0.25, jnp.float32)),
        "count": jnp.array(3),
        "name": "state",
    }


def shear(y, a, sign=1):
    z, s = y["pair"]
    z = z * jnp.exp(sign * 1j * a * y["x"][0])
    return {**y, "pair": (z, s), "count": y["count"] + sign}


def unshear(y, a):
    return shear(y, a, -1)


def squash(y, a):
    return {**y, "x": jnp.tanh(a * y["x"] * y["pair"][0].real[0] + y["pair"][1]) ** 2}


def look(y, a):
    return {"seen": a * jnp.sum(y["x"]) * y["pair"][0], "count": y["count"]}


def step():
    return Case(
        lambda a: Step(squash, a),
        lambda a, y: squash(y, a),
        jnp.array(0.7),
        mixed_state(),
        rebuilds=False,
    )


def reversible():
    return Case(
        lambda a: Reversible(shear, a, inverse=unshear),
        lambda a, y: shear(y, a),
        jnp.array(0.7),
        mixed_state(),
    )


def observe():
    return Case(
        lambda a: Observe(hoist(look, mixed_state(), a), a),
        lambda a, y: (y, look(y, a)),
        jnp.array(0.7),
        mixed_state(),
    )


def _round(own, captured):
    return Chain(
        (
            Reversible(shear, own, inverse=unshear),
            Observe(hoist(lambda y, _: look(y, captured), mixed_state(), None)),
            Step(lambda y, a: squash(y, a * captured), own + 1),
        )
    )


def _plain_round(own, captured, y):
    y = shear(y, own)
    return squash(y, (own + 1) * captured), look(y, captured)


def chain():
    parameters = jnp.array(0.7), jnp.array(1.3)
    return Case(
        lambda p: _round(*p),
        lambda p, y: _plain_round(*p, y),
        parameters,
        mixed_state(),
        rebuilds=False,
    )


def _loop(kind, own, **settings):
    def reference(p, y):
        y, rest = eqx.partition(y, eqx.is_array)

        def body(y, own):
            y, observed = _plain_round(own, p[1], eqx.combine(y, rest))
            return eqx.filter(y, eqx.is_array), observed["seen"]

        return jax.lax.scan(body, y, p[0])

    def build(p):
        halves = vmap_apart(lambda own: _round(own, p[1]).hoisted(mixed_state), p[0], len(own))
        return kind(*halves, len(own), **settings)

    parameters = jnp.array(own), jnp.array(1.3)
    return Case(build, reference, parameters, mixed_state(), rebuilds=False)


def scan():
    return _loop(Scan, [0.7, -0.4, 0.2])


def checkpointed_in_levels():
    return _loop(Checkpointed, [0.7, -0.4, 0.2, 0.5, 0.9, 0.1, 0.6], slots=6)


def checkpointed_binomially():
    return _loop(Checkpointed, [0.7, -0.4, 0.2, 0.5, 0.9], slots=2)


def module():
    mlp = eqx.nn.MLP(2, 2, 4, 1, activation=jnp.tanh, key=jax.random.key(0))
    return Case(
        lambda m: Step(lambda y, m: m(y), m),
        lambda m, y: m(y),
        mlp,
        jnp.array([0.3, -0.2]),
        rebuilds=False,
    )


CASES = [step, reversible, observe, chain, scan, module]
CHECKPOINTED_CASES = [checkpointed_in_levels, checkpointed_binomially]
