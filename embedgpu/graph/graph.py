"""The graph that users see."""

import contextlib
import functools
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from embedgpu.backends.choice import require_device
from embedgpu.config.graphs import GRAPH_SETTINGS, OWN_GRAPH_SETTINGS, GraphSettings
from embedgpu.config.settings import Settings
from embedgpu.config.specs import checked_count, specs_of, suggestion
from embedgpu.distributed.group import joined
from embedgpu.errors import DataError, SettingsError
from embedgpu.formats.names import require_fitting_name
from embedgpu.graph import layouts, storage, updating
from embedgpu.graph.embeddings import Embeddings
from embedgpu.graph.facts import HEAD, RELATION, TAIL, mask_of
from embedgpu.graph.fitted import Fitted
from embedgpu.graph.fitting import Fitting, for_inner_runs
from embedgpu.graph.given import GivenGraph
from embedgpu.graph.queries import Answers, Questions
from embedgpu.graph.reading import Triples
from embedgpu.graph.roles import TripleReading
from embedgpu.graph.scoring import evaluated
from embedgpu.graph.watching import Watcher
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath
from embedgpu.system.timing import phase, working_time
from embedgpu.training.resuming import check_checkpoint

_KEYWORDS = {*GRAPH_SETTINGS, *OWN_GRAPH_SETTINGS}
_RUNNING = "device", "thread"


def _checked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for name in keywords.keys() - _KEYWORDS:
        raise SettingsError(f"A Graph has no parameter {name!r}.{suggestion(name, {*_KEYWORDS, 'seconds'})}")
    if keywords.get("epoch") == 0:
        raise SettingsError("epoch must be above 0, not 0")
    return {name: specs_of(GraphSettings)[name].check(value) for name, value in keywords.items() if value is not None}


class _Serving(NamedTuple):
    fitted: Fitted
    embeddings: Embeddings


