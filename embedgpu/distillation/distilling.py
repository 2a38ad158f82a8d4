"""From what a user has, which is texts and a teacher or its vectors, to a student."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.config.distilling import DISTILL_KEYWORDS, DISTILL_SETTINGS, TABLE_KEYWORDS
from embedgpu.config.settings import Settings
from embedgpu.config.specs import suggestion
from embedgpu.core.model_data import ModelData
from embedgpu.distillation import vectors as teacher_vectors
from embedgpu.distillation.student import Distiller, Student, finished, student_settings
from embedgpu.distillation.teacher import Teacher
from embedgpu.errors import DataError, SettingsError, TrainingInterrupted
from embedgpu.prediction.documents import Columns, read_documents
from embedgpu.prediction.predictor import Predictor
from embedgpu.system import folders, streams
from embedgpu.system.timing import phase
from embedgpu.tabular.opening import is_frame
from embedgpu.text.in_memory import one_line
from embedgpu.training.bar import BarObserver
from embedgpu.training.observer import Observer
from embedgpu.training.run import Run

log = logging.getLogger("embedgpu")
_USUAL_COLUMN = "embedding"  # As `embedgpu embed` names it.


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _may_be_table(texts: Any) -> bool:
    return is_frame(texts) or (_is_path(texts) and streams.content_ending(os.fspath(texts)) != ".txt")


class Distillation:
    """Call `train`, and then `save`."""

    interrupted: ModelData  # After `TrainingInterrupted`: the student, as far as it came.

    def __init__(self, texts: Any, vectors: Any, teacher: Any, keywords: Mapping[str, Any], *, shows_bar: bool) -> None:
        for name in keywords.keys() - DISTILL_KEYWORDS:
            raise SettingsError(f"distill takes no {name!r}.{suggestion(name, DISTILL_KEYWORDS)}")
        if teacher is not None and vectors is not None:
            raise SettingsError("Give a teacher or its vectors, not both.")
        if teacher is None and vectors is None and not _may_be_table(texts):
            raise SettingsError("distill needs the texts' vectors, or a teacher that makes them.")
        self._texts, self._vectors, self._teacher, self._shows_bar = texts, vectors, teacher, shows_bar
        columns = Columns.of({name: keywords[name] for name in TABLE_KEYWORDS if name in keywords})
        self._columns = replace(columns, only_texts=True)
        self._keywords = {name: keywords[name] for name in DISTILL_SETTINGS if name in keywords}
        self._reading = Predictor.of_vectors(Settings(lines=keywords.get("lines", False))).model
        has_tokenizer = self._keywords.keys() & {"tokenizer", "spm_model"}
        self._run = Run(
            keywords=self._keywords | ({} if has_tokenizer else {"tokenizer": "words"}),
            observer=BarObserver() if shows_bar else Observer(),
        )
        inputs = [file.path for file in folders.list_files(texts).files] if _is_path(texts) else []
        inputs += [os.fspath(vectors)] if teacher_vectors.is_file(vectors) else []
        self._run.check([*inputs, os.fspath(teacher)] if _is_path(teacher) else inputs)

    def _read_texts(self) -> list[Any]:
        return read_documents(self._texts, None, self._columns, self._reading, noun="text").texts

    def _with_vectors(self) -> tuple[list[Any], np.ndarray]:
        vectors = _USUAL_COLUMN if self._vectors is None else self._vectors
        if isinstance(vectors, str) and not teacher_vectors.is_file(vectors):
            fields = self._columns.fields or ["text"]
            return teacher_vectors.read_table(self._texts, fields, vectors, self._columns.layout)
        texts, matrix = self._read_texts(), teacher_vectors.as_matrix(vectors)
        if len(texts) != len(matrix):
            raise DataError(f"There are {len(texts):,} texts and {len(matrix):,} vectors.")
        return texts, matrix

    def _examples(self, teacher: Teacher | None) -> tuple[list[bytes], np.ndarray]:
        """Each text once, so that none is both learned and held out."""
        texts, vectors = (self._read_texts(), None) if teacher else self._with_vectors()
        are_usable = np.ones(len(texts), bool) if vectors is None else teacher_vectors.are_directions(vectors)
        places: dict[bytes, int] = {}
        for place, text in enumerate(map(one_line, texts)):
            if are_usable[place] and text.strip():
                places.setdefault(text, place)
        if not are_usable.all():
            log.warning(f"left out {(~are_usable).sum():,} of {len(texts):,} texts, whose vectors are 0")
        if not places:
            raise DataError("There are no texts to learn from.")
        if vectors is not None:
            return list(places), vectors if len(places) == len(vectors) else vectors[list(places.values())]
        assert teacher
        with phase("the teacher"):
            vectors = teacher.embed(list(places))
        teacher_vectors.are_directions(vectors)
        return list(places), vectors

    def train(self) -> Student:
        teacher = None
        if self._teacher is not None:
            with phase("loading the teacher"):
                teacher = Teacher(self._teacher, self._run.settings.device, shows_bar=self._shows_bar)
        texts, vectors = self._examples(teacher)
        settings = student_settings(
            self._keywords, len(texts), vectors.shape[1], uses_teachers=bool(teacher and teacher.tokenizer)
        )
        distiller = Distiller(self._run, settings, texts, vectors, teacher)
        try:
            with self._run:
                return distiller.train()
        except TrainingInterrupted:
            assert distiller.model
            self.interrupted = finished(distiller.model)
            raise

    def save(self, model: ModelData, suffix: str = "") -> list[Any]:
        """Under the keyword `model`, if that was given. Returns the files."""
        return list(self._run.save(model, suffix))
