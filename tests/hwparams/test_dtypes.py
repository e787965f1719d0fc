from dataclasses import replace

import numpy as np
import pytest

from hwparams.dtypes import DTYPES, INT8
from hwparams.validation import MAX_ELEMENTS, size_check


@pytest.mark.parametrize("row", DTYPES.values(), ids=DTYPES)
def test_a_row_agrees_with_numpy(row):
    assert row.numpy.name == row.name
    assert row.bytes_of(7) == np.empty(7, row.numpy).nbytes == np.empty(7, row.tir).nbytes


def test_sizes_hold_for_a_type_of_half_a_byte():
    int4 = replace(INT8, name="int4", bits=4)
    assert list(int4.bytes_of(np.array([0, 1, 2, 7]))) == [0, 1, 1, 4]
    assert int4.count_in(16) == 32
    assert not size_check(MAX_ELEMENTS, int4.bits).broken
