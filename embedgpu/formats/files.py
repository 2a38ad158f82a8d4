"""Saving and loading: a path's ending chooses the format to write, a file's content the format to read."""

import contextlib
import enum
import io
import logging
import os
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.objectives import Tool
from embedgpu.config.settings import FORMAT_NAMES, Settings, make_settings, merge_stored
from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import QuantizedTables
from embedgpu.core.tables import Regions
from embedgpu.errors import ModelFileError, OutputError, SettingsError
from embedgpu.formats import checksums, fasttext, framing, starspace, tensors, vectors, word2vec
from embedgpu.formats.contents import Contents, Damaged
from embedgpu.system import atomic
from embedgpu.system.mapping import map_file
from embedgpu.system.paths import FilePath
from embedgpu.system.threads import usable_threads
from embedgpu.system.timing import phase
from embedgpu.text.decoding import READ_FAILURES, decompressed, describe_failure
from embedgpu.text.reader import new_spelling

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
    WORD2VEC = "word2vec"  # The binary one.

    @classmethod
    def for_path(cls, path: FilePath, settings: Settings) -> "Format":
        endings = {".safetensors": cls.SAFETENSORS, ".tsv": cls.TSV, ".vec": cls.VEC}
        return endings.get(Path(path).suffix.lower(), cls[settings.traits.tool.name])

    @classmethod
    def chosen(cls, name: str, path: FilePath, settings: Settings) -> "Format":
        """One of `FORMAT_NAMES`. With "auto", the path's ending decides."""
        if name not in FORMAT_NAMES:
            raise SettingsError(f"The format must be one of {', '.join(FORMAT_NAMES)}, not {name!r}")
        if name != "auto" and (obstacle := cls(name).obstacle(settings)):
            raise SettingsError(f"{obstacle}. Export it as safetensors, or its vectors as vec.")
        return cls.for_path(path, settings) if name == "auto" else cls(name)

    @property
    def is_complete(self) -> bool:
        """Whether it holds the settings, the n-gram rows and the right-hand table."""
        return self in (Format.STARSPACE, Format.FASTTEXT, Format.SAFETENSORS)

    def obstacle(self, settings: Settings) -> str:
        """Why one of the two tools' binary formats cannot express a model, or nothing."""
        if self not in (Format.STARSPACE, Format.FASTTEXT):
            return ""
        tool = Tool[self.name]
        obstacles = {
            f"the {settings.objective} objective": settings.traits.tool is not tool,
            "a tokenizer": settings.tokenizer != "space",
            "-logCounts": settings.log_counts,
            "character n-grams": settings.maxn and self is Format.STARSPACE,
        }
        return next((f"{tool.value}'s format cannot hold {what}" for what, holds in obstacles.items() if holds), "")


Targets = Mapping[FilePath, Format]
_WRITERS: dict[Format, Callable[[ModelData, int], Iterable[Any]]] = {
    Format.STARSPACE: starspace.encode,
    Format.FASTTEXT: fasttext.encode,
    Format.SAFETENSORS: tensors.encode,
    Format.TSV: vectors.encode_tsv,
    Format.VEC: vectors.encode_vec,
    Format.OUTPUTS: vectors.encode_output,
    Format.WORD2VEC: word2vec.encode,
}


def with_tsv(path: FilePath | None, suffix: str = "") -> dict[FilePath, Format]:
    """The two files that `train` writes. A suffix names an earlier stage, which keeps the model's format."""
    if not path:
        return {}
    if atomic.is_device(path):
        return {} if suffix else {path: Format.STARSPACE}
    name = f"{os.fspath(path)}{suffix}"
    return {name: Format.for_path(path, Settings()), f"{name}.tsv": Format.TSV}


def with_vec(path: FilePath | None, save_output: bool, suffix: str = "", ending: str = "bin") -> dict[FilePath, Format]:
    """The files that fastText's commands write."""
    if path and atomic.is_device(path):
        return {} if suffix else {path: Format.FASTTEXT}
    endings = {ending: Format.FASTTEXT, "vec": Format.VEC} | ({"output": Format.OUTPUTS} if save_output else {})
    return {f"{os.fspath(path)}{suffix}.{each}": kind for each, kind in endings.items()} if path else {}


def _written_as(kind: Format, settings: Settings) -> Format:
    return Format.SAFETENSORS if kind.obstacle(settings) else kind


def check_target(path: FilePath, may_be_ftz: bool = False) -> None:
    """Refuse a place where a model would not be what its user takes it for."""
    if Path(path).suffix.lower() == ".ftz" and not may_be_ftz:
        raise SettingsError(f"'{path}' names a quantised model, and this one is not. Save a .bin, or `quantize` it.")
    if atomic.is_stream(path) and atomic.leads_to(atomic.STDERR, path):
        raise OutputError(f"Cannot write '{path}': standard error goes there too, and messages would damage the model.")


def least_sizes(targets: Targets, settings: Settings, symbols: int) -> dict[FilePath, int]:
    rows = (symbols + settings.ngram_rows) * (1 if settings.share_emb else 2)
    return {
        path: (rows if kind.is_complete else symbols)
        * settings.dim
        * (4 if _written_as(kind, settings) in (Format.SAFETENSORS, Format.FASTTEXT) else _LEAST_BYTES_PER_NUMBER)
        for path, kind in targets.items()
    }


def _omissions(settings: Settings) -> str:
    lacking = ["the n-gram rows"] * (settings.ngram_rows > 0) + ["the right-hand table"] * (not settings.share_emb)
    return " and ".join(lacking)


