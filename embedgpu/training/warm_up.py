"""The second process of `head_start.py`. It compiles the training step by running it."""

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import pack_strings
from embedgpu.training.run import Run


def train_one_example(device: str = "cpu", loss: str = "hinge") -> None:
    """From arrays, so that nothing of the reader is compiled twice."""
    dictionary = Dictionary(pack_strings([b"word", b"label", b"rival"]), np.ones(3, np.int64), 1, 3)
    unweighted = np.empty(0, np.float32)
    corpus = Corpus(np.arange(2, dtype=np.int32), unweighted, np.arange(3), np.array([0, 2]), unweighted)
    with Run() as run:
        run.use(corpus)
        run.fit(ModelData.untrained(Settings(device=device, loss=loss, thread=1), dictionary))


if __name__ == "__main__":
    train_one_example()
