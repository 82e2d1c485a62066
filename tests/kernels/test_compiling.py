import pytest

from tests.support.trees import python

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize("card", [("whole", 90, 232_448), ("27b", 89, 101_376)], ids=["H100", "L40"])
def test_every_kernel_compiles_at_start_up_and_fits(card):
    result = python(f"from tests.support.compiling import check; check{card}", TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stdout
