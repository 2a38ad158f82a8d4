"""Which format goes under which name. A file is what its name says, and one that would not work is not written."""

import enum
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from embedgpu.config.objectives import Tool
from embedgpu.config.settings import FORMAT_NAMES, Settings
from embedgpu.errors import SettingsError
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath


class Format(enum.Enum):
    STARSPACE = "starspace"
    FASTTEXT = "fasttext"
    SAFETENSORS = "safetensors"
    TSV = "tsv"
    VEC = "vec"
    OUTPUTS = "output"  # fastText's .output file.
    WORD2VEC = "word2vec"  # The binary one.
    MODEL2VEC = "model2vec"  # A folder.

    @classmethod
    def for_path(cls, path: FilePath, settings: Settings, is_quantized: bool = False) -> "Format":
        """The format that the ending chooses, or else the tool's own, or safetensors if that cannot hold the model."""
        own = cls[settings.traits.tool.name]
        return _CHOSEN_BY.get(_ending(path), cls.SAFETENSORS if own.obstacle(settings, is_quantized) else own)

    @classmethod
    def chosen(cls, name: str, path: FilePath, settings: Settings, is_quantized: bool = False) -> "Format":
        """One of `FORMAT_NAMES`, or with "auto" that of `for_path`. It refuses a path that would mislead."""
        if name not in FORMAT_NAMES:
            raise SettingsError(f"The format must be one of {', '.join(FORMAT_NAMES)}, not {name!r}")
        if name != "auto" and (obstacle := cls(name).obstacle(settings, is_quantized)):
            raise SettingsError(f"{obstacle}. Export it as safetensors, or its vectors as vec.")
        kind = cls.for_path(path, settings, is_quantized) if name == "auto" else cls(name)
        if kind is cls.MODEL2VEC and _ending(path) in _PROMISED_BY:
            raise SettingsError(f"'{path}' names a file, and model2vec's format is a folder. Leave out the ending.")
        if _ending(path) == ".ftz" and not is_quantized:
            raise SettingsError(
                f"'{path}' names a quantised model, and this one is not. Save a .bin, or `quantize` it."
            )
        if name == "auto" and (misfit := _misfit(path, settings, is_quantized)):
            raise SettingsError(misfit)
        if kind not in _PROMISED_BY.get(_ending(path), cls):
            raise SettingsError(
                f"'{path}' would hold the format {kind.value}, which its ending does not stand for. "
                f"End it in {_USUAL_ENDINGS[kind]}."
            )
        return kind

    @property
    def is_complete(self) -> bool:
        """Whether it holds the settings, the n-gram rows and the right-hand table."""
        return self in (Format.STARSPACE, Format.FASTTEXT, Format.SAFETENSORS, Format.MODEL2VEC)

    def obstacle(self, settings: Settings, is_quantized: bool = False) -> str:
        """Why one of the two tools' binary formats cannot express a model, or nothing."""
        if self not in (Format.STARSPACE, Format.FASTTEXT):
            return ""
        tool = Tool[self.name]
        obstacles = {
            f"the {settings.objective} objective": settings.traits.tool is not tool,
            "a tokenizer": settings.tokenizer != "space",
            "-logCounts": settings.log_counts,
            "-unitLength 0": settings.cosine and not settings.unit_length,
            "-intercept": settings.intercept_weight,
            "character n-grams": settings.maxn and self is Format.STARSPACE,
            "a quantised model": is_quantized and self is Format.STARSPACE,
        }
        return next((f"{tool.value}'s format cannot hold {what}" for what, holds in obstacles.items() if holds), "")


Targets = Mapping[FilePath, Format]
_CHOSEN_BY = {".safetensors": Format.SAFETENSORS, ".tsv": Format.TSV, ".vec": Format.VEC}
_USUAL_ENDINGS = {
    Format.STARSPACE: ".safetensors, or give it no ending",
    Format.FASTTEXT: ".bin or .safetensors",
    Format.WORD2VEC: ".bin",
} | {kind: ending for ending, kind in _CHOSEN_BY.items()}
# Scripts for StarSpace name their models freely, as in `news.v2` or `m.model`, so only known endings are refused.
_OF_OTHER_FORMATS = """
    .onnx .ort .pt .pth .pb .h5 .hdf5 .keras .tflite .gguf .ggml .mlmodel .pmml .engine .kv .magnitude .faiss .ann
    .npy .npz .pkl .pickle .joblib .msgpack .mat .rds .parquet .arrow .feather .orc .avro .db .sqlite .xlsx .xls
    .csv .json .jsonl .ndjson .xml .yaml .yml .html .pdf .png .gz .tgz .bz2 .xz .zst .zstd .lz4 .zip .tar .7z
"""
_PROMISED_BY: dict[str, tuple[Format, ...]] = {
    **dict.fromkeys(_OF_OTHER_FORMATS.split(), ()),
    **{ending: (kind,) for ending, kind in _CHOSEN_BY.items()},
    ".bin": (Format.STARSPACE, Format.FASTTEXT, Format.WORD2VEC),
    ".ftz": (Format.FASTTEXT,),
    ".txt": (Format.TSV, Format.VEC),
}