class Graph:
    """Learns ComplEx vectors from the triples of a knowledge graph, or from the edges of a plain network.

    seconds: The time for a whole fit. It ends sooner if longer training does not help.
    keywords: `dim`, `epoch`, `lr`, `regularization`, `relation_weight`, `neg_search_limit` and `batch_size` are chosen
        unless they are given. `seed`, `deterministic`, `checkpoint`, `checkpoint_interval`, `resume`, `distributed`,
        `device` and `thread` are as in `embedgpu.train`.
    """

    __module__ = "embedgpu.graph"  # Pickles name the public path.

    def __init__(self, *, seconds: float = 60, **keywords: Any) -> None:
        if isinstance(seconds, bool) or not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
            raise SettingsError(f"seconds must be a number above 0, not {seconds!r}")
        self._seconds: float = float(seconds)
        self._fixed: dict[str, Any] = _checked(keywords)
        self._served: _Serving | None = None

    def _stored_keywords(self) -> dict[str, Any]:
        """They say nothing of a device or of a path."""
        kept = {name: value for name, value in for_inner_runs(self._fixed).items() if name not in _RUNNING}
        return kept | {"seconds": self._seconds}

    def __getstate__(self) -> dict[str, Any]:
        return storage.pickled(self._stored_keywords(), self._served.fitted if self._served else None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        fixed, fitted = storage.unpickled(state)
        Graph.__init__(self, **fixed)
        if fitted:
            self._serve(fitted)

    def _serve(self, fitted: Fitted) -> None:
        """One assignment, so that a query on another thread sees the old model or the new."""
        running = Settings(**{name: value for name, value in self._fixed.items() if name in _RUNNING})
        self._served = _Serving(fitted, Embeddings.of_rows(fitted.learned.rows, fitted.learned.relations, running))

    @property
    def _serving(self) -> _Serving:
        if not self._served:
            raise SettingsError("This Graph has not been fitted yet.")
        return self._served

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that it was trained with. Given to a new `Graph`, they spare it the search."""
        return dict(self._serving.fitted.keywords)

    @property
    def validation_mrr(self) -> float | None:
        """On the validation triples that were given, or else that of the best trial. It is None without either."""
        return self._serving.fitted.validation_mrr

    @property
    def columns(self) -> dict[str, str]:
        """By role, the names of the columns that `fit` read. Later tables that have them need no keywords."""
        return dict(self._serving.fitted.columns)

    @property
    def entities(self) -> np.ndarray:
        """Their ids, as they were given."""
        return self._serving.fitted.entities.names

    @property
    def relation_ids(self) -> np.ndarray | None:
        """A plain network has none."""
        relations = self._serving.fitted.relations
        return None if relations is None else relations.names

    @property
    def entity_vectors(self) -> np.ndarray:
        """A row of float32 for each of `entities`. It is read-only, since the graph answers from it."""
        vectors = self._serving.embeddings.entity_vectors.view()
        vectors.flags.writeable = False
        return vectors

    def fit(self, triples: Any, *, validation: Any = None, show_progress: bool | None = None, **names: Any) -> Self:
        """Train on rows of (head, relation, tail) or of (node, node), or on a table, a file or a folder of those.

        validation: Triples to choose the settings on, which are never trained on. By default those of a folder's
            validation file, or else some are held out, and the last run trains on all.
        names: `head`, `relation`, `tail` and `weight` name columns that lack a usual name or place. `header`,
            `separator`, `escape` and `encoding` describe a CSV file.
        """
        started, settings, reading = working_time(), GraphSettings(**self._fixed), TripleReading.of(names, "fit")
        if validation is None and layouts.VALID in layouts.splits_in(triples):
            validation = triples
        with joined(settings.distributed) as group:
            self._check_run(settings, [triples, validation], is_leader=group.leads)
            require_device(settings, group.local_rank)
            graph = GivenGraph.of(triples, validation, reading)
            if graph.relations is None and self._fixed.get("relation_weight"):
                raise SettingsError("A plain network has no relations, so relation_weight cannot go with it.")
            with contextlib.closing(Watcher(show_progress if group.leads else False, self._seconds)) as watcher:
                fitting = Fitting(graph.knowledge, self._fixed, self._seconds, started, watcher, group)
                learned, (keywords, mrr) = fitting.run(graph.validation)
        self._serve(Fitted(graph.entities, graph.relations, graph.knowledge, learned, keywords, graph.columns, mrr))
        return self

    @staticmethod
    def _check_run(settings: Settings, sources: list[Any], *, is_leader: bool) -> None:
        if settings.checkpoint and is_leader:
            paths = [source for source in sources if isinstance(source, str | os.PathLike)]
            atomic.check_outputs([settings.checkpoint], [file for path in paths for file in layouts.all_files(path)])
        check_checkpoint(settings)

    def partial_fit(self, triples: Any, *, show_progress: bool | None = None, **names: Any) -> Self:
        """Learn further facts, which may have new entities and relations. A graph that is not fitted yet is fitted.

        The arguments are those of `fit`.
        """
        if not self._served:
            return self.fit(triples, show_progress=show_progress, **names)
        fitted = self._served.fitted
        data = Triples.of(triples, TripleReading.of(names, "partial_fit", fitted.columns))
        with contextlib.closing(Watcher(show_progress, self._seconds)) as watcher:
            self._serve(updating.with_triples(fitted, data, self._fixed, watcher))
        return self

    def _best(self, given: Mapping[int, Any], asked: int, k: int, include_known: bool) -> Answers:
        fitted, embeddings = self._serving
        questions = Questions.of(fitted, given, asked)
        triples, asked, _ = questions
        candidates, mask = embeddings.count_candidates(asked), None
        if not include_known:
            mask = mask_of([fitted.knowledge.facts], triples, asked, candidates, hides_self=fitted.knowledge.is_network)
        ranking = embeddings.rank(triples, asked, min(checked_count(k, "k", least=1), candidates), mask)
        return questions.answers(
            ranking, fitted.relations if asked == RELATION and fitted.relations else fitted.entities
        )

    def tails(self, head: Any, relation: Any = None, *, k: int = 10, include_known: bool = False) -> Answers:
        """The ids and scores of the k likeliest tails, without those of known facts. A plain network has no relation.

        Each argument is one id or a list of them. With a list, the results have a row for each question.
        """
        return self._best({HEAD: head, RELATION: relation}, TAIL, k, include_known)

    def heads(self, relation: Any = None, tail: Any = None, *, k: int = 10, include_known: bool = False) -> Answers:
        """Like `tails`, for the heads."""
        return self._best({RELATION: relation, TAIL: tail}, HEAD, k, include_known)

    def relations(self, head: Any, tail: Any, *, k: int = 10, include_known: bool = False) -> Answers:
        """Like `tails`, for the relations that lead from the head to the tail."""
        return self._best({HEAD: head, TAIL: tail}, RELATION, k, include_known)

    def similar(self, entity: Any, *, k: int = 10) -> Answers:
        """The k other entities whose vectors are nearest, and their cosines. `entity` is one id or a list."""
        fitted, embeddings = self._serving
        questions = Questions.of(fitted, {HEAD: entity}, TAIL)
        mask = mask_of([], questions.triples, TAIL, len(fitted.entities), hides_self=True)
        k = min(checked_count(k, "k", least=1), len(fitted.entities))
        return questions.answers(embeddings.nearest(questions.triples[:, HEAD], k, mask), fitted.entities)

    def query_vectors(self, *, head: Any = None, relation: Any = None, tail: Any = None) -> np.ndarray:
        """Give a relation and either a head or a tail. The products with `entity_vectors` score the other end."""
        if (head is None) == (tail is None):
            raise DataError("query_vectors needs either a head or a tail.")
        fitted, embeddings = self._serving
        given, asked = ({HEAD: head}, TAIL) if tail is None else ({TAIL: tail}, HEAD)
        triples, asked, is_one = Questions.of(fitted, given | {RELATION: relation}, asked)
        vectors = embeddings.query_vectors(triples, asked)
        return vectors[0] if is_one else vectors

    def score(self, triples: Any, **names: Any) -> np.ndarray:
        """Each row's score, as `tails` would give it, or NaN if it has an unknown id. The forms are those of `fit`."""
        fitted, embeddings = self._serving
        data = Triples.of(triples, TripleReading.of(names, "score", fitted.columns), layouts.TEST)
        numbered, scores = (
            data.numbered_as(fitted.entities, fitted.relations),
            np.full(len(data.are_whole), np.nan, np.float32),
        )
        are_known = (numbered >= 0).all(axis=1)
        scores[np.flatnonzero(data.are_whole)[are_known]] = embeddings.scores(numbered[are_known])
        return scores

    def evaluate(self, triples: Any, filter_by: Any = (), **names: Any) -> dict[str, Any]:
        """The filtered `mrr`, `hit@1`, `hit@3`, `hit@10` and `mean_rank` of both ends of the triples.

        The same are under `heads` and `tails` for one end, and in `relations` for each relation. The training triples
        and these do not compete, and neither do those of `filter_by`: further triples, or a list of such sets. A tie
        takes the mean rank. A triple with an unknown id counts as missed, and in `unknown`.
        """
        fitted, embeddings = self._serving
        read = functools.partial(Triples.of, reading=TripleReading.of(names, "evaluate", fitted.columns))
        sources = [*layouts.sets_in(filter_by), *([triples] if layouts.splits_in(triples) else [])]
        test, others = read(triples, split=layouts.TEST), [read(source, split=None) for source in sources]
        return evaluated(fitted, embeddings, test, others)

    def save(self, path: FilePath) -> None:
        """Write a safetensors file, with the vectors, the ids and the known facts."""
        require_fitting_name(path, "A graph")
        atomic.check_output(path)
        with phase("saving"):
            atomic.write_files({path: storage.encode(self._stored_keywords(), self._serving.fitted)})

    @classmethod
    def load(cls, path: FilePath, *, device: str | None = None, thread: int | None = None) -> Self:
        """Open what `save` wrote, and verify it. `device` and `thread` are not stored."""
        fixed, fitted = storage.read(path)
        graph = cls(**fixed, device=device, thread=thread)
        graph._serve(fitted)
        return graph
