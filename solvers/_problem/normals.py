"""Normal numbers as a pure function of a key and two counters.

On a CPU, `jax.random` hashes in a loop of many small kernels, which takes twice as long as a step
of a small network. This is the same hash, written out so that it fuses: Threefry-2x32-20, from
J. K. Salmon et al., Parallel random numbers: as easy as 1, 2, 3 (2011).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Words = tuple[jax.Array, jax.Array]

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)

_SINE = (
    (-479249 / 11511339840, 34911 / 7613320, -29593 / 207636),
    (2623 / 1644477120, 97 / 351384, 1671 / 69212),
)
"""Padé's approximant of sin(x) / x, in x². XLA:CPU calls a sine for one entry at a time, and would
copy the hash into each kernel that uses a result, unless that ends in a division."""


@jax.jit
def threefry(key: Words, counter: Words) -> Words:
    keys = *key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = a ^ (b << np.uint32(bits) | b >> np.uint32(32 - bits))
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + np.uint32(group))
    return a, b


def normals(keys: Words, step: jax.Array, node: jax.Array, dtype: DTypeLike) -> jax.Array:
    """One for each of the `keys`, by Box and Muller's transform. Both precisions give the same
    numbers, but for rounding."""
    words = threefry(keys, (step.astype(np.uint32), node.astype(np.uint32)))
    radius = jnp.sqrt(-2 * jnp.log((words[0].astype(dtype) + 0.5) * 2.0**-32))
    signed = jax.lax.bitcast_convert_type(words[1], np.int32)
    angle = (signed.astype(dtype) + 0.5) * (np.pi * 2.0**-32)
    square = angle**2
    above, below = (((a * square + b) * square + c) * square + 1 for a, b, c in _SINE)
    return radius * angle * above / below
