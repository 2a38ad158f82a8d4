import pytest
from corpora import save_tree

from embedgpu.prediction import pipeline


@pytest.fixture
def crawl(folder, monkeypatch):
    """The folder `crawl`, with files of every format. Each is read in several pages."""
    monkeypatch.setattr(pipeline, "SMALLEST_PAGE", 1024)
    monkeypatch.setattr(pipeline, "LARGEST_PAGE", 1024)
    save_tree()
