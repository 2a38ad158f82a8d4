"""Saving and loading: a path's ending chooses the format to write, a file's content the format to read."""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.fasttext import OPTIONS
from embedgpu.config.settings import Settings, make_settings, merge_stored
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData, Origin
from embedgpu.core.quantized import QuantizedTables
from embedgpu.core.tables import Regions
from embedgpu.errors import ModelFileError, OutputError, SettingsError
from embedgpu.formats import (
    checksums,
    fasttext,
    framing,
    model2vec,
    starspace,
    static_folder,
    tensors,
    vectors,
    word2vec,
)
from embedgpu.formats.contents import Contents, Damaged, refused_as
from embedgpu.formats.names import Format, Targets, lacking_in_text, with_tsv, with_vec
from embedgpu.system import atomic, hub, streams
from embedgpu.system.mapping import bytes_of, first_bytes, is_mapped
from embedgpu.system.paths import FilePath, refuse_url
from embedgpu.system.threads import available_cores, usable_threads
from embedgpu.system.timing import phase
from embedgpu.text.reader import new_spelling

__all__ = ["Format", "Targets", "with_tsv", "with_vec"]  # Those of names.py that every saver needs.
log = logging.getLogger("embedgpu")
_HEAD_SIZE = 32
_LEAST_BYTES_PER_NUMBER = 8  # As text. Trained weights take 9 to 11.
_WRITERS: dict[Format, Callable[[ModelData, int], Iterable[Any]]] = {
    Format.STARSPACE: starspace.encode,
    Format.FASTTEXT: fasttext.encode,
    Format.SAFETENSORS: tensors.encode,
    Format.TSV: vectors.encode_tsv,
    Format.VEC: vectors.encode_vec,
    Format.OUTPUTS: vectors.encode_output,
    Format.WORD2VEC: word2vec.encode,
}


def check_target(path: FilePath) -> None:
    """Refuse a place where a model would be damaged."""
    if atomic.is_stream(path) and atomic.leads_to(atomic.STDERR, path):
        raise OutputError(f"Cannot write '{path}': standard error goes there too, and messages would damage the model.")


def least_sizes(targets: Targets, settings: Settings, symbols: int) -> dict[FilePath, int]:
    rows = (symbols + settings.ngram_rows) * (1 if settings.share_emb else 2)
    return {
        path: (rows if kind.is_complete else symbols)
        * settings.dim
        * (4 if kind in (Format.SAFETENSORS, Format.FASTTEXT) else _LEAST_BYTES_PER_NUMBER)
        for path, kind in targets.items()
    }


def warn_of_omissions(targets: Targets, settings: Settings) -> None:
    own = Format[settings.traits.tool.name]
    for path, kind in targets.items():
        if kind is Format.SAFETENSORS and own.obstacle(settings) and ".safetensors" not in Path(path).name.lower():
            log.warning(f"{own.obstacle(settings)}, so '{path}' is written as safetensors, which only embedgpu loads")
        if not kind.is_complete and own is Format.STARSPACE and (lacking := lacking_in_text(kind, settings)):
            log.warning(f"'{path}' leaves out {lacking}; only the binary and safetensors formats hold the whole model")


def save(model: ModelData, targets: Targets) -> None:
    """Write all the files or none. `Format.chosen`, `with_tsv` and `with_vec` give targets whose names fit."""
    threads = usable_threads(model.settings.thread)
    for path, kind in targets.items():
        check_target(path)
        if obstacle := kind.obstacle(model.settings, isinstance(model.tables, QuantizedTables)):
            raise SettingsError(f"{obstacle}, so '{path}' cannot be written. Save the model as safetensors.")
    with phase("saving"):
        model.origin.verify()
        if not model.tables.are_finite(threads):
            raise ModelFileError("The model holds NaN or infinity, and was not saved.")
        atomic.write_large_files({path: _WRITERS[kind](model, threads) for path, kind in targets.items()})


def save_as(model: ModelData, path: FilePath, format_name: str, inputs: Iterable[FilePath] = ()) -> None:
    """Write it under one name, in one of `FORMAT_NAMES`. Nothing may replace one of the `inputs`."""
    kind = Format.chosen(format_name, path, model.settings, isinstance(model.tables, QuantizedTables))
    if kind is Format.MODEL2VEC:
        model.origin.verify()
        _write_folder(path, model2vec.files_of(model, Path(path)), inputs)
        return
    atomic.check_output(path, inputs)
    warn_of_omissions({path: kind}, model.settings)
    save(model, {path: kind})


def _write_folder(folder: FilePath, contents: Mapping[Any, Iterable[Any]], inputs: Iterable[FilePath]) -> None:
    atomic.make_folder(folder)
    atomic.check_outputs(contents, inputs)
    atomic.write_files(contents)


