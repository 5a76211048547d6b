"""Records JAX's settings at the time of a call, so that its derivative rules can restore them.

JAX traces those rules later, when any `with` block around the call has already ended.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax


class JaxSettings(NamedTuple):
    x64: bool
    promotion: str
    precision: str
    """Full, unless the user chose one. A GPU's default has 10 bits, which error control takes
    for a rough field."""

    @classmethod
    def current(cls) -> "JaxSettings":
        precision = jax.default_matmul_precision.value or "highest"
        return cls(jax.enable_x64.value, jax.numpy_dtype_promotion.value, precision)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with (
            jax.enable_x64(self.x64),
            jax.numpy_dtype_promotion(self.promotion),
            jax.default_matmul_precision(self.precision),
        ):
            yield

    @contextlib.contextmanager
    def unchecked(self) -> Iterator[None]:
        """Restored, less the checks that are meant for the user's code. A solver mixes dtypes,
        marks with NaN and infinity, and would take minutes with no `jit`."""
        with (
            self._replace(promotion="standard").restored(),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
        ):
            yield
