"""Testing a model: the rank of each example's answer among the candidates."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedgpu import atomic
from embedgpu.backends.base import Backend, Ranking
from embedgpu.backends.choice import on_best_device
from embedgpu.candidates import Candidates, Owned, fingerprints
from embedgpu.corpus import Bags, Corpus
from embedgpu.errors import SettingsError
from embedgpu.exclusions import Exclusions
from embedgpu.metrics import Metrics, hits_among, label_scores
from embedgpu.model_data import ModelData
from embedgpu.prediction_file import prediction_text
from embedgpu.probabilities import ranker_of
from embedgpu.ranking import cpu_seconds
from embedgpu.sampling import one_pair_per_line
from embedgpu.settings import FilePath, Settings
from embedgpu.timing import phase


class Request(NamedTuple):
    """What a test should do beyond ranking each answer."""

    k: int = 5
    prediction_file: FilePath | None = None
    exclude_lhs: bool = False  # From the listing only.
    exclude_input: bool = False  # From the ranks too.
    known: Sequence[Corpus] = ()  # True examples, whose answers do not compete for the same input.
    top_k_metrics: bool = False


def require_testable(settings: Settings, filtered: bool = False) -> None:
    if settings.is_unsupervised:
        raise SettingsError(f"A {settings.objective} model has no labels to test. Only supervised models have.")
    if settings.train_mode == 5:
        raise SettingsError("Test is undefined in trainMode 5, which has no answers. Give another -trainMode.")
    if filtered and settings.train_mode not in (0, 4):
        raise SettingsError(
            "Filtering by known answers needs a fixed input, as in trainMode 0 or 4. Try -excludeInput 1."
        )


def _items(corpus: Corpus, candidates: Candidates, within: Bags | None = None) -> Owned:
    """Each line's labels or documents, or those that are part of one side of its pair."""
    lines = np.repeat(np.arange(corpus.lines), np.diff(corpus.line_starts))
    chosen = np.ones(len(lines), bool)
    if within:
        starts, (a, b, c, d) = corpus.bag_starts[:-1], within.spans[lines].T
        chosen = ((a <= starts) & (starts < b)) | ((c <= starts) & (starts < d))
    chosen[corpus.line_starts[:-1]] = False
    return Owned(lines[chosen], candidates.keys(Bags.of_corpus(corpus).take(chosen)))


def _known_answers(inputs: Bags, known: Sequence[Corpus], mode: int, candidates: Candidates) -> Exclusions:
    """For each input, the answers that any of the corpora give to it."""
    prints, keys = [], []
    for corpus in known:
        left, right = one_pair_per_line(corpus, mode, 0)
        answers = _items(corpus, candidates, right if mode == 4 else None)
        prints.append(fingerprints(left)[answers.owners])
        keys.append(answers.keys)
    distinct, groups = np.unique(np.concatenate([fingerprints(inputs), *prints]), return_inverse=True)
    by_group = candidates.matching(len(distinct), Owned(groups[inputs.size :], np.concatenate(keys)))
    return by_group.of_queries(groups[: inputs.size])


def evaluate(model: ModelData, corpus: Corpus, candidates: Candidates, request: Request = Request()) -> Metrics:  # noqa: B008
    inputs, answers = one_pair_per_line(corpus, model.settings.train_mode, model.settings.seed)
    return evaluate_pairs(model, corpus, inputs, answers, candidates, request)[0]


def evaluate_pairs(
    model: ModelData, corpus: Corpus, inputs: Bags, answers: Bags, candidates: Candidates, request: Request
) -> tuple[Metrics, np.ndarray]:
    """The metrics and the ranks, for one given pair of each line. An answer does not compete with itself."""
    mode, lines = model.settings.train_mode, corpus.lines
    withheld = Exclusions.none(lines)
    if request.known:
        withheld = _known_answers(inputs, [corpus, *request.known], mode, candidates)
    if request.exclude_input:
        withheld = withheld.joined(candidates.matching(lines, _items(corpus, candidates, inputs)))
    # Each pass ranks once, with its own candidates left out.
    passes = {"ranks": withheld.joined(candidates.matching(lines, Owned(np.arange(lines), candidates.keys(answers))))}
    if request.prediction_file and request.exclude_lhs and not request.exclude_input:
        passes["listing"] = passes["ranks"].joined(candidates.matching(lines, _items(corpus, candidates, inputs)))
    if request.top_k_metrics:
        truth = _items(corpus, candidates, answers if mode else None).distinct()
        true_ids = candidates.matching(lines, truth)
        passes["top"] = withheld.without(true_ids)

    def rank(backend: Backend) -> dict[str, Ranking]:
        with phase("ranking"):
            ranker, listed = (
                ranker_of(backend, model, candidates.bags, candidates.are_labels, as_probabilities=False),
                request.k if request.prediction_file else 0,
            )
            return {
                name: ranker.rank(inputs, answers, request.k if name == "top" else listed, excluded)
                for name, excluded in passes.items()
            }

    seconds = len(passes) * cpu_seconds(model, lines, candidates.size, len(corpus.tokens) + len(candidates.bags.tokens))
    results = on_best_device(model.settings, seconds, rank)
    if request.prediction_file:
        with phase("writing predictions"):
            listing = results.get("listing", results["ranks"])
            text = prediction_text(model.dictionary, inputs, answers, candidates.bags, listing, request.k)
            atomic.write_files({request.prediction_file: text})
    coins = np.random.default_rng(model.settings.seed).binomial(results["ranks"].tied, 0.5)
    ranks = 1 + results["ranks"].better.astype(np.int64) + coins
    metrics = Metrics.of_ranks(ranks)
    if request.top_k_metrics:
        metrics = _with_top_k(
            metrics, model, candidates, results["top"].top_ids, true_ids, len(truth.owners), request.k
        )
    return metrics, ranks


def _with_top_k(
    metrics: Metrics,
    model: ModelData,
    candidates: Candidates,
    top_ids: np.ndarray,
    true_ids: Exclusions,
    answers: int,
    k: int,
) -> Metrics:
    """`answers` also counts the true answers that are not among the candidates."""
    if not (k and len(true_ids.ids)):
        return dataclasses.replace(metrics, k=k)
    hits = hits_among(top_ids, true_ids, candidates.size)
    # A document that stands twice among the candidates is still one answer.
    found = Owned(np.nonzero(hits)[0], candidates.own_keys[top_ids[hits]]).distinct()
    words = model.dictionary.word_count
    per_label = (
        label_scores(top_ids, hits, true_ids, lambda label: model.name_of(words + label))
        if candidates.are_labels
        else {}
    )
    precision, recall = float(hits.sum() / max(1, (top_ids >= 0).sum())), len(found.owners) / answers
    return dataclasses.replace(metrics, k=k, precision_at_k=precision, recall_at_k=recall, per_label=per_label)
