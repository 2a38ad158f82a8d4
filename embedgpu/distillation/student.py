"""Training a table so that each text's pooled rows point where its target does."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.distilling import DistillSettings
from embedgpu.config.settings import HUGGING_FACE, make_settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.history import Agreement
from embedgpu.core.model_data import ModelData
from embedgpu.core.pooling import unit_rows
from embedgpu.core.pretrained import settings_to_adapt
from embedgpu.core.symbols import pack_strings
from embedgpu.core.tables import aligned_zeros, row_stride
from embedgpu.distillation.agreement import agreement_of, held_out_places
from embedgpu.distillation.teacher import Teacher
from embedgpu.errors import DataError
from embedgpu.prediction.predictor import Predictor
from embedgpu.system.threads import chunks
from embedgpu.text import joining
from embedgpu.text.huggingface import HuggingFace
from embedgpu.text.in_memory import LinesInMemory
from embedgpu.text.reader import new_spelling, require_symbols, scan_every_line
from embedgpu.training import head_start
from embedgpu.training.run import Run

log = logging.getLogger("embedgpu")
_EXAMPLES_IN_A_RUN, _FEWEST_EPOCHS, _MOST_EPOCHS = 3_000_000, 5, 40
_FIRST_STEP = 0.2  # The length of Adagrad's first step on a row, where the teacher's vector of a rare piece has 1.
_FIRST_LENGTH = 4e-4  # Of a random row.
_NO_CAP = 1e6
_COMMON_SHARE = 1e-3  # A piece that makes up so much of the text starts at half the length.
_LONG_MEAN = 0.6  # From this length of the targets' mean, learning without its direction is tried too.
_CLEAR_GAIN = 0.02  # In the share of neighbours.
_ROWS_AT_ONCE = 1 << 12


class Student(NamedTuple):
    model: ModelData
    agreement: Agreement | None


def student_settings(keywords: Mapping[str, Any], texts: int, dim: int, *, uses_teachers: bool) -> DistillSettings:
    """`uses_teachers` is about the tokenizer."""
    defaults: dict[str, Any] = {
        "dim": dim,
        "tokenizer": HUGGING_FACE if uses_teachers else "sentencepiece" if keywords.get("spm_model") else "words",
        "epoch": int(np.clip(_EXAMPLES_IN_A_RUN // texts, _FEWEST_EPOCHS, _MOST_EPOCHS)),
        "lr": _FIRST_STEP / math.sqrt(dim),
        "init_rand_sd": _FIRST_LENGTH / math.sqrt(dim),
        "norm": _NO_CAP,
    }
    return DistillSettings(**defaults | dict(keywords))


def _padded_units(vectors: np.ndarray, without: np.ndarray | None = None) -> np.ndarray:
    """Laid out like a table's rows. `without` is a unit vector whose direction is taken out first."""
    out = aligned_zeros(len(vectors), row_stride(vectors.shape[1]))
    for part in chunks(len(vectors), _ROWS_AT_ONCE):
        some = np.asarray(vectors[part], np.float32)
        out[part, : vectors.shape[1]] = unit_rows(some if without is None else some - np.outer(some @ without, without))
    return out