def warn_of_omissions(targets: Targets, settings: Settings) -> None:
    for path, kind in targets.items():
        if obstacle := kind.obstacle(settings):
            log.warning(f"{obstacle}, so '{path}' is written as safetensors, which only embedgpu loads")
        lacking = " and ".join(filter(None, (_omissions(settings), "the tokenizer" * (settings.tokenizer != "space"))))
        if (
            lacking and not kind.is_complete and settings.traits.tool is Tool.STARSPACE
        ):  # fastText's .vec never has them.
            log.warning(f"'{path}' leaves out {lacking}; only the binary and safetensors formats hold the whole model")


def save(model: ModelData, targets: Targets, under_any_name: bool = False) -> None:
    threads = usable_threads(model.settings.thread)
    for path in targets:
        check_target(path, under_any_name or isinstance(model.tables, QuantizedTables))
    with phase("saving"):
        if not model.tables.are_finite(threads):
            raise ModelFileError("The model holds NaN or infinity, and was not saved.")
        writers = {path: _WRITERS[_written_as(kind, model.settings)] for path, kind in targets.items()}
        atomic.write_large_files({path: write(model, threads) for path, write in writers.items()})


class Opened(NamedTuple):
    model: ModelData
    format: Format
    stored: dict[str, Any]  # The settings that the file itself holds.

    def as_stored(self, given: Mapping[str, Any]) -> "Opened":
        """With a model that also keeps the rate, loss and so on that it was trained with."""
        settings = make_settings(self.stored | merge_stored(self.stored, given)[0])
        return self._replace(model=self.model.with_settings(settings))


def _bytes_of(path: FilePath) -> np.ndarray:
    """A plain file is mapped; a pipe or a compressed file is read."""
    with Path(path).open("rb") as file:
        content = decompressed(file)
        if type(content) is type(file) and Path(path).is_file() and Path(path).stat().st_size:
            return map_file(file)
        shutil.copyfileobj(content, whole := io.BytesIO())
        return np.frombuffer(whole.getbuffer(), np.uint8)


def _is_early_fasttext(head: bytes) -> bool:
    """Such a file has no signature. It starts with dim, ws, epoch, minCount, neg, wordNgrams, loss and model."""
    if len(head) < _HEAD_SIZE:
        return False
    dim, *_, loss, objective = struct.unpack_from("<8i", head)
    return 0 < dim < 1 << 16 and 1 <= loss <= 3 and 1 <= objective <= 3


def _read(data: np.ndarray, path: FilePath, settings: Settings) -> tuple[Contents, Format]:
    head, threads = data[:_HEAD_SIZE].tobytes(), usable_threads(settings.thread)
    if head.startswith(starspace.MAGIC):
        return starspace.read(data, threads), Format.STARSPACE
    if head and starspace.MAGIC.startswith(head):
        raise Damaged("it is cut short in its header")
    if head.startswith(b"STARSPACE-") and b"\0" in head:
        raise Damaged(f"its signature is {head.partition(bytes(1))[0]!r}, and only STARSPACE-2018-2 is known")
    if head.startswith(fasttext.MAGIC):
        return fasttext.read(data), Format.FASTTEXT
    if _is_early_fasttext(head):
        raise Damaged("it looks like a .bin of an early fastText, which today's refuses too. Give its .vec file")
    if framing.recognises(head):
        return tensors.read(data), Format.SAFETENSORS
    if word2vec.recognises(data):
        return word2vec.read(data, os.fspath(path), os.fsencode(settings.label), threads), Format.WORD2VEC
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


@contextlib.contextmanager
def _loading(path: FilePath) -> Iterator[None]:
    try:
        with phase("loading the model"):
            yield
    except Damaged as error:
        raise ModelFileError(f"Model file '{path}' cannot be loaded: {error}.") from error
    except READ_FAILURES as error:
        raise ModelFileError(f"Model file '{path}' cannot be opened: {describe_failure(error)}.") from error


def _opened(path: FilePath, contents: Contents, kind: Format, given: Mapping[str, Any]) -> Opened:
    # Word vectors have no labels, so training can only start from them by adding some.
    settings = merged_settings(contents.stored, {"grow_dictionary": kind in (Format.VEC, Format.WORD2VEC), **given})
    tables = contents.tables
    if not kind.is_complete and (lacking := _omissions(settings)):
        log.warning(f"'{path}' lacks {lacking}; random values stand in. Only a whole model has them")
        tables = tables.extended(Regions.of(contents.dictionary, settings), settings)
    dictionary = contents.dictionary
    if settings.tokenizer != "space" and not dictionary.spelling.tokenizer:
        if settings.tokenizer == "sentencepiece" and not settings.spm_model:
            raise SettingsError(f"'{path}' holds no tokenizer. Give -spmModel, or the whole model.")
        dictionary = dictionary.with_spelling(new_spelling(settings, dictionary.spelling))
    return Opened(ModelData(settings, dictionary, tables, contents.history), kind, contents.stored)


def load(path: FilePath, given: Mapping[str, Any]) -> Opened:
    """Load a model, and combine its settings with the explicit ones in `given`."""
    settings = make_settings(given)
    with _loading(path):
        contents, kind = _read(_bytes_of(path), path, settings)
    return _opened(path, contents, kind, given)


def load_as_stored(path: FilePath, given: Mapping[str, Any]) -> Opened:
    return load(path, given).as_stored(given)


def load_verified(path: FilePath, given: Mapping[str, Any]) -> tuple[Opened, bool]:
    """Like `load_as_stored`, but the whole file must match its checksums. Also returns whether it has any."""
    settings = make_settings(given)
    with _loading(path):
        contents, kind = _read(data := _bytes_of(path), path, settings)
        verified = kind is Format.SAFETENSORS and checksums.verify(
            framing.Framed(data), usable_threads(settings.thread)
        )
    return _opened(path, contents, kind, given).as_stored(given), verified
