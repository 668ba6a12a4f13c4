"""Random programs over several streams give what NumPy gives in program order."""

import pytest

from hal.testing.model import Program


@pytest.mark.parametrize("seed", range(10))
def test_random_copies_fills_and_frees(device, seed):
    Program(device, seed, launches=False, callbacks=seed % 2 == 1).run(200)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(10, 25))
def test_random_programs_with_launches(device, seed):
    Program(device, seed, launches=True, callbacks=seed % 2 == 1).run(250)
