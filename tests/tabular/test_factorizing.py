"""Dealing a column out to threads gives each value one code."""

import numpy as np
import pyarrow as pa
import pytest

from embedgpu.tabular import factorizing
from embedgpu.tabular.frames import as_column

TEXTS = ["", "a", "ba", "é", "Q12", "Q112", "<http://x/1>", "<http://y/1>"]


@pytest.mark.parametrize(
    "cells", [TEXTS, [""], [b"", b"\xff"], [-5, 0, 13, 2**62], np.array([1, 2**63], np.uint64), [None, "a"]]
)
def test_each_value_has_one_code(cells, monkeypatch):
    monkeypatch.setattr(factorizing, "FEWEST_DEALT", 1)
    monkeypatch.setattr(factorizing, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(factorizing, "available_cores", lambda: 4)
    values = pa.array(cells).take(np.random.default_rng(0).integers(len(cells), size=200))
    distinct, codes = as_column(values, "ids").take(slice(3, None)).factorized()
    assert len(distinct) == len(cells) and distinct.values.take(codes).to_pylist() == values.to_pylist()[3:]
    assert distinct.places[codes].tolist() == [3 + codes.tolist().index(code) for code in codes]
