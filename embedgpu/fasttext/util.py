"""The helpers of `fasttext.util`."""

import gzip
import re
import shutil
import urllib.request
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embedgpu.fasttext.FastText import _FastText
from embedgpu.system import atomic

_MOST_ANALYSED = 100_000  # Rows. The first are the frequent words.
_VECTORS_ADDRESS = "https://dl.fbaipublicfiles.com/fasttext/vectors-crawl"


def test(predictions: Sequence[Any], labels: Sequence[Any], k: int = 1) -> tuple[float, float]:
    """Precision and recall, from each example's k predicted labels and its true ones."""
    pairs = list(zip(predictions, labels, strict=False))
    right = sum(label in true for predicted, true in pairs for label in predicted)
    return right / (k * len(pairs)), right / sum(len(true) for _, true in pairs)


def find_nearest_neighbor(
    query: np.ndarray, vectors: np.ndarray, ban_set: Container[int], cossims: np.ndarray | None = None
) -> Any:
    """The row of `vectors` that has the highest product with the query and is not banned. `cossims` gets them all."""
    scores = np.matmul(vectors, query, out=cossims).copy()
    best = scores.argmax()
    while best in ban_set and scores[best] > -np.inf:
        scores[best] = -np.inf
        best = scores.argmax()
    return best


def reduce_model(ft_model: _FastText, target_dim: int) -> _FastText:
    """Project the model, in place, onto the principal components of its input rows."""
    if not 0 < target_dim <= ft_model.get_dimension():
        raise ValueError(f"target_dim must be from 1 to the model's {ft_model.get_dimension()}, not {target_dim}")
    inputs = ft_model.get_input_matrix()
    _, components = np.linalg.eigh(np.atleast_2d(np.cov(inputs[:_MOST_ANALYSED], rowvar=False)))
    strongest = components[:, ::-1][:, :target_dim].astype(np.float32)
    ft_model.set_matrices(inputs @ strongest, ft_model.get_output_matrix() @ strongest)
    return ft_model


def download_model(lang_id: str, if_exists: str = "strict", dimension: Any = None) -> str | None:
    """Fetch the word vectors that fastText's authors published for a language, into the working folder.

    Returns the file's name. If that exists, "ignore" keeps it, "overwrite" replaces it, and "strict" returns None.
    """
    if not re.fullmatch("[a-z]{2,3}", lang_id) or dimension not in (None, 300):
        raise ValueError("lang_id must be a code such as 'en'. The vectors have 300 numbers; see reduce_model.")
    name = f"cc.{lang_id}.300.bin"
    if Path(name).exists() and if_exists != "overwrite":
        if if_exists == "ignore":
            return name
        print(f"{name} exists. Give if_exists='overwrite' to replace it.")
        return None
    with urllib.request.urlopen(f"{_VECTORS_ADDRESS}/{name}.gz", timeout=60) as reply, atomic.replacing(name) as file:
        shutil.copyfileobj(gzip.GzipFile(fileobj=reply), file)
    return name
