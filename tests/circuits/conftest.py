import jax
import pytest


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA is asked to compile a program."""
    seen = []

    def note(event, duration, **_):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)
