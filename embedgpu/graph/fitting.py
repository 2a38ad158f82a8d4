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


class Fitting:
    def __init__(self, knowledge: Knowledge, fixed: Keywords, seconds: float, started: float, watcher: Watcher) -> None:
        """`started` is the `working_time` at which the fit began."""
        self._knowledge, self._fixed, self._watcher = knowledge, fixed, watcher
        self._settings = settings = GraphSettings(**fixed)
        self._pace = Pace(
            knowledge, seconds, started, on_gpu=has_gpu(settings), threads=usable_threads(settings.thread),
            deterministic=settings.deterministic,
        )  # fmt: skip
        self._sizing = Sizing(knowledge, for_inner_runs(fixed), self._pace)
        self._best_mrr = 0.0

    def _train(self, learner: Learner, keywords: Keywords) -> Embeddings:
        """A run that also tells the pace."""
        embeddings, run = Embeddings(learner.train(keywords, self._watcher)), self._watcher.last_run
        if run and run.seconds >= _TIMED_FROM:
            self._pace.correct(keywords, run.done, run.seconds)
        return embeddings

    def _measure_pace(self, keywords: Keywords) -> None:
        """On made-up triples, whose table is small."""
        entities, relations = min(self._knowledge.entities, _PILOT_ENTITIES), self._knowledge.relations
        examples = max(
            _PILOT_WAVES * keywords["batch_size"], int(_PILOT_SECONDS / self._pace.example_seconds(keywords))
        )
        if 8 * examples > keywords["epoch"] * self._pace.examples:  # The run itself is nearly as short.
            return
        triples = np.random.default_rng(0).integers(
            [entities, relations, entities], size=(examples // 2, 3), dtype=np.int32
        )
        made_up = Knowledge(Facts(triples), entities, relations, is_network=False)
        with Learner.on(made_up, on_gpu=self._pace.on_gpu) as learner:
            self._train(learner, keywords | {"epoch": 1})

    def _held_out(self, validation: np.ndarray | None, first: Keywords) -> tuple[Knowledge, np.ndarray, list[Facts]]:
        """What trials train on, the triples that they are scored on, and the facts that do not compete."""
        knowledge, pace = self._knowledge, self._pace
        affordable = int(first["epoch"] * pace.epoch_seconds(first) / 4 / pace.ranking_seconds(first["dim"], 1))
        most = min(_MOST_HELD, max(_ALWAYS_RANKED, affordable))
        if validation is not None:
            return knowledge, evenly(validation, most), [knowledge.facts, knowledge.as_facts(validation)]
        rest, held = knowledge.split(min(most, int(_HELD_OUT_SHARE * knowledge.distinct_facts)), self._settings.seed)
        return rest, held, [knowledge.facts]

    def _search(self, first: Keywords, validation: np.ndarray | None, time_to_keep: float) -> Search | None:
        pace = self._pace
        training, held, known = self._held_out(validation, first)
        if len(held) < (_FEWEST_HELD if validation is None else 1):
            return None
        with Learner.on(training, on_gpu=pace.on_gpu) as learner:

            def seconds_of(keywords: Keywords) -> float:
                return keywords["epoch"] * pace.epoch_seconds(keywords) + pace.ranking_seconds(
                    keywords["dim"], len(held)
                )

            def run(keywords: Keywords) -> Trial:
                pace.spend(seconds_of(keywords))
                ranks = filtered_ranks(self._train(learner, keywords), held, known, is_network=training.is_network)
                trial = Trial(keywords, 1 / ranks.ravel())
                self._best_mrr = max(self._best_mrr, float(trial.gains.mean()))
                self._watcher.found(self._best_mrr)
                log.debug(f"validation MRR {trial.gains.mean():.4f} with {described(keywords)}; {pace.left:.1f} s left")
                return trial

            def attempt(keywords: Keywords) -> Trial | None:
                return run(keywords) if pace.left - seconds_of(keywords) >= time_to_keep else None

            search = Search(run(first), attempt, self._sizing, self._fixed)
            search.run()
            return search

    def _choose(self, validation: np.ndarray | None, ranks: int) -> Choice:
        pace, sizing = self._pace, self._sizing
        if pace.reads_clock and not self._fixed.keys() >= set(SETTLED):
            self._measure_pace(sizing.first_trial(_SEARCH_SHARE * pace.left))
        seconds = _SEARCH_SHARE * pace.left
        first = sizing.first_trial(seconds)
        is_all_fixed = all(name in self._fixed or not first[name] for name in CHOSEN)
        if is_all_fixed and validation is None:
            return Choice(sizing.final(first, set(), ranks))
        if validation is None and _FEWEST_TRIALS * first["epoch"] * pace.epoch_seconds(first) > seconds:
            log.info(f"{pace.seconds:g} seconds are too few to try settings on this graph, so it gets the usual ones")
            return Choice(sizing.final(first, {"dim", "epoch"}, ranks))
        search = self._search(first, validation, time_to_keep=pace.left - seconds)
        if search is None:
            return Choice(sizing.final(sizing.without_validation(), set(), ranks))
        return Choice(sizing.final(search.best.keywords, search.may_grow, ranks), float(search.best.gains.mean()))

    def _resumed(self) -> Choice | None:
        """A checkpoint is of the last run, and has the settings that were chosen for it."""
        path = self._settings.checkpoint
        if not (path and self._settings.resume and Path(path).exists()):
            return None
        flags = checkpoint.record_of(path).flags
        if not flags.keys() >= set(SETTLED):
            raise SettingsError(f"Cannot resume from '{path}': it is not of a graph.")
        return Choice({name: flags[name] for name in SETTLED})

    def run(self, validation: np.ndarray | None, group: Group) -> tuple[Learned, Choice]:
        """In a group, the leader chooses."""
        knowledge, pace = self._knowledge, self._pace
        choice = group.from_leader(lambda: self._resumed() or self._choose(validation, group.share.parts))
        keywords = {name: choice.keywords[name] for name in SETTLED} | self._fixed
        log.info(f"training with {described(keywords)}")
        self._watcher.begin_last_run()
        epoch_began = working_time()

        def is_late(epoch: Epoch) -> bool:
            nonlocal epoch_began
            seconds, epoch_began = working_time() - epoch_began, working_time()
            return epoch.index > 0 and seconds > pace.left

        may_stop = pace.reads_clock and "epoch" not in self._fixed
        with Learner.on(knowledge, on_gpu=pace.on_gpu, group=group) as learner:
            model = learner.train(keywords, self._watcher, review=is_late if may_stop else None)
        settled = {name: keywords[name] for name in SETTLED} | {"epoch": len(model.history)}
        with phase("fetching the tables"):
            return Learned.of(model), choice._replace(keywords=settled)


def described(keywords: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {keywords[name]:g}" for name in SETTLED)
