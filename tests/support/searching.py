"""A model and documents for the tests of searching. The model knows only the words of `topic_lines`."""

import functools

import numpy as np
import pytest
from helpers import topic_lines

import embedgpu
from embedgpu.system.extras import is_installed

DOCUMENTS = [f"{line} rare{place % 37}" for place, line in enumerate(topic_lines(300, 1, documents=1).splitlines())]
QUERIES = [f"{line} rare{place}" for place, line in enumerate(topic_lines(40, 2, documents=1, length=3).splitlines())]


@functools.cache
def search_model(**settings):
    lines = topic_lines(600, 0, documents=2).splitlines()
    return embedgpu.train(lines, file_format="labelDoc", dim=16, lr=0.05, thread=1, device="cpu", **settings)


def assert_same_listings(actual, expected):
    assert actual.ids.tolist() == expected.ids.tolist() and actual.labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)


def require_bm25():
    """It is not imported here, since that would start JAX where that is installed."""
    if not is_installed("bm25s"):
        pytest.skip("needs bm25s", allow_module_level=True)
