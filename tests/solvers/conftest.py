import functools

import pytest

from adjoint.solvers import _arguments


@pytest.fixture
def on_xla(monkeypatch):
    """For tests of the code that large systems run, which use small ones to save time."""
    settings = _arguments.Settings

    @functools.wraps(settings)
    def for_xla(**given):
        return settings(**given | {"backend": "xla"})

    monkeypatch.setattr(_arguments, "Settings", for_xla)
