"""Testing a model: the rank of each example's answer among the candidates."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np

from embedgpu.backends.base import Backend, Ranking
from embedgpu.backends.choice import Backends
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.exclusions import Owned, Withheld
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.inference.candidates import Candidates, fingerprints
from embedgpu.inference.embedder import Embedder
from embedgpu.inference.holdout import Holdout
from embedgpu.inference.metrics import Metrics, TopCounts, from_rank_sums, rank_sums
from embedgpu.inference.prediction_file import prediction_text
from embedgpu.inference.probabilities import ranker_of
from embedgpu.inference.ranking import Ranker, cpu_seconds
from embedgpu.planning.sampling import one_pair_per_line
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath
from embedgpu.system.timing import phase


class Request(NamedTuple):
    """What a test should do beyond ranking each answer."""

    k: int = 5
    prediction_file: FilePath | None = None
    exclude_lhs: bool = False  # From the listing only.
    exclude_input: bool = False  # From the ranks too.
    known: Sequence[Corpus] = ()  # True examples, whose answers do not compete for the same input.
    top_k_metrics: bool = False
    threshold: float = -np.inf  # For those.


def require_testable(settings: Settings, filtered: bool = False, holds_out: bool = False) -> None:
    if settings.traits.learns_words:
        raise SettingsError(f"A {settings.objective} model has no labels to test. Only supervised models have.")
    if not settings.mode.has_pairs:
        raise SettingsError("Test is undefined in trainMode 5, which has no answers. Give another -trainMode.")
    if holds_out and (filtered or settings.mode.words_are_input):
        raise SettingsError("-heldOut needs a model whose inputs are items, as in trainMode 1, and no -filterBy.")
    if filtered and not settings.mode.has_fixed_input:
        raise SettingsError(
            "Filtering by known answers needs a fixed input, as in trainMode 0 or 4. Try -excludeInput 1."
        )


def _known_answers(
    inputs: Bags, known: Sequence[Corpus], settings: Settings, candidates: Candidates
) -> tuple[np.ndarray, Owned]:
    """A number for each input, which equal inputs share, and the answers that the corpora give to each number."""
    distinct, groups = np.unique(fingerprints(inputs), return_inverse=True)
    owners, keys = [], []
    for corpus in known:
        left, right = one_pair_per_line(corpus, settings.train_mode, 0)
        answers, prints = candidates.items(corpus, None if settings.mode.words_are_input else right), fingerprints(left)
        group_of_line = np.searchsorted(distinct, prints).clip(max=len(distinct) - 1)
        is_asked = (distinct[group_of_line] == prints)[answers.owners]
        owners.append(group_of_line[answers.owners[is_asked]])
        keys.append(answers.keys[is_asked])
    return groups, Owned(np.concatenate(owners), np.concatenate(keys))


class _Passes(NamedTuple):
    """What each pass over the candidates leaves out."""

    ranks: Withheld
    listing: Withheld  # The same object as `ranks` if one pass gives both.
    top_k: Withheld

    @classmethod
    def of(
        cls, settings: Settings, corpus: Corpus, inputs: Bags, answers: Bags, candidates: Candidates, request: Request
    ) -> "_Passes":
        lines, kinds = corpus.lines, candidates.kinds
        groups, known = np.zeros(lines, np.int64), None
        if request.known:
            groups, known = _known_answers(inputs, [corpus, *request.known], settings, candidates)
        filtered, own_answers = kinds.withheld(groups, known), Owned(np.arange(lines), candidates.keys(answers))

        def also_without(owned: Owned) -> Withheld:
            return filtered._replace(own=kinds.lists(lines, owned))

        if request.exclude_input:
            own_items = candidates.items(corpus, inputs)
            ranks = also_without(own_answers.joined(own_items))
            return cls(ranks, ranks, also_without(own_items))
        ranks = listing = also_without(own_answers)
        if request.exclude_lhs and request.prediction_file:
            listing = also_without(own_answers.joined(candidates.items(corpus, inputs)))
        return cls(ranks, listing, filtered)


def evaluate(model: ModelData, parts: Iterable[Corpus] | Holdout, candidates: Candidates, request: Request) -> Metrics:
    """With known examples, the test set must be one part, since its own answers count among them."""
    with atomic.replacing(request.prediction_file) if request.prediction_file else contextlib.nullcontext() as file:
        if isinstance(parts, Holdout):
            trial = Trial(model, candidates, request._replace(exclude_input=True, top_k_metrics=True), file)
            trial.add(parts.corpus, parts.inputs, parts.answers, parts)
            return trial.metrics()
        trial = Trial(model, candidates, request, file)
        for corpus in parts:
            trial.add(
                corpus, *one_pair_per_line(corpus, model.settings.train_mode, model.settings.seed, trial.examples)
            )
    return trial.metrics()


class Trial:
    """A test that is under way. An answer does not compete with itself."""

    def __init__(self, model: ModelData, candidates: Candidates, request: Request, file: IO[bytes] | None) -> None:
        self._model, self._candidates, self._request, self._file = model, candidates, request, file
        self._backends, self._coin = Backends(model.settings, announce=True), np.random.default_rng(model.settings.seed)
        self._rankers: dict[str, Ranker] = {}
        self._cpu_seconds = cpu_seconds(model, 0, 0, len(candidates.bags.tokens))
        self._sums = rank_sums(np.empty(0))
        self._top: TopCounts | None = None
        self.examples = 0
        self._written = 0  # Examples. The CPU may take over from a failing GPU, and a pipe cannot take them back.

    def _ranker(self, backend: Backend) -> Ranker:
        if backend.name not in self._rankers:
            embedder = Embedder(backend, self._model)
            self._rankers[backend.name] = ranker_of(embedder, self._candidates.bags, self._candidates.are_labels)
        return self._rankers[backend.name]

    def add(self, corpus: Corpus, inputs: Bags, answers: Bags, holdout: Holdout | None = None) -> np.ndarray:
        """Take one given pair of each line, and return their ranks."""
        model, request = self._model, self._request
        passes = _Passes.of(model.settings, corpus, inputs, answers, self._candidates, request)
        better, tied = np.zeros((2, corpus.lines), np.int64)

        def batches(ranker: Ranker, listed: int, withheld: Withheld) -> Iterator[Ranking]:
            """Listings are written as they come, so the ranks are noted in passing."""
            for part, (ranking, _) in ranker.batches(inputs, ranker.test_listing(listed), answers, withheld):
                if withheld is passes.ranks:
                    better[part], tied[part] = ranking.better, ranking.tied
                yield ranking

        @phase("ranking")
        def rank(backend: Backend) -> TopCounts | None:
            ranker = self._ranker(backend)
            top = (
                self._count_top(ranker, corpus, inputs, answers, passes.top_k, holdout)
                if request.top_k_metrics and request.k
                else None
            )
            if not self._file or passes.listing is not passes.ranks:
                deque(batches(ranker, 0, passes.ranks), maxlen=0)
            if self._file:
                self._write(self._file, inputs, answers, batches(ranker, request.k, passes.listing))
            return top

        seconds = cpu_seconds(model, corpus.lines, self._candidates.size, len(corpus.tokens))
        self._cpu_seconds += seconds * (1 + (passes.listing is not passes.ranks) + request.top_k_metrics)
        top = self._backends.run(None, self._cpu_seconds, rank)
        ranks = 1 + better + self._coin.binomial(tied, 0.5)
        self._top, self._sums = top and top.plus(self._top), self._sums + rank_sums(ranks)
        self.examples += corpus.lines
        return ranks

    def _write(self, file: IO[bytes], inputs: Bags, answers: Bags, listings: Iterator[Ranking]) -> None:
        k = None if self._request.k < 0 else self._request.k
        texts = prediction_text(
            self._model.dictionary, inputs, answers, self._candidates.bags, listings, k, self.examples
        )
        for text in itertools.islice(texts, self._written - self.examples, None):
            file.write(text)
            self._written += 1

    def _count_top(
        self, ranker: Ranker, corpus: Corpus, inputs: Bags, answers: Bags, withheld: Withheld, holdout: Holdout | None
    ) -> TopCounts:
        kinds, k, threshold = self._candidates.kinds, self._request.k, self._request.threshold
        truths = holdout.truths if holdout else None if self._model.settings.mode.words_are_input else answers
        truth = self._candidates.items(corpus, truths).distinct()
        true_kinds = kinds.lists(inputs.size, truth)
        sizes = np.append(holdout.sizes, holdout.lost) if holdout else np.bincount(truth.owners, minlength=inputs.size)
        listing = ranker.test_listing(k) if threshold == -np.inf else ranker.listing(k, threshold)
        if not holdout:  # A recommender cannot know that an item of the history will come again.
            withheld = withheld._replace(spared=true_kinds)
        excluded = withheld if len(withheld.shared.items) or len(withheld.own.items) else None
        listings = ((part, found.ranking.top_ids) for part, found in ranker.batches(inputs, listing, None, excluded))
        return TopCounts.of(kinds.of_candidate, true_kinds, sizes, listings, k if k > 0 else self._candidates.size)

    def metrics(self) -> Metrics:
        metrics, top, model = from_rank_sums(self._sums, self.examples), self._top, self._model
        metrics = replace(metrics, k=self._request.k) if self._request.top_k_metrics else metrics
        if not (top and top.support.any()):
            return metrics
        if self._candidates.are_labels:
            words = model.dictionary.word_count
            metrics = replace(metrics, per_label=top.label_scores(lambda label: model.name_of(words + label)))
        mean_recall, ndcg = (top.sums / top.examples).tolist()
        metrics = replace(metrics, precision_at_k=top.precision, recall_at_k=top.found / top.answers)
        return replace(metrics, mean_recall_at_k=mean_recall, ndcg_at_k=ndcg)
