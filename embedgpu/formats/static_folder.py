"""Reading the folder of a static model, as model2vec and sentence-transformers write it: a table and a tokenizer."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from embedgpu.config.settings import HUGGING_FACE, Settings, make_settings
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.pretrained import settings_to_adapt
from embedgpu.core.symbols import pack_strings
from embedgpu.core.tables import Regions, Tables
from embedgpu.formats import framing
from embedgpu.formats.contents import Contents, Damaged, as_damage
from embedgpu.system import hub
from embedgpu.system.paths import FilePath
from embedgpu.text import huggingface
from embedgpu.text.huggingface import HuggingFace, Rules

TENSORS, CONFIG, MODULES = "model.safetensors", "config.json", "modules.json"
_THEIR_CONFIG = "config_sentence_transformers.json"
_MODEL2VEC_MAX_LENGTH = 512  # For a config that states none.


def _json_in(folder: Path, name: str, default: Any) -> Any:
    if not (folder / name).is_file():
        return default
    with as_damage(f"its {name} is damaged"):
        return type(default)(json.loads((folder / name).read_bytes()))


def _modules(folder: Path) -> list[tuple[str, str]]:
    """The kind and the subfolder of each step of sentence-transformers. Anything but a static model is refused."""
    with as_damage(f"its {MODULES} is damaged"):
        modules = [(each["type"].rpartition(".")[2], each["path"]) for each in _json_in(folder, MODULES, [])]
    kinds, config = [kind for kind, _ in modules], _json_in(folder, CONFIG, {})
    if "Transformer" in kinds or (not modules and config.get("model_type", "model2vec") != "model2vec"):
        raise Damaged(
            "it holds a transformer, and embedgpu runs static models. `embedgpu distill` or `embedgpu.distill` makes "
            "one from it, as its teacher"
        )
    if kinds not in ([], ["StaticEmbedding"], ["StaticEmbedding", "Normalize"]):
        raise Damaged(f"its steps are {', '.join(kinds)}, and embedgpu has only StaticEmbedding and then Normalize")
    return modules


def _table_folder(folder: Path) -> Path:
    modules = _modules(folder)
    return folder / (modules[0][1] if modules else "")


def holds_static_model(folder: Path) -> bool:
    try:
        return (_table_folder(folder) / TENSORS).is_file() and (folder / MODULES).is_file()
    except Damaged:
        return False


def located(path: FilePath) -> Path:
    """A folder, or a name on the hub, whose table is downloaded only if it is a static model's."""
    if hub.is_on_hub(path):
        _modules(hub.downloaded(path, [MODULES, CONFIG]))
    return hub.downloaded(path, [MODULES, CONFIG, _THEIR_CONFIG, f"*{TENSORS}", f"*{huggingface.FILE_NAME}"])


def tensors_file(folder: Path) -> Path:
    path = _table_folder(folder) / TENSORS
    if not path.is_file():
        raise Damaged(f"it is a folder, and holds no {TENSORS} of a static model")
    return path


def _as_model2vec(folder: Path, framed: framing.Framed, tokens: list[str]) -> tuple[np.ndarray, Rules, bool]:
    """A row for each token, the rules of reading, and whether vectors have length 1."""
    config, rows = _json_in(folder, CONFIG, {}), framed.numbers("embeddings", dimensions=2)
    with as_damage("its mapping or its weights do not fit its table"):
        if "mapping" in framed.names:
            rows = rows[framed.numbers("mapping")]
        if "weights" in framed.names:
            rows = rows * framed.numbers("weights").astype(np.float32).reshape(len(rows), 1)
    with as_damage(f"its {CONFIG} is damaged"):
        max_pieces = max(0, int(config.get("max_length", _MODEL2VEC_MAX_LENGTH) or 0))
    max_characters = max_pieces * int(np.median(list(map(len, tokens))))
    return rows, Rules(False, max_characters, max_pieces), bool(config.get("normalize"))


def _as_sentence_transformers(
    folder: Path, framed: framing.Framed, description: dict[str, Any]
) -> tuple[np.ndarray, Rules, bool]:
    """As `_as_model2vec`."""
    config, truncation = _json_in(folder, _THEIR_CONFIG, {}), description.get("truncation") or {}
    if config.get("prompts", {}).get(config.get("default_prompt_name")):
        raise Damaged("it puts a prompt before every text, which embedgpu does not")
    if truncation.get("direction", "Right") != "Right":
        raise Damaged("it keeps only the end of a long text, which embedgpu does not")
    rows, is_normalized = framed.numbers("embedding.weight", dimensions=2), len(_modules(folder)) > 1
    if config.get("truncate_dim") and is_normalized:
        raise Damaged("it shortens its vectors after normalising them, which embedgpu does not")
    rules = Rules(keeps_unknown=True, max_pieces=truncation.get("max_length", 0))
    return rows[:, : config.get("truncate_dim")], rules, is_normalized


def read(folder: Path, data: np.ndarray) -> Contents:
    """`data` is its `tensors_file`. The table's name says whose rules it follows."""
    framed, path = framing.Framed(data), _table_folder(folder) / huggingface.FILE_NAME
    if not path.is_file():
        raise Damaged(f"it has no {path.name}")
    with as_damage(f"its {path.name} is damaged"):
        description = huggingface.read_description(path)
        tokens = HuggingFace.of(description).tokens
    if "embeddings" in framed.names:
        rows, rules, is_normalized = _as_model2vec(folder, framed, tokens)
    elif "embedding.weight" in framed.names:
        rows, rules, is_normalized = _as_sentence_transformers(folder, framed, description)
    else:
        raise Damaged(f"its {TENSORS} has no dense table named embeddings or embedding.weight")
    if not 0 < len(tokens) <= len(rows) or not rows.shape[1]:
        raise Damaged(f"its tokenizer has {len(tokens):,} tokens, and its table {len(rows):,} rows")
    tables = Tables.zeros(Regions(words=len(tokens)), Settings(dim=rows.shape[1]))
    tables.region("words")[:] = rows[: len(tokens)]
    if not tables.are_finite(threads=1):
        raise Damaged("its table holds NaN or infinity")
    tokenizer = HuggingFace.of(description, rules)
    spelling, counts = Spelling(literal=True, tokenizer=tokenizer), np.ones(len(tokens), np.int64)
    dictionary = Dictionary(pack_strings(tokenizer.names), counts, len(tokens), len(tokens), spelling)
    own = {"dim": tables.dim, "tokenizer": HUGGING_FACE, "unit_length": is_normalized}
    return Contents(make_settings(own | settings_to_adapt(tables.lhs)).stored(), dictionary, tables, history=[])
