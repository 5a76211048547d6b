"""From a traced function to a module that stands by itself."""

import threading

import jax
from jax.extend.mlir import ir

_LIMIT = "jax_embedded_constants_max_bytes"
"""Newer releases of JAX make a larger constant an argument. The setting has no context manager."""
_LOCK = threading.RLock()


def stablehlo_of(traced: jax.stages.Traced) -> ir.Module:
    """It is lowered for a platform that JAX does not know, and so calls no library."""
    with _LOCK:
        limit = getattr(jax.config, _LIMIT)
        jax.config.update(_LIMIT, 2**62)
        try:
            return traced.lower(lowering_platforms=("threads",)).compiler_ir()
        finally:
            jax.config.update(_LIMIT, limit)