class Distiller:
    """`texts` are distinct, and each has a vector that is finite and not 0."""

    model: ModelData | None = None  # The latest student, as far as it has come.

    def __init__(
        self, run: Run, settings: DistillSettings, texts: list[bytes], vectors: np.ndarray, teacher: Teacher | None
    ) -> None:
        self._run, self._settings, self._vectors = run, settings, vectors
        self._held_out = held_out_places(len(texts), settings.seed)
        self._held_out_texts = [texts[place] for place in self._held_out]
        places = np.delete(np.arange(len(texts)), self._held_out)
        with head_start.while_reading(settings, turn=0):
            self._dictionary, bags = self._read([texts[place] for place in places.tolist()], teacher)
        corpus = joining.with_labels(bags, np.ones(bags.lines, np.int64), places.astype(np.int32), np.empty(0))
        self._corpus = joining.only_lines(corpus, np.diff(bags.bag_starts) > 0)
        if not self._corpus.lines:
            raise DataError("The tokenizer finds no piece in any of the texts.")
        self._first_rows = self._rows_from(teacher) if teacher else None

    def _read(self, texts: list[bytes], teacher: Teacher | None) -> tuple[Dictionary, Corpus]:
        """A teacher knows something about every token of a tokenizer.json, so then all get rows."""
        settings, spelling = self._settings, Spelling(literal=True)
        if teacher and teacher.tokenizer and settings.tokenizer == HUGGING_FACE:
            spelling = replace(spelling, tokenizer=teacher.tokenizer)
        else:
            spelling = new_spelling(settings, spelling)
        scan = scan_every_line(LinesInMemory("the texts", (), texts), settings, spelling, free_text=True)
        no_labels = np.zeros(scan.symbols.size, bool)
        dictionary, _ = Dictionary.from_counts(scan.symbols, scan.counts, no_labels, settings, scan.spelling)
        require_symbols(dictionary, scan.counts, "the texts")
        if teacher and isinstance(spelling.tokenizer, HuggingFace) and settings.min_count <= 1:
            names = pack_strings(spelling.tokenizer.names)
            new = np.flatnonzero(dictionary.find(names.keyed()) < 0)
            ones, no_labels = np.ones(len(new), np.int64), np.zeros(len(new), bool)
            dictionary, _ = dictionary.grown(names.take(new), ones, no_labels, settings)
        return dictionary, scan.build(dictionary)

    def _rows_from(self, teacher: Teacher) -> np.ndarray:
        """Each piece's own vector, without what all have in common. Frequent pieces say less, and start shorter."""
        dictionary, tokenizer = self._dictionary, self._dictionary.spelling.tokenizer
        texts = dictionary.symbols.as_list()
        if isinstance(tokenizer, HuggingFace):
            as_text = dict(zip(tokenizer.names, tokenizer.token_texts(), strict=True))
            texts = [as_text.get(name, name) for name in texts]
        elif tokenizer and tokenizer.word_start:
            texts = [name.removeprefix(tokenizer.word_start) for name in texts]
        vectors = unit_rows(np.nan_to_num(teacher.embed(texts)))
        shares = dictionary.counts / dictionary.token_count
        return unit_rows(vectors - vectors.mean(axis=0)) * (_COMMON_SHARE / (_COMMON_SHARE + shares))[:, None]

    def _trained(self, targets: np.ndarray, without: np.ndarray | None) -> Student:
        model = ModelData.untrained(self._settings, self._dictionary)
        if self._first_rows is not None:
            rows = self._first_rows
            model.tables.region("words")[:] = rows if without is None else rows - np.outer(rows @ without, without)
            model = replace(model, is_untrained=False)
        self.model = model
        self._run.use(self._corpus, targets=targets)
        self._run.fit(model)
        model = finished(model)
        if not len(self._held_out):
            return Student(model, None)
        ours = Predictor(model).embed(self._held_out_texts, device="cpu")
        theirs = unit_rows(np.asarray(self._vectors[self._held_out], np.float32))
        learned = targets[self._held_out, : self._settings.dim]
        return Student(model, agreement_of(ours, theirs, learned, is_centred=without is not None))

    def train(self) -> Student:
        """The better of two students, for a teacher whose vectors all lie in a narrow cone.

        A sum of rows comes nearer to the cone's axis the longer its text is, which hides its meaning. So a second
        student learns the vectors without that axis. Its queries rank the teacher's documents much as before.
        """
        targets = _padded_units(self._vectors)
        mean = targets.mean(axis=0, dtype=np.float64)[: self._settings.dim].astype(np.float32)
        plain = self._trained(targets, without=None)
        if not plain.agreement or np.linalg.norm(mean) < _LONG_MEAN:
            return plain
        del targets
        axis = mean / np.linalg.norm(mean)
        centred = self._trained(_padded_units(self._vectors, without=axis), without=axis)
        assert centred.agreement
        return centred if centred.agreement.neighbours > plain.agreement.neighbours + _CLEAR_GAIN else plain


def finished(model: ModelData) -> ModelData:
    """With the settings that suit training it further, in the place of those that distilled it."""
    settings = model.settings
    kept = {name: getattr(settings, name) for name in ("device", "thread")}
    plain = make_settings(
        settings.stored() | kept | {"dropout_lhs": 0.0} | settings_to_adapt(model.tables.region("words"))
    )
    return ModelData(plain, model.dictionary, model.tables, model.history)
