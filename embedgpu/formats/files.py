"""Saving and loading: a path's ending chooses the format to write, a file's content the format to read."""

import contextlib
import enum
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embedgpu import atomic
from embedgpu.errors import ModelFileError, SettingsError
from embedgpu.formats import fasttext, framing, starspace, tensors, vectors
from embedgpu.formats.contents import Contents, Damaged
from embedgpu.mapping import map_file
from embedgpu.model_data import ModelData
from embedgpu.parallel import usable_threads
from embedgpu.settings import FilePath, Settings, make_settings, merge_stored
from embedgpu.text.reader import new_spelling
from embedgpu.text.source import READ_FAILURES, decompressed, describe_failure
from embedgpu.timing import phase

log = logging.getLogger("embedgpu")
_HEAD_SIZE = 32
_LEAST_BYTES_PER_NUMBER = 8  # As text. Trained weights take 9 to 11.


class Format(enum.Enum):
    STARSPACE = "starspace"
    FASTTEXT = "fasttext"
    SAFETENSORS = "safetensors"
    TSV = "tsv"
    VEC = "vec"
    OUTPUTS = "output"  # fastText's .output file.

    @classmethod
    def for_path(cls, path: FilePath, settings: Settings) -> "Format":
        endings = {".safetensors": cls.SAFETENSORS, ".tsv": cls.TSV, ".vec": cls.VEC}
        return endings.get(Path(path).suffix.lower(), cls.FASTTEXT if settings.is_fasttext else cls.STARSPACE)

    @property
    def is_complete(self) -> bool:
        """Whether it holds the settings, the n-gram rows and the right-hand table."""
        return self in (Format.STARSPACE, Format.FASTTEXT, Format.SAFETENSORS)

    def obstacle(self, settings: Settings) -> str:
        """Why one of the two tools' binary formats cannot express a model, or nothing."""
        if self not in (Format.STARSPACE, Format.FASTTEXT):
            return ""
        obstacles = {
            f"the {settings.objective} objective": settings.is_fasttext != (self is Format.FASTTEXT),
            "a tokenizer": settings.tokenizer != "space",
            "character n-grams": settings.maxn and self is Format.STARSPACE,
        }
        tool = "fastText" if self is Format.FASTTEXT else "StarSpace"
        return next((f"{tool}'s format cannot hold {what}" for what, holds in obstacles.items() if holds), "")


_WRITERS: dict[Format, Callable[[ModelData, int], Iterable[Any]]] = {
    Format.STARSPACE: starspace.pieces,
    Format.FASTTEXT: fasttext.pieces,
    Format.SAFETENSORS: tensors.pieces,
    Format.TSV: vectors.tsv_pieces,
    Format.VEC: vectors.vec_pieces,
    Format.OUTPUTS: vectors.output_pieces,
}


def with_tsv(path: FilePath | None, suffix: str = "") -> dict[FilePath, Format]:
    """The two files that `train` writes. A suffix names an earlier stage, which keeps the model's format."""
    if not path:
        return {}
    name = f"{os.fspath(path)}{suffix}"
    return {name: Format.for_path(path, Settings()), f"{name}.tsv": Format.TSV}


def with_vec(path: FilePath | None, save_output: bool, suffix: str = "") -> dict[FilePath, Format]:
    """The files that fastText's commands write."""
    endings = {"bin": Format.FASTTEXT, "vec": Format.VEC} | ({"output": Format.OUTPUTS} if save_output else {})
    return {f"{os.fspath(path)}{suffix}.{ending}": kind for ending, kind in endings.items()} if path else {}


def _written_as(kind: Format, settings: Settings) -> Format:
    return Format.SAFETENSORS if kind.obstacle(settings) else kind


def check_disk_space(targets: Mapping[FilePath, Format], settings: Settings, symbols: int) -> None:
    rows = (symbols + settings.ngram_rows) * (1 if settings.share_emb else 2)
    size = sum(
        (rows if kind.is_complete else symbols)
        * (4 if _written_as(kind, settings) in (Format.SAFETENSORS, Format.FASTTEXT) else _LEAST_BYTES_PER_NUMBER)
        for kind in targets.values()
    )
    atomic.check_disk_space(next(iter(targets)), size * settings.dim)


def _omissions(settings: Settings) -> str:
    lacking = ["the n-gram rows"] * (settings.ngram_rows > 0) + ["the right-hand table"] * (not settings.share_emb)
    return " and ".join(lacking)