def save_for_projector(model: ModelData, folder: FilePath, inputs: Iterable[FilePath]) -> list[FilePath]:
    """Write the Embedding Projector's files into a folder, and list them. None may replace one of the `inputs`."""
    contents: dict[FilePath, Any] = {Path(folder, name): each for name, each in vectors.projector_files(model).items()}
    _write_folder(folder, contents, inputs)
    return list(contents)


def _remove_for(path: FilePath, successors: Iterable[FilePath]) -> None:
    """They reach the disk first, so that a power failure cannot take both."""
    try:
        for successor in (each for each in successors if not atomic.is_stream(each)):
            with Path(successor).open("r+b") as file:
                os.fsync(file.fileno())
        Path(path).unlink()
    except OSError as error:
        raise OutputError(f"The model is saved, but the outdated '{path}' stays: {error.strerror}.") from error


def remove_outdated(usual: Targets, written: Targets) -> None:
    """A run replaces the files of its usual names. One that it has no use for must not pass for this model's."""
    instead = ", ".join(f"'{path}'" for path in written)
    for path in (path for path in usual if path not in written):
        was_there = Path(path).is_file()
        if was_there:
            _remove_for(path, written)
        if was_there or usual[path].is_complete:
            removal = ", and the earlier one was removed" if was_there else ""
            log.warning(f"'{path}' cannot hold this model{removal}; the model is in {instead}")
        else:
            log.info(f"'{path}' is not written, since it would not answer as the model does")


class Opened(NamedTuple):
    model: ModelData
    format: Format
    stored: dict[str, Any]  # The settings that the file itself holds.


def _is_binary(head: bytes) -> bool:
    return head.startswith((starspace.MAGIC, fasttext.MAGIC)) or framing.recognises(head)


def _bytes_of(path: FilePath, settings: Settings) -> np.ndarray:
    """Only a plain file can be mapped."""
    with Path(path).open("rb") as file:
        if streams.is_plain_file(path):
            is_fasttext = file.read(len(fasttext.MAGIC)) == fasttext.MAGIC
            aligned_byte = fasttext.aligned_byte(os.fstat(file.fileno()).st_size) if is_fasttext else 0
            return bytes_of(file, usable_threads(settings.thread), mapped=settings.mmap, aligned_byte=aligned_byte)
        head, content = streams.peeked(streams.decompressed(file), _HEAD_SIZE)
        whole, chunks = bytearray(), streams.chunks_of(content)
        for chunk in chunks if _is_binary(head) else streams.limited(path, chunks):
            whole += chunk
        return np.frombuffer(whole, np.uint8)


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
    if framing.recognises(head):
        return tensors.read(data), Format.SAFETENSORS
    if head.startswith(b"PK") and os.fspath(path).endswith(".npz"):
        raise Damaged("it is an .npz file. Open a recommender's with Recommender.load, or with the command `recommend`")
    if word2vec.recognises(data):
        return word2vec.read(data, os.fspath(path), os.fsencode(settings.label), threads), Format.WORD2VEC
    contents, has_header = vectors.read(data, os.fspath(path), os.fsencode(settings.label), threads)
    return contents, Format.VEC if has_header else Format.TSV


def holds_fasttext(path: FilePath | None) -> bool:
    """Whether a plain file holds a model with one of fastText's objectives. It reads only the header."""
    head = first_bytes(path, _HEAD_SIZE)
    if head.startswith(fasttext.MAGIC):
        return True
    with contextlib.suppress(OSError, ValueError, Damaged):
        if path and framing.recognises(head):
            return "objective" in tensors.stored_settings(path)
    return False


def merged_settings(stored: Mapping[str, Any], given: Mapping[str, Any], dictionary: Dictionary) -> Settings:
    merged, overruled = merge_stored(stored, given, has_labels=dictionary.label_count > 0)
    for note in overruled:
        log.warning(note)
    return make_settings(merged)


def _named_damage(subject: str) -> contextlib.AbstractContextManager[None]:
    return refused_as(ModelFileError, f"{subject} cannot be loaded", f"{subject} cannot be opened")


def _origin(data: np.ndarray, contents: Contents, kind: Format, subject: str, threads: int) -> Origin:
    """Bytes that were read are verified now. A mapped table is whenever something is made of them."""
    seal = contents.seal
    if not seal:
        checksum = None if is_mapped(data) else checksums.crc_of(data, threads)
        return Origin(checksum, is_bare_fasttext=kind is Format.FASTTEXT)

    def verify() -> None:
        with _named_damage(subject):
            seal.verify(threads)

    is_used_in_place = kind is not Format.STARSPACE and not isinstance(contents.tables, QuantizedTables)
    if is_mapped(data) and is_used_in_place:
        return Origin(seal.checksum, has_checksum=True, verify=verify)
    verify()
    return Origin(seal.checksum, has_checksum=True)


