import pytest

from tests.engine.contract import check_contract

from .cases import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_segment_keeps_the_contract(case):
    check_contract(case())
