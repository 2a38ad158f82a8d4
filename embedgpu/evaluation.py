"""Testing a model: the rank of each example's answer among the candidates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedgpu import atomic
from embedgpu.backends.base import Backend, Exclusions, Ranking
from embedgpu.backends.choice import on_best_device
from embedgpu.candidates import Candidates
from embedgpu.corpus import Bags, Corpus
from embedgpu.dictionary import BagSpeller
from embedgpu.errors import SettingsError
from embedgpu.model_data import ModelData
from embedgpu.ranking import Ranker, cpu_seconds
from embedgpu.sampling import one_pair_per_line
from embedgpu.settings import FilePath, Settings
from embedgpu.timing import phase


@dataclass(frozen=True)
class Metrics:
    """hit@k is the share of examples whose answer ranks k-th or better."""

    hit_at_1: float
    hit_at_10: float
    hit_at_20: float
    hit_at_50: float
    mean_rank: float
    examples: int


class Listing(NamedTuple):
    """What to write to a prediction file."""

    path: FilePath
    k: int
    exclude_lhs: bool


def require_testable(settings: Settings) -> None:
    if settings.train_mode == 5:
        raise SettingsError("Test is undefined in trainMode 5, which has no answers. Give another -trainMode.")


def input_items(corpus: Corpus, inputs: Bags) -> tuple[np.ndarray, Bags]:
    """The labels or documents that are part of each line's input, with the line that each is from."""
    lines = np.repeat(np.arange(corpus.lines), np.diff(corpus.line_starts))
    starts, (a, b, c, d) = corpus.bag_starts[:-1], inputs.spans[lines].T
    inside = ((a <= starts) & (starts < b)) | ((c <= starts) & (starts < d))
    inside[corpus.line_starts[:-1]] = False
    return lines[inside], Bags.of_corpus(corpus).take(inside)


def ranks_of(ranking: Ranking, seed: int) -> np.ndarray:
    """A seeded coin decides each tie."""
    return 1 + ranking.better.astype(np.int64) + np.random.default_rng(seed).binomial(ranking.tied, 0.5)


def evaluate(model: ModelData, corpus: Corpus, candidates: Candidates, listing: Listing | None = None) -> Metrics:
    inputs, answers = one_pair_per_line(corpus, model.settings.train_mode, model.settings.seed)
    ranks = rank_answers(model, corpus, inputs, answers, candidates, listing)
    hit_at_1, hit_at_10, hit_at_20, hit_at_50 = (float(np.mean(ranks <= k)) for k in (1, 10, 20, 50))
    return Metrics(hit_at_1, hit_at_10, hit_at_20, hit_at_50, float(ranks.mean()), len(ranks))


def rank_answers(
    model: ModelData, corpus: Corpus, inputs: Bags, answers: Bags, candidates: Candidates, listing: Listing | None
) -> np.ndarray:
    """Rank one given pair for each line. An answer does not compete with itself."""
    owners, keys = np.arange(corpus.lines), candidates.keys(answers)
    excluded = candidates.matching(corpus.lines, owners, keys)
    unlisted: Exclusions | None = None
    if listing and listing.exclude_lhs:
        lines, items = input_items(corpus, inputs)
        unlisted = candidates.matching(corpus.lines, np.append(owners, lines), np.append(keys, candidates.keys(items)))

    def rank(backend: Backend) -> tuple[Ranking, Ranking]:
        with phase("ranking"):
            ranker, k = Ranker(backend, model, candidates.bags), listing.k if listing else 0
            ranking = ranker.rank(inputs, answers, k, excluded)
            return ranking, ranker.rank(inputs, answers, k, unlisted) if unlisted else ranking

    seconds = cpu_seconds(model, corpus.lines, candidates.size, len(corpus.tokens) + len(candidates.bags.tokens))
    ranking, listed = on_best_device(model.settings, seconds, rank)
    if listing:
        with phase("writing predictions"):
            atomic.write_files({listing.path: _prediction_text(model, inputs, answers, candidates, listed, listing.k)})
    return ranks_of(ranking, model.settings.seed)


def _prediction_text(
    model: ModelData, inputs: Bags, answers: Bags, candidates: Candidates, ranking: Ranking, k: int
) -> Iterator[bytes]:
    speller = BagSpeller(model.dictionary)
    spell_candidate = speller.cached(candidates.bags)
    for example, answer_score in enumerate(ranking.answer_scores.tolist()):
        top = zip(ranking.top_scores[example].tolist(), ranking.top_ids[example].tolist(), strict=True)
        entries = [(score, b"--", spell_candidate(index)) for score, index in top if index >= 0]
        answer = speller.spell(answers, example)
        entries.insert(sum(score >= answer_score for score, _, _ in entries), (answer_score, b"++", answer))
        yield b"Example %d:\nLHS:\n%s\nRHS: \n%s\nPredictions: \n" % (example, speller.spell(inputs, example), answer)
        yield b"".join(b"(%s) [%g]\t%s\n" % (mark, score, text) for score, mark, text in entries[:k]) + b"\n"
