"""What a run trains on, and its copies on devices."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.backends.base import Backend
from embedgpu.core.corpus import Corpus
from embedgpu.core.tables import Tables
from embedgpu.distributed.group import Group
from embedgpu.planning.job import Job
from embedgpu.planning.lexicon import ItemFeatures, Network
from embedgpu.training import head_start
from embedgpu.training.trainer import StreamingTrainer, Trainer

_SMALL_CORPUS_BYTES = 1 << 24


class Examples(contextlib.AbstractContextManager):
    """A device that has trained on them keeps the corpus for the next model, until the `with` block ends."""

    def __init__(
        self, corpus: Corpus, validation: Corpus | None = None, group: Group | None = None, *,
        serves_many: bool = False, targets: np.ndarray | None = None, item_features: ItemFeatures | None = None,
        network: Network | None = None,
    ) -> None:  # fmt: skip
        """In a group, `corpus` is this process's part. If it `serves_many` models, even a short job is worth a GPU.

        `targets`, `item_features` and `network` are those of the `Lexicon`.
        """
        self.serves_many, self.targets, self.item_features, self.network = serves_many, targets, item_features, network
        self.corpus, self.validation, self.group = corpus, validation, group or Group()
        self._copies: dict[str, Corpus] = {}
        self._backends: dict[str, Backend] = {}

    def __exit__(self, *exception: Any) -> None:
        self._copies.clear()
        del self.corpus  # A GPU may hold its tokens.
        for backend in self._backends.values():
            backend.release_memory()

    @functools.cached_property
    def with_other_parts(self) -> Corpus | None:
        """All parts of a small corpus, this one first. Its own would lack many of the items that serve as negatives."""
        if not self.group.is_distributed or sum(self.group.gather(self.corpus.nbytes)) > _SMALL_CORPUS_BYTES:
            return None
        parts, own = self.group.gather(self.corpus), self.group.share.number
        return Corpus.joined(parts[own:] + parts[:own])

    def trainer(self, job: Job, backend: Backend, tables: Tables) -> Trainer:
        if backend.device == "cpu":
            head_start.compiler.wait()
        engine = backend.engine(job, tables)
        try:
            self._backends[backend.name] = backend
            if backend.name not in self._copies:
                if job.nbytes > engine.corpus_room(job.corpus):
                    return StreamingTrainer(replace(job, corpus=job.corpus.on_host()), engine)
                self._copies[backend.name] = engine.stage(job.negatives_from or job.corpus)
            return Trainer(job, engine, self._copies[backend.name])
        except BaseException:
            engine.close()
            raise
