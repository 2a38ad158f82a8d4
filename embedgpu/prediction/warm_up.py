"""The second process of a cold start. It compiles what small queries need, by asking made-up models."""

import numpy as np

from embedgpu.config.fasttext import implied_settings
from embedgpu.config.settings import make_settings
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import pack_strings
from embedgpu.prediction.predictor import Predictor
from embedgpu.text.words import Words


def ask_made_up_models() -> None:
    """They are made from arrays, so that nothing of training is compiled."""
    symbols = pack_strings([b"word", b"__label__a", b"__label__b"])
    dictionary = Dictionary(symbols, np.ones(3, np.int64), 1, 3, Spelling(tokenizer=Words()))
    for loss in ("softmax", "hs"):
        keywords = {"loss": loss, "tokenizer": "words", "maxn": 2, "bucket": 1, "device": "cpu", "thread": 1}
        predictor = Predictor(ModelData.untrained(make_settings(implied_settings("supervised") | keywords), dictionary))
        predictor.shortcuts(predictor.labels).rank([b"word"], 4, 1, 0.0, predictor.labels.predictions)


if __name__ == "__main__":
    ask_made_up_models()
