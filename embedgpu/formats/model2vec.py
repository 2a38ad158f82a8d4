"""Writing a model as a folder that model2vec and sentence-transformers both load."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import pack_strings
from embedgpu.core.tokenizer import unlike_a_label
from embedgpu.errors import OutputError, SettingsError
from embedgpu.formats import framing
from embedgpu.formats.static_folder import CONFIG, MODULES, TENSORS, holds_static_model
from embedgpu.text import huggingface
from embedgpu.text.huggingface import HuggingFace
from embedgpu.text.word_level import word_level

_STEPS = {"StaticEmbedding": ".", "Normalize": "1_Normalize"}


def _obstacle(model: ModelData) -> str:
    settings = model.settings
    obstacles = {
        f"the {settings.objective} objective": settings.traits.is_fasttext,
        "labels": model.dictionary.label_count,
        "word or character n-grams": settings.ngram_rows,
        "-shareEmb 0": not settings.share_emb,
        "-logCounts": settings.log_counts,
        "-useWeight": settings.use_weight,
        "-normalizeText": settings.normalize_text,
        "SentencePiece's own file; train with a tokenizer.json": settings.tokenizer == "sentencepiece",
        f"-similarity dot with -p {settings.p:g}, since it takes a mean": not settings.cosine and settings.p != 1,
        "StarSpace's empty tokens": model.dictionary.spelling.empty_tokens,
    }
    return next((what for what, holds in obstacles.items() if holds), "")


def _has_unit_length(settings: Settings) -> bool:
    return settings.cosine and settings.unit_length


def _table(model: ModelData, tokenizer: HuggingFace) -> np.ndarray:
    """A row for each token. One that the model lacks is 0, which does not turn a vector."""
    prefix = os.fsencode(model.settings.label)
    names = (unlike_a_label(name, prefix) if model.dictionary.spelling.tokenizer else name for name in tokenizer.names)
    rows = model.dictionary.find(pack_strings(names).keyed())
    table = model.tables.lhs[rows]
    table[rows < 0] = 0
    if tokenizer.rules.keeps_unknown and tokenizer.unknown_id >= 0 and table[tokenizer.unknown_id].any():
        raise SettingsError(
            "model2vec's format cannot hold this model: its unknown token has a vector, which model2vec would leave "
            "out. A model that is trained further has none."
        )
    if tokenizer.unknown_id >= 0:  # sentence-transformers adds it.
        table[tokenizer.unknown_id], rows[tokenizer.unknown_id] = 0, 0
    if (rows < 0).any() and not _has_unit_length(model.settings):
        raise SettingsError(
            "model2vec's format cannot hold this model: tokens that it has not seen would count in the mean."
        )
    return table


def _as_json(value: Any) -> list[bytes]:
    return [json.dumps(value, ensure_ascii=False).encode()]


def files_of(model: ModelData, folder: Path) -> dict[Path, list[Any]]:
    """Each file's parts."""
    if obstacle := _obstacle(model):
        raise SettingsError(f"model2vec's format cannot hold {obstacle}. Save the model as safetensors.")
    tokenizer = model.dictionary.spelling.tokenizer
    if not isinstance(tokenizer, HuggingFace):
        tokenizer = word_level(model.dictionary, os.fsencode(model.settings.label))
    table, max_length = _table(model, tokenizer), tokenizer.rules.max_pieces or None
    if max_length and not tokenizer.rules.max_characters:
        raise SettingsError("model2vec's format cannot hold this model: model2vec would cut long texts elsewhere.")
    is_normalized = _has_unit_length(model.settings)
    truncation = max_length and {
        "direction": "Right",
        "max_length": max_length,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    config = {"model_type": "model2vec", "architectures": ["StaticModel"], "hidden_dim": model.settings.dim}
    config |= {"normalize": is_normalized, "max_length": max_length, "embedding_dtype": "float32"}
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (kind, path) in enumerate(_STEPS.items())
    ]
    contents = {
        TENSORS: framing.plain("embeddings", table),
        huggingface.FILE_NAME: _as_json(tokenizer.description | {"truncation": truncation}),
        CONFIG: _as_json(config),
        MODULES: _as_json(modules if is_normalized else modules[:1]),
    }
    for name in contents:
        if (folder / name).exists() and not holds_static_model(folder):
            raise OutputError(f"Cannot write '{folder}': it holds a {name} that is not a static model's.")
    return {folder / name: parts for name, parts in contents.items()}
