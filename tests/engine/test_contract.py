import dataclasses

import pytest

from tests.solvers.flow import cases as solver_cases

from . import cases
from .contract import check_contract

SLOW_CASES = [pytest.param(case, marks=pytest.mark.slow) for case in solver_cases.SLOW_CASES]
CASES = [*cases.CASES, *solver_cases.CASES, *SLOW_CASES]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_segment_keeps_the_contract(case):
    check_contract(case())


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.CHECKPOINTED_CASES, ids=lambda case: case.__name__)
def test_a_checkpointed_loop_keeps_the_contract(case):
    check_contract(case())


@pytest.mark.parametrize("case", [cases.step, cases.reversible], ids=lambda case: case.__name__)
def test_the_contract_tells_rebuilding_from_saving(case):
    with pytest.raises(AssertionError):
        check_contract(dataclasses.replace(case(), rebuilds=not case().rebuilds))