def _ending(path: FilePath) -> str:
    return Path(path).suffix.lower()


def require_fitting_name(path: FilePath, what: str) -> None:
    """For an index, a checkpoint or a prepared corpus, which are safetensors under any name."""
    if _ending(path) != ".bin" and Format.SAFETENSORS not in _PROMISED_BY.get(_ending(path), Format):
        raise SettingsError(f"{what} is a safetensors file, and '{path}' names another format. Change its ending.")


def lacking_in_text(kind: Format, settings: Settings) -> str:
    """What a `.tsv` or `.vec` lacks to serve as the model, or nothing. A word model's needs only its words' vectors."""
    traits = settings.traits
    if traits.learns_words or not settings.mode.has_pairs:
        needs = {"the tokenizer": settings.tokenizer not in ("space", "words")}
    elif traits.is_classifier:
        needs = {"the tokenizer": settings.tokenizer != "space", "the classifier": kind is Format.TSV}
    else:
        needs = {
            "the tokenizer": settings.tokenizer != "space",
            "the n-gram rows": settings.ngram_rows > 0,
            "the right-hand table": not settings.share_emb,
            "-logCounts": settings.log_counts,
        }
    return " and ".join(what for what, is_needed in needs.items() if is_needed)


def _misfit(path: FilePath, settings: Settings, is_quantized: bool) -> str:
    """Why the format that an ending asks for cannot serve this model, or nothing."""
    kind = Format.for_path(path, settings, is_quantized)
    if _ending(path) in (".bin", ".ftz") and kind is Format.SAFETENSORS:
        tool = Format.FASTTEXT if _ending(path) == ".ftz" else Format[settings.traits.tool.name]
        obstacle = tool.obstacle(settings, is_quantized)
        return f"{obstacle}, so '{path}' cannot be written. End its name in .safetensors."
    if not kind.is_complete and (lacking := lacking_in_text(kind, settings)):
        return (
            f"'{path}' would leave out {lacking}, and would not answer as the model does. End its name in "
            f".safetensors, or ask for the vectors alone with `export -format {kind.value}` or format={kind.value!r}."
        )
    return ""


def settings_within(path: FilePath) -> dict[str, Any]:
    """The values that `train`'s model needs to fit this name, for a search that would otherwise choose them."""
    in_starspace_format = {"tokenizer": "space", "minn": 0, "maxn": 0, "log_counts": False, "intercept": 0}
    if _ending(path) in (".tsv", ".vec"):
        return in_starspace_format | {"ngrams": 1, "share_emb": True}
    return in_starspace_format if _ending(path) == ".bin" else {}


def _starspace_could_train(settings: Settings) -> bool:
    uses_further_flags = settings.ranks_among_keys or settings.temperature or settings.idf or settings.every_item
    return not (uses_further_flags or Format.STARSPACE.obstacle(settings))


def with_tsv(
    path: FilePath | None, suffix: str = "", settings: Settings | None = None, is_quantized: bool = False
) -> dict[FilePath, Format]:
    """The files that `train` writes, by default for a plain model. A suffix names an earlier stage.

    Scripts count on the `.tsv` of a model that StarSpace could have trained. Any other gets one only if it works as it
    is.
    """
    if not path or (suffix and atomic.is_device(path)):
        return {}
    settings = settings or Settings()
    name, kind = os.fspath(path) + suffix, Format.for_path(path, settings, is_quantized)
    if atomic.is_device(path):
        return {path: kind}
    targets: dict[FilePath, Format] = {name: kind}
    if is_quantized:
        return targets
    if _starspace_could_train(settings) or (settings.cosine and not lacking_in_text(Format.TSV, settings)):
        targets[f"{name}.tsv"] = Format.TSV
    return targets


def with_vec(
    path: FilePath | None, save_output: bool, suffix: str = "", ending: str = "bin", settings: Settings | None = None
) -> dict[FilePath, Format]:
    """The files that fastText's commands write, by default for a model that fastText's format can hold."""
    if not path or (suffix and atomic.is_device(path)):
        return {}
    kind = Format.SAFETENSORS if settings and Format.FASTTEXT.obstacle(settings) else Format.FASTTEXT
    if atomic.is_device(path):
        return {path: kind}
    endings = {ending if kind is Format.FASTTEXT else "safetensors": kind}
    if not (settings and lacking_in_text(Format.VEC, settings)):
        endings["vec"] = Format.VEC
    if save_output:
        endings["output"] = Format.OUTPUTS
    return {f"{os.fspath(path)}{suffix}.{each}": kind for each, kind in endings.items()}
