"""A prepared corpus: text that was tokenised once, in bounded memory, into a file that training reads or maps."""

import contextlib
import copy
import functools
import json
import math
import os
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.config.objectives import TRAIN_MODES
from embedgpu.config.settings import READING_SETTINGS, SPECS, Settings, is_tokenizer_path
from embedgpu.core.corpus import Corpus, Extent, Share
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.shards import cut_into_shards
from embedgpu.errors import DataError, SettingsError
from embedgpu.formats import checksums, contents, framing
from embedgpu.formats.contents import Damaged, as_damage, refused_as
from embedgpu.formats.names import require_fitting_name
from embedgpu.system import atomic
from embedgpu.system.mapping import bytes_of, first_bytes, version_of
from embedgpu.system.memory import host_memory_limit, require_memory
from embedgpu.system.paths import FilePath
from embedgpu.system.streams import named_failure
from embedgpu.system.threads import chunks, ordered_map, usable_threads
from embedgpu.system.timing import phase
from embedgpu.text import sentencepiece
from embedgpu.text.inputs import Input
from embedgpu.text.reader import Learner, Scan, read_training_data
from embedgpu.text.scan import Stream, translate
from embedgpu.text.source import Source

_KIND = "embedgpu_corpus"
_LACKED_AT_FIRST = {"log_counts": False, "intercept": 0}  # By the files of earlier releases.
_SHAPING_TOKENS = ("ngrams", "bucket", "minn", "maxn", "tokenizer", "file_format", "log_counts", "intercept")
_NAMES = *Corpus._fields, *framing.DICTIONARY_TENSORS
_LINES_PER_CHECK = 1 << 16
_MOST_MEMORY_SHARE = 0.25  # A larger corpus is mapped, and leaves the memory to the tables.


