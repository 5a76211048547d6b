import contextlib

import jax


@contextlib.contextmanager
def every_check():
    """Each of JAX's checks can only raise, so one compilation serves all three."""
    with jax.debug_nans(True), jax.debug_infs(True), jax.numpy_dtype_promotion("strict"):
        yield
