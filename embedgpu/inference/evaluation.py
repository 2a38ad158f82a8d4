"""Testing a model: the rank of each example's answer among the candidates."""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from embedgpu.backends.base import Backend, Ranking
from embedgpu.backends.choice import on_best_device
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.exclusions import Owned, Withheld
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.inference.candidates import Candidates, fingerprints
from embedgpu.inference.embedder import Embedder
from embedgpu.inference.metrics import Metrics, TopCounts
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


def require_testable(settings: Settings, filtered: bool = False) -> None:
    if settings.traits.learns_words:
        raise SettingsError(f"A {settings.objective} model has no labels to test. Only supervised models have.")
    if not settings.mode.has_pairs:
        raise SettingsError("Test is undefined in trainMode 5, which has no answers. Give another -trainMode.")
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


def evaluate(model: ModelData, corpus: Corpus, candidates: Candidates, request: Request = Request()) -> Metrics:  # noqa: B008
    inputs, answers = one_pair_per_line(corpus, model.settings.train_mode, model.settings.seed)
    return evaluate_pairs(model, corpus, inputs, answers, candidates, request)[0]


def evaluate_pairs(
    model: ModelData, corpus: Corpus, inputs: Bags, answers: Bags, candidates: Candidates, request: Request
) -> tuple[Metrics, np.ndarray]:
    """The metrics and the ranks, for one given pair of each line. An answer does not compete with itself."""
    settings, k = model.settings, request.k
    passes = _Passes.of(settings, corpus, inputs, answers, candidates, request)
    better, tied = np.zeros((2, corpus.lines), np.int64)
    written = 0  # Examples. The CPU may take over from a failing GPU, and a pipe cannot take them back.

    def batches(ranker: Ranker, listed: int, withheld: Withheld) -> Iterator[Ranking]:
        """Listings are written as they come, so the ranks are noted in passing."""
        for part, (ranking, _) in ranker.batches(inputs, ranker.test_listing(listed), answers, withheld):
            if withheld is passes.ranks:
                better[part], tied[part] = ranking.better, ranking.tied
            yield ranking

    @phase("ranking")
    def rank(backend: Backend, file: IO[bytes] | None) -> dict[str, Any]:
        nonlocal written
        ranker = ranker_of(Embedder(backend, model), candidates.bags, candidates.are_labels)
        top_k = {}
        if request.top_k_metrics:
            truth = candidates.items(corpus, None if settings.mode.words_are_input else answers).distinct()
            top_k = _top_k_metrics(model, ranker, inputs, candidates, truth, passes.top_k, request)
        if not file or passes.listing is not passes.ranks:
            deque(batches(ranker, 0, passes.ranks), maxlen=0)
        if file:
            listings = batches(ranker, k, passes.listing)
            texts = prediction_text(model.dictionary, inputs, answers, candidates.bags, listings, None if k < 0 else k)
            for text in itertools.islice(texts, written, None):
                file.write(text)
                written += 1
        return top_k

    seconds = cpu_seconds(model, corpus.lines, candidates.size, len(corpus.tokens) + len(candidates.bags.tokens))
    seconds *= 1 + (passes.listing is not passes.ranks) + request.top_k_metrics
    with atomic.replacing(request.prediction_file) if request.prediction_file else contextlib.nullcontext() as file:
        top_k = on_best_device(model.settings, seconds, lambda backend: rank(backend, file))
    ranks = 1 + better + np.random.default_rng(model.settings.seed).binomial(tied, 0.5)
    return dataclasses.replace(Metrics.of_ranks(ranks), **top_k), ranks


def _top_k_metrics(
    model: ModelData,
    ranker: Ranker,
    inputs: Bags,
    candidates: Candidates,
    truth: Owned,
    withheld: Withheld,
    request: Request,
) -> dict[str, Any]:
    """Fields of `Metrics`. Recall also counts the true answers that are not among the candidates."""
    true_kinds, k = candidates.kinds.lists(inputs.size, truth), request.k
    if not (k and len(true_kinds.items)):
        return {"k": k}
    counts, words = TopCounts(candidates.kinds.of_candidate, true_kinds), model.dictionary.word_count
    listing = ranker.test_listing(k) if request.threshold == -np.inf else ranker.listing(k, request.threshold)
    withholds = len(withheld.shared.items) or len(withheld.own.items)
    for part, (ranking, _) in ranker.batches(
        inputs, listing, None, withheld._replace(spared=true_kinds) if withholds else None
    ):
        counts.add(part, ranking.top_ids)
    per_label = counts.label_scores(lambda label: model.name_of(words + label)) if candidates.are_labels else {}
    recall = counts.found / len(truth.owners)
    return {"k": k, "precision_at_k": counts.precision, "recall_at_k": recall, "per_label": per_label}