def _missing_rows(kind: Format, settings: Settings) -> str:
    parts = {"the n-gram rows": settings.ngram_rows > 0, "the right-hand table": not settings.share_emb}
    return "" if kind.is_complete else " and ".join(name for name, is_missing in parts.items() if is_missing)


def require_all_rows(path: FilePath, opened: Opened) -> None:
    """Refuse a text model with settings that would make it answer from untrained rows."""
    if lacking := _missing_rows(opened.format, opened.model.settings):
        raise SettingsError(
            f"'{path}' lacks {lacking}. Load the whole model, or use these vectors alone, without -ngrams, -maxn and "
            "-shareEmb."
        )


def _opened(path: FilePath, contents: Contents, kind: Format, given: Mapping[str, Any], origin: Origin) -> Opened:
    # Word vectors have no labels, so training can only start from them by adding some.
    defaults: dict[str, Any] = {"grow_dictionary": kind in (Format.VEC, Format.WORD2VEC)}
    if kind is Format.FASTTEXT and "lr" not in contents.stored:
        defaults["lr"] = OPTIONS[contents.stored["objective"]].lr
    settings = merged_settings(contents.stored, defaults | dict(given), contents.dictionary)
    tables = contents.tables
    if _missing_rows(kind, settings):
        tables = tables.extended(Regions.of(contents.dictionary, settings), settings)
    dictionary = contents.dictionary.with_label_prefix(contents.stored.get("label", settings.label), settings.label)
    if settings.tokenizer != "space" and not dictionary.spelling.tokenizer:
        if settings.tokenizer == "sentencepiece" and not settings.spm_model:
            raise SettingsError(f"'{path}' holds no tokenizer. Give -spmModel, or the whole model.")
        dictionary = dictionary.with_spelling(new_spelling(settings, dictionary.spelling))
    model = ModelData(settings, dictionary, tables, contents.history, origin=origin)
    if contents.calibration:  # It holds for the file's own settings.
        as_stored = replace(model, settings=make_settings(contents.stored), calibration=contents.calibration)
        model = as_stored.with_settings(settings)
    return Opened(model, kind, contents.stored)


def _require_no_bare_hub_name(path: FilePath) -> None:
    """A mistyped path is never looked up on the hub, but a name from there deserves a hint."""
    if re.fullmatch(r"[\w-]+/[\w-]+", os.fspath(path)) and not Path(path).parent.exists():
        raise FileNotFoundError(errno.ENOENT, f"No such file or directory. For the hub, write {hub.PREFIX}{path}")


def load(path: FilePath, given: Mapping[str, Any], *, for_training: bool = False) -> Opened:
    """Load a model, and combine its settings with the explicit ones in `given`.

    Only `for_training` may these ask for rows that the file lacks, which then start as a new model's do.
    """
    if not hub.is_on_hub(path):
        refuse_url(path, ModelFileError)
    settings, subject = make_settings(given), f"Model file '{path}'"
    with _named_damage(subject), phase("loading the model"):
        if hub.is_on_hub(path) or Path(path).is_dir():
            folder = static_folder.located(path)
            data = _bytes_of(static_folder.tensors_file(folder), replace(settings, mmap=False))
            contents, kind = static_folder.read(folder, data), Format.MODEL2VEC
            if settings.mmap:
                log.warning("-mmap has no effect on a folder. Save the model as safetensors, and map that")
        else:
            _require_no_bare_hub_name(path)
            data = _bytes_of(path, settings)
            contents, kind = _read(data, path, settings)
        origin = _origin(data, contents, kind, subject, usable_threads(settings.thread))
    opened = _opened(path, contents, kind, given, origin)
    if not for_training:
        require_all_rows(path, opened)
        if contents.calibration and not opened.model.calibration:
            log.warning(f"The given settings change the scores of '{path}', so its calibration is not used")
    return opened


def as_bytes(model: ModelData) -> bytes:
    """The safetensors file that a pickle holds. It says nothing of a device."""
    model.origin.verify()
    return b"".join(tensors.encode(model, 1))


def from_bytes(content: bytes) -> ModelData:
    with _named_damage("The pickled model"):
        stored, dictionary, tables, history, seal, calibration = tensors.read(
            np.frombuffer(bytearray(content), np.uint8)
        )
        if seal:
            seal.verify(available_cores())
    return ModelData(make_settings(stored), dictionary, tables, history, calibration=calibration)
