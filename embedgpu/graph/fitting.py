"""A whole fit within its time: hold out triples, choose the settings on them, and train on all."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.choice import has_gpu
from embedgpu.config.graphs import GraphSettings
from embedgpu.core.history import Epoch
from embedgpu.core.lists import evenly
from embedgpu.core.model_data import ModelData
from embedgpu.distributed.group import Group
from embedgpu.errors import SettingsError
from embedgpu.formats import checkpoint
from embedgpu.graph.choosing import CHOSEN, Search, Trial
from embedgpu.graph.embeddings import Embeddings
from embedgpu.graph.facts import Facts
from embedgpu.graph.knowledge import Knowledge
from embedgpu.graph.learning import Learned, Learner
from embedgpu.graph.pace import Keywords, Pace
from embedgpu.graph.scoring import filtered_ranks
from embedgpu.graph.sizing import Sizing
from embedgpu.graph.watching import Watcher
from embedgpu.system.threads import usable_threads
from embedgpu.system.timing import phase, working_time

log = logging.getLogger("embedgpu")
SETTLED = (*CHOSEN, "neg_search_limit", "batch_size")  # By a fit, unless the user gives them.
_OF_THE_LAST_RUN = "checkpoint", "checkpoint_interval", "resume", "distributed"
_SEARCH_SHARE = 0.45  # Of the time.
_FEWEST_TRIALS = 3
_HELD_OUT_SHARE, _FEWEST_HELD, _MOST_HELD = 0.1, 20, 5000
_ALWAYS_RANKED = 500
_PILOT_SECONDS, _PILOT_WAVES, _PILOT_ENTITIES = 0.1, 4, 1 << 14
_TIMED_FROM = 0.05  # Seconds. A shorter run says little about the pace.


class Choice(NamedTuple):
    keywords: Keywords
    validation_mrr: float | None = None


def for_inner_runs(keywords: Mapping[str, Any]) -> Keywords:
    return {name: value for name, value in keywords.items() if name not in _OF_THE_LAST_RUN}


def described(keywords: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {keywords[name]:g}" for name in SETTLED)


class Validation(NamedTuple):
    training: Knowledge  # What trials train on.
    triples: np.ndarray
    known: list[Facts]  # These do not compete.

    def gains(self, embeddings: Embeddings) -> np.ndarray:
        """The reciprocal rank of each question."""
        return 1 / filtered_ranks(embeddings, self.triples, self.known, is_network=self.training.is_network).ravel()


class Fitting:
    def __init__(
        self, knowledge: Knowledge, fixed: Keywords, seconds: float, started: float, watcher: Watcher, group: Group
    ) -> None:
        """`started` is the `working_time` at which the fit began."""
        self._knowledge, self._fixed, self._watcher, self._group = knowledge, fixed, watcher, group
        self._settings = settings = GraphSettings(**fixed)
        self._pace = Pace(
            knowledge, seconds, started, on_gpu=has_gpu(settings, group.local_rank, announce=True),
            threads=usable_threads(settings.thread), deterministic=settings.deterministic,
        )  # fmt: skip
        self._sizing = Sizing(knowledge, for_inner_runs(fixed), self._pace, ranks=group.share.parts)

    def _train(self, learner: Learner, keywords: Keywords) -> Embeddings:
        """A run that also tells the pace."""
        embeddings, run = Embeddings(learner.train(keywords, self._watcher)), self._watcher.last_run
        if run and run.seconds >= _TIMED_FROM:
            self._pace.correct(keywords, run.done, run.seconds)
        return embeddings

    def _measure_pace(self, keywords: Keywords) -> None:
        """On made-up triples, whose table is small."""
        entities, relations = min(self._knowledge.entities, _PILOT_ENTITIES), self._knowledge.relations
        examples = int(_PILOT_SECONDS / self._pace.example_seconds(keywords))
        examples = max(examples, _PILOT_WAVES * keywords["batch_size"])
        if 8 * examples > keywords["epoch"] * self._pace.examples:  # The run itself is nearly as short.
            return
        triples = np.random.default_rng(0).integers([entities, relations, entities], size=(examples // 2, 3))
        made_up = Knowledge(Facts(triples.astype(np.int32)), entities, relations, is_network=False)
        with Learner.on(made_up, on_gpu=self._pace.on_gpu) as learner:
            self._train(learner, keywords | {"epoch": 1})

    def _validation(self, given: np.ndarray | None, keywords: Keywords) -> Validation:
        """With few enough triples that ranking them takes far less time than a run with these keywords."""
        knowledge, pace = self._knowledge, self._pace
        affordable = keywords["epoch"] * pace.epoch_seconds(keywords) / 4 / pace.ranking_seconds(keywords["dim"], 1)
        most = min(_MOST_HELD, max(_ALWAYS_RANKED, int(affordable)))
        if given is not None:
            return Validation(knowledge, evenly(given, most), [knowledge.facts, knowledge.as_facts(given)])
        rest, held = knowledge.split(min(most, int(_HELD_OUT_SHARE * knowledge.distinct_facts)), self._settings.seed)
        return Validation(rest, held, [knowledge.facts])

    def _search(self, first: Keywords, validation: Validation, seconds_to_keep: float) -> Search:
        pace = self._pace

        def seconds_of(keywords: Keywords) -> float:
            ranking = pace.ranking_seconds(keywords["dim"], len(validation.triples))
            return keywords["epoch"] * pace.epoch_seconds(keywords) + ranking

        def run(keywords: Keywords) -> Trial:
            pace.spend(seconds_of(keywords))
            trial = Trial(keywords, validation.gains(self._train(learner, keywords)))
            self._watcher.found(float(trial.gains.mean()))
            log.debug(f"validation MRR {trial.gains.mean():.4f} with {described(keywords)}; {pace.left:.1f} s left")
            return trial

        def attempt(keywords: Keywords) -> Trial | None:
            return run(keywords) if pace.left - seconds_of(keywords) >= seconds_to_keep else None

        with Learner.on(validation.training, on_gpu=pace.on_gpu) as learner:
            search = Search(run(first), attempt, self._sizing, self._fixed)
            search.run()
        return search

    def _choose(self, given: np.ndarray | None) -> Choice:
        pace, sizing = self._pace, self._sizing
        if pace.reads_clock and not self._fixed.keys() >= set(SETTLED):
            self._measure_pace(sizing.first_trial(_SEARCH_SHARE * pace.left))
        seconds, seconds_to_keep = _SEARCH_SHARE * pace.left, (1 - _SEARCH_SHARE) * pace.left
        first = sizing.first_trial(seconds)
        if all(name in self._fixed or not first[name] for name in CHOSEN):
            return Choice(sizing.final(first, may_grow=set()))
        if pace.overhead(first["dim"]) + _FEWEST_TRIALS * first["epoch"] * pace.epoch_seconds(first) > seconds:
            log.warning(f"{pace.seconds:g} seconds are too few to try settings on this graph, so it gets usual ones")
            return Choice(sizing.final(first, may_grow={"dim", "epoch"}))
        validation = self._validation(given, first)
        if len(validation.triples) < _FEWEST_HELD:
            return Choice(sizing.final(sizing.without_validation(), may_grow=set()))
        search = self._search(first, validation, seconds_to_keep)
        return Choice(sizing.final(search.best.keywords, search.may_grow), float(search.best.gains.mean()))

    def _resumed(self) -> Choice | None:
        """A checkpoint is of the last run, and has the settings that were chosen for it."""
        path = self._settings.checkpoint
        if not (path and self._settings.resume and Path(path).exists()):
            return None
        flags = checkpoint.record_of(path).flags
        if not flags.keys() >= set(SETTLED):
            raise SettingsError(f"Cannot resume from '{path}': it is not of a graph.")
        return Choice({name: flags[name] for name in SETTLED})

    def _last_run(self, keywords: Keywords) -> ModelData:
        """Should it fall behind its plan, it stops after the last epoch that fits."""
        log.debug(f"training with {described(keywords)}")
        self._watcher.begin_last_run()
        pace, epoch_began = self._pace, working_time()

        def is_late(epoch: Epoch) -> bool:
            nonlocal epoch_began
            seconds, epoch_began = working_time() - epoch_began, working_time()
            return epoch.index > 0 and seconds > pace.left  # The first epoch's time includes the start.

        may_stop = pace.reads_clock and "epoch" not in self._fixed
        with Learner.on(self._knowledge, on_gpu=pace.on_gpu, group=self._group) as learner:
            return learner.train(keywords, self._watcher, review=is_late if may_stop else None)

    def run(self, validation: np.ndarray | None) -> tuple[Learned, Choice]:
        """In a group, the leader chooses. Triples that are given as `validation` also score the last run."""
        keywords, mrr = self._group.from_leader(lambda: self._resumed() or self._choose(validation))
        settled = {name: keywords[name] for name in SETTLED}
        model = self._last_run(settled | self._fixed)
        if validation is not None and self._group.leads:
            mrr = float(self._validation(validation, settled).gains(Embeddings(model)).mean())
        mrr = self._group.from_leader(lambda: mrr)
        with phase("fetching the tables"):
            return Learned.of(model), Choice(settled | {"epoch": len(model.history)}, mrr)