class _SharedFile:
    """A file that threads read and write at offsets. Writing through a mapping would crash on a full disk."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock, self._end = file, threading.Lock(), 0

    def write(self, array: np.ndarray, offset: int | None = None) -> int:
        with self._lock:
            if offset is None:
                offset, self._end = self._end, self._end + array.nbytes
            self._file.seek(offset)
            self._file.write(array.data)
        return offset

    def read(self, offset: int, size: int, dtype: Any) -> np.ndarray:
        array = np.empty(size, dtype)
        with self._lock:
            self._file.seek(offset)
            cast(Any, self._file).readinto(array.data)
        return array


class _KeptOnDisk:
    def __init__(self, file: _SharedFile, stream: Stream) -> None:
        self._file, self._places = file, [(file.write(array), len(array), array.dtype) for array in stream]

    def stream(self) -> Stream:
        return Stream(*(self._file.read(*place) for place in self._places))

    def renumber(self, new_ids: np.ndarray) -> None:
        ids = self._file.read(*self._places[0])
        translate(ids, new_ids, ids)
        self._file.write(ids, self._places[0][0])


@dataclass(frozen=True)
class _Tensor:
    """As much of an array as `Corpus.place` and the checksums need."""

    file: _SharedFile
    start: int
    shape: tuple[int, ...]
    dtype: Any

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, part: slice) -> np.ndarray:
        offset = self.start + part.start * np.dtype(self.dtype).itemsize
        return self.file.read(offset, part.stop - part.start, self.dtype)

    def __setitem__(self, part: slice, values: Any) -> None:
        array = np.ascontiguousarray(np.broadcast_to(values, part.stop - part.start), self.dtype)
        self.file.write(array, self.start + part.start * array.itemsize)


class _Writer:
    """Lays a corpus out in a file, for threads to fill in any order."""

    def __init__(self, file: IO[bytes], settings: Settings) -> None:
        self._file, self._settings = _SharedFile(file), settings

    def allocate(self, dictionary: Dictionary, extent: Extent) -> Corpus:
        stored = {name: value for name, value in self._settings.stored().items() if name in READING_SETTINGS}
        if not self._settings.maxn:  # Otherwise it decides whether the character n-grams are spelled out.
            del stored["train_word"]
        self._metadata = {_KIND: json.dumps(contents.describe(stored, dictionary))}
        known = framing.dictionary_tensors(dictionary)
        layouts: dict[str, framing.TensorType] = {name: (array.shape, array.dtype) for name, array in known.items()}
        layouts |= {name: ((size,), dtype) for name, (size, dtype) in zip(Corpus._fields, extent.arrays(), strict=True)}
        header, self._starts = framing.frame(self._metadata, layouts)
        self._file.write(np.frombuffer(header, np.uint8), 0)
        for name, array in known.items():
            self._file.write(array, self._starts[name])
        self._tensors = {name: _Tensor(self._file, self._starts[name], *layout) for name, layout in layouts.items()}
        return Corpus(*(cast(np.ndarray, self._tensors[name]) for name in Corpus._fields))

    def add_checksums(self) -> None:
        crcs = checksums.of_tensors(self._metadata, self._tensors, usable_threads(self._settings.thread))
        self._file.write(crcs, self._starts[checksums.NAME])


def prepare(source: Source, settings: Settings, path: FilePath) -> tuple[Dictionary, int]:
    """Returns the dictionary and the number of examples. The token stream waits in a file beside `path`."""
    atomic.check_output(path, source.paths)
    require_fitting_name(path, "A prepared corpus")
    atomic.refuse_stream(path, "a prepared corpus is not written from start to end")
    with atomic.replacing(path) as file, tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent) as spill:
        writer, keep = _Writer(file, settings), functools.partial(_KeptOnDisk, _SharedFile(spill))
        dictionary, corpus = read_training_data(source, settings, keep, writer.allocate)
        spill.close()  # Its pages would crowd the corpus's out of the cache.
        writer.add_checksums()
    return dictionary, corpus.lines


def is_prepared(path: FilePath) -> bool:
    """Only a regular file can be one, so nothing is taken from a pipe."""
    return framing.recognises(first_bytes(path, 16)) and os.fspath(path) != "-"


def holds_corpus(path: FilePath) -> bool:
    """Unlike `is_prepared`, it tells a corpus from a model."""
    with contextlib.suppress(OSError, Damaged):
        return is_prepared(path) and _KIND in framing.read_metadata(path)
    return False


@compiled
def _is_sound(corpus: Corpus, first: int, stop: int, rows: int, least_items: int) -> bool:
    """Whether training on these lines would stay inside every array."""
    sound = True
    for line in range(first, stop):
        words, end = corpus.line_starts[line], corpus.line_starts[line + 1]
        if not (0 <= words < end - least_items and end < len(corpus.bag_starts)):
            return False
        for bag in range(words, end):
            if not 0 <= corpus.bag_starts[bag] + int(bag > words) <= corpus.bag_starts[bag + 1] <= len(corpus.tokens):
                return False
    start, end = corpus.bag_starts[corpus.line_starts[first]], corpus.bag_starts[corpus.line_starts[stop]]
    for position in range(np.uint64(start), np.uint64(end)):
        sound &= 0 <= corpus.tokens[position] < rows
    for position in range(start, min(end, len(corpus.weights))):
        sound &= math.isfinite(corpus.weights[position])
    return sound


class Prepared(Input):
    """An open prepared corpus."""

    has_dictionary = True
    has_checksums = False  # It is known after `read`.

    def __init__(self, path: FilePath, share: Share = Share()) -> None:  # noqa: B008
        self.name, self.paths, self._share = os.fspath(path), (os.fspath(path),), share
        self._refusal = f"Input file '{self.name}' cannot be read"
        self._when_mapped: os.stat_result | None = None
        with refused_as(DataError, self._refusal):
            self._metadata = framing.read_metadata(path)
            if _KIND not in self._metadata:
                raise Damaged("it is a safetensors file, but neither text nor a prepared corpus")
            self.stored, self._spelling, _ = contents.parse_description(self._metadata[_KIND])
            self._settings = contents.checked_settings(self.stored)

    def _contents(self, settings: Settings) -> framing.Framed:
        """Preparing is how users ask to train on more than memory holds. A rank maps it only to copy its part."""
        with named_failure(self.name), Path(self.name).open("rb") as file:
            status = os.fstat(file.fileno())
            is_large = status.st_size > _MOST_MEMORY_SHARE * (host_memory_limit() or math.inf)
            mapped = settings.mmap or self._share.parts > 1 or is_large
            self._when_mapped = status if mapped else None
            framed = framing.Framed(bytes_of(file, usable_threads(settings.thread), mapped=mapped))
        if framed.metadata != self._metadata:
            raise Damaged("it was replaced after the run began")
        return framed

    def require_unchanged(self) -> None:
        """Refuse the results of a mapped corpus that something has written into. Renaming over it does no harm."""
        with contextlib.suppress(OSError):
            before, now = self._when_mapped, Path(self.name).stat()
            if before and os.path.samestat(before, now) and version_of(before) != version_of(now):
                raise DataError(f"Input file '{self.name}' was changed while it was in use.")

    def complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Add the corpus's settings to explicit ones, which must agree with them."""
        if "objective" in given or given.get("spm_model") or is_tokenizer_path(given.get("tokenizer", "space")):
            user = given.get("objective", "-spmModel" if given.get("spm_model") else "a path as -tokenizer")
            raise SettingsError(f"'{self.name}' is a prepared corpus, and {user} needs the text itself.")
        for name, value in (_LACKED_AT_FIRST | self.stored).items():
            wanted = SPECS[name].check(given.get(name, value))
            has_same_lines = name == "train_mode" and TRAIN_MODES[wanted].needs == TRAIN_MODES[value].needs
            if wanted != value and not has_same_lines:
                flag = f"-{SPECS[name].flag}"
                raise SettingsError(
                    f"'{self.name}' was prepared with {flag} {value}. Prepare it again to use {flag} {wanted}."
                )
        return self.stored | dict(given)

    def _own_part(self, corpus: Corpus, threads: int) -> Corpus:
        """A copy of this process's lines."""
        with as_damage("its index of lines is damaged"):
            shards = cut_into_shards(corpus, self._share.parts, seed=0)
        if len(shards) < self._share.parts:
            raise DataError(f"'{self.name}' has too few lines for {self._share.parts} processes.")
        own = shards[self._share.number]
        require_memory(own.nbytes, host_memory_limit(), f"A part of '{self.name}'", "this machine", "Use more hosts.")
        with as_damage("its index of lines is damaged"):
            return own.gather(np.empty(own.nbytes, np.uint8), threads)

    def part(self, share: Share) -> "Prepared":
        return self if share.parts == 1 else Prepared(self.name, share)

    def scan(self, settings: Settings, spelling: Spelling, learn: Learner = sentencepiece.learn) -> Scan:
        """Its tokens are rows already, so they suit only a model with the same dictionary."""
        self.complete({name: settings.stored()[name] for name in _SHAPING_TOKENS})
        own, corpus = self.read(settings)

        def build(dictionary: Dictionary) -> Corpus:
            if not own.has_same_symbols(dictionary):
                raise SettingsError(
                    f"'{self.name}' was prepared with another dictionary than the model's. Give the text itself."
                )
            return corpus

        return Scan(own.symbols, own.counts, np.arange(len(own)) >= own.word_count, own.spelling, build)

    @phase("checking the prepared corpus")
    def read(self, settings: Settings) -> tuple[Dictionary, Corpus]:
        threads = usable_threads(settings.thread)
        with refused_as(DataError, self._refusal):
            framed = self._contents(settings)
            dictionary = copy.deepcopy(framed.dictionary(self._spelling, self._settings))
            seal = framed.seal(_NAMES)
            self.has_checksums = seal is not None
            if seal:
                seal.verify(threads)
            dtypes = (dtype for _, dtype in Extent(0, 0, 0, False, False).arrays())
            corpus = Corpus(*map(framed.tensor, Corpus._fields, dtypes))
            aligned = len(corpus.weights) in (0, len(corpus.tokens)) and len(corpus.line_weights) in (0, corpus.lines)
            if not (aligned and corpus.lines > 0):
                raise Damaged("its examples are damaged")
            if self._share.parts > 1:
                corpus = self._own_part(corpus, threads)
            limits = len(dictionary) + self._settings.ngram_rows, self._settings.needs.items
            parts = chunks(corpus.lines, _LINES_PER_CHECK)
            checks = ordered_map(lambda part: _is_sound(corpus, part.start, part.stop, *limits), parts, threads)
            if not (corpus.lines > 0 and all(checks)):
                raise Damaged("its examples are damaged")
        self.require_unchanged()
        return dictionary, corpus