def warn_of_omissions(targets: Mapping[FilePath, Format], settings: Settings) -> None:
    for path, kind in targets.items():
        if obstacle := kind.obstacle(settings):
            log.warning(f"{obstacle}, so '{path}' is written as safetensors, which only embedgpu loads")
        lacking = " and ".join(filter(None, (_omissions(settings), "the tokenizer" * (settings.tokenizer != "space"))))
        if lacking and not (kind.is_complete or settings.is_fasttext):
            log.warning(f"'{path}' leaves out {lacking}; only the binary and safetensors formats hold the whole model")


def save(model: ModelData, targets: Mapping[FilePath, Format]) -> None:
    threads = usable_threads(model.settings.thread)
    with phase("saving"):
        if not model.tables.are_finite(threads):
            raise ModelFileError("The model holds NaN or infinity, and was not saved.")
        atomic.write_files(
            {path: _WRITERS[_written_as(kind, model.settings)](model, threads) for path, kind in targets.items()}
        )


class Opened(NamedTuple):
    model: ModelData
    format: Format
    stored: dict[str, Any]  # The settings that the file itself holds.


def _bytes_of(path: FilePath) -> np.ndarray:
    """A plain file is mapped; a pipe or a compressed file is read."""
    with Path(path).open("rb") as file:
        content = decompressed(file)
        if type(content) is type(file) and Path(path).is_file() and Path(path).stat().st_size:
            return map_file(file)
        return np.frombuffer(bytearray(content.read()), np.uint8)


def _read(path: FilePath, settings: Settings) -> tuple[Contents, Format]:
    data, threads = _bytes_of(path), usable_threads(settings.thread)
    head = data[:_HEAD_SIZE].tobytes()
    if head.startswith(starspace.MAGIC):
        return starspace.read(data, threads), Format.STARSPACE
    if head and starspace.MAGIC.startswith(head):
        raise Damaged("it is cut short in its header")
    if head.startswith(b"STARSPACE-") and b"\0" in head:
        raise Damaged(f"its signature is {head.partition(bytes(1))[0]!r}, and only STARSPACE-2018-2 is known")
    if head.startswith(fasttext.MAGIC):
        return fasttext.read(data), Format.FASTTEXT
    if framing.recognises(head):
        return tensors.read(data), Format.SAFETENSORS
    contents, has_header = vectors.read(data, os.fspath(path), os.fsencode(settings.label), threads)
    return contents, Format.VEC if has_header else Format.TSV


def holds_fasttext(path: FilePath | None) -> bool:
    """Whether a plain file holds a model with one of fastText's objectives. It reads only the header."""
    with contextlib.suppress(OSError, ValueError, Damaged):
        if path and Path(path).is_file():
            with Path(path).open("rb") as file:
                head = file.read(_HEAD_SIZE)
                if framing.recognises(head):
                    return "objective" in tensors.read(map_file(file)).stored
                return head.startswith(fasttext.MAGIC)
    return False


def merged_settings(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    merged, overruled = merge_stored(stored, given)
    for note in overruled:
        log.warning(note)
    return make_settings(merged)


def load(path: FilePath, given: Mapping[str, Any]) -> Opened:
    """Load a model, and combine its settings with the explicit ones in `given`."""
    try:
        with phase("loading the model"):
            contents, kind = _read(path, make_settings(given))
    except Damaged as error:
        raise ModelFileError(f"Model file '{path}' cannot be loaded: {error}.") from error
    except READ_FAILURES as error:
        raise ModelFileError(f"Model file '{path}' cannot be opened: {describe_failure(error)}.") from error
    # Word vectors have no labels, so training can only start from them by adding some.
    settings, tables = (
        merged_settings(contents.stored, {"grow_dictionary": kind is Format.VEC, **given}),
        contents.tables,
    )
    if not kind.is_complete and (lacking := _omissions(settings)):
        log.warning(f"'{path}' is text and lacks {lacking}; random values stand in. The binary model has them")
        tables = tables.extended(len(contents.dictionary) + settings.ngram_rows, settings)
    dictionary = contents.dictionary
    if settings.tokenizer != "space" and not dictionary.spelling.tokenizer:
        if not settings.spm_model:
            raise SettingsError(f"'{path}' is text and holds no tokenizer. Give -spmModel, or the binary model.")
        dictionary = dictionary.with_spelling(new_spelling(settings, dictionary.spelling))
    return Opened(ModelData(settings, dictionary, tables, contents.history), kind, contents.stored)


def load_as_stored(path: FilePath, given: Mapping[str, Any]) -> Opened:
    """Like `load`, but the model also keeps the rate, loss and so on that it was trained with."""
    opened = load(path, given)
    settings = make_settings(opened.stored | merge_stored(opened.stored, given)[0])
    return opened._replace(model=opened.model.with_settings(settings))
