"""A program written for an earlier release can still make every call.

A changed default fails here too, so that none changes by accident. docs/saving.md says when one
may: make an exception for it here, and say in CHANGELOG.md what users must do.
"""

import json
from pathlib import Path

import pytest

from .surface import MODULES, arguments, breaks, surface

pytestmark = pytest.mark.quick

RECORDS = {"0.1.0": "surface.json", "0.2.0": "surface-0.2.0.json"}


@pytest.mark.parametrize("release", RECORDS)
@pytest.mark.parametrize("module", MODULES)
def test_names_arguments_and_statuses_are_kept(module, release):
    if module == "adjoint.torch":
        pytest.importorskip("torch")
    now = {f"{module}:{name}": what for name, what in surface(module).items()}
    recorded = json.loads(Path(__file__).with_name(RECORDS[release]).read_text())
    then = {name: what for name, what in recorded.items() if name.startswith(f"{module}:")}
    assert then
    broken = {name: breaks(what, now.get(name, "gone")) for name, what in then.items()}
    assert {name: why for name, why in broken.items() if why} == {}


@pytest.mark.parametrize(
    ("later", "is_broken"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, extra=0, *, more=0, c=2: 0, False),
        (lambda a, extra=0, b=1, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, needed: 0, True),
        (lambda a, b=5, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda x, b=1, *, c=2: 0, True),
        (lambda a, b=1: 0, True),
    ],
)
def test_only_optional_arguments_may_be_added(later, is_broken):
    assert bool(breaks(arguments(lambda a, b=1, *, c=2: 0), arguments(later))) == is_broken
