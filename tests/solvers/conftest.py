import jax
import pytest

_AS_SHIPPED = "test_hard_gradients", "test_references", "test_property"


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    """These tests spend their time compiling, so most skip the optimisation of machine code."""
    jax.config.update("jax_disable_most_optimizations", request.path.stem not in _AS_SHIPPED)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
