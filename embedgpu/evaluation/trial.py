"""A test that is under way: ranking its answers and listing its best candidates, one part at a time."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import IO, NamedTuple, TypeVar

import numpy as np

from embedgpu.backends.base import Backend, Ranking
from embedgpu.backends.choice import Backends
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.exclusions import Mask, Owned
from embedgpu.core.model_data import ModelData
from embedgpu.core.texts import KNOWN
from embedgpu.evaluation.holdout import Holdout
from embedgpu.evaluation.metrics import Label, LabelScores, Metrics, RankSums, TopCounts
from embedgpu.evaluation.prediction_file import prediction_text
from embedgpu.evaluation.unknowns import Examples, Pairs, unknown_items
from embedgpu.planning.sampling import one_pair_per_line
from embedgpu.prediction.candidates import Candidates, fingerprints, items_within
from embedgpu.prediction.encoder import DeviceEncoder, contents_of
from embedgpu.prediction.probabilities import ranker_of
from embedgpu.prediction.ranking import Ranker, cpu_seconds
from embedgpu.system.paths import FilePath
from embedgpu.system.timing import phase

R = TypeVar("R")


class Request(NamedTuple):
    """What a test should do beyond ranking each answer."""

    k: int = 5
    prediction_file: FilePath | None = None
    exclude_lhs: bool = False  # From the listing only.
    exclude_input: bool = False  # From the ranks too.
    known: Sequence[Corpus] = ()  # True examples, whose answers do not compete for the same input.
    top_k_metrics: bool = False
    threshold: float = -np.inf  # For those.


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

    ranks: Mask
    listing: Mask  # The same object as `ranks` if one pass gives both.

    @classmethod
    def of(cls, pairs: Pairs, filtered: Mask, candidates: Candidates, request: Request) -> "_Passes":
        corpus, inputs, answers = pairs
        own_answers = Owned(np.arange(corpus.lines), candidates.keys(answers))

        def also_without(owned: Owned) -> Mask:
            return filtered._replace(own=candidates.kinds.lists(corpus.lines, owned))

        if request.exclude_input:
            ranks = also_without(own_answers.joined(candidates.items(corpus, inputs)))
            return cls(ranks, ranks)
        ranks = listing = also_without(own_answers)
        if request.exclude_lhs and request.prediction_file:
            listing = also_without(own_answers.joined(candidates.items(corpus, inputs)))
        return cls(ranks, listing)


class Trial:
    """The sums of one test. An answer does not compete with itself."""

    def __init__(self, model: ModelData, candidates: Candidates, request: Request, file: IO[bytes] | None) -> None:
        self._model, self._candidates, self._request, self._file = model, candidates, request, file
        self._backends = Backends(model.settings, announce=True)
        self._rankers: dict[str, Ranker] = {}
        self._cpu_seconds = cpu_seconds(model, 0, 0, len(candidates.bags.tokens))
        self._ranks = RankSums(candidates.size, model.settings.seed)
        self.as_starspace = RankSums(candidates.size, model.settings.seed)
        self._top: TopCounts | None = None
        self._unknown_support: Counter[Label] = Counter()
        self._written = 0  # Examples. The CPU may take over from a failing GPU, and a pipe cannot take them back.

    def add(self, corpus: Corpus, inputs: Bags, answers: Bags) -> np.ndarray:
        """Take one given pair of each line for StarSpace's metrics and the prediction file, and return their ranks."""
        return self.as_starspace.add(*self._compare(Pairs(corpus, inputs, answers), corpus, self._file))

    def add_as_starspace(self, corpus: Corpus) -> None:
        settings = self._model.settings
        if corpus.lines:
            self.add(corpus, *one_pair_per_line(corpus, settings.train_mode, settings.seed, self.as_starspace.examples))

    def add_examples(self, examples: Examples) -> None:
        """Each line's answer is drawn from all its items. If it or the input is unknown, it is missed."""
        settings = self._model.settings
        if settings.learns_from_no_label and self._request.k and self._request.threshold > -np.inf:
            self._add_negatives(examples.negatives(settings))
        corpus = examples.with_answers(settings)
        if not corpus.lines:
            return
        drawn = Pairs(corpus, *one_pair_per_line(corpus, settings.train_mode, settings.seed, self._ranks.examples))
        pairs = drawn.without_unknown()
        has_input = contents_of(pairs.inputs, self._model) == KNOWN
        is_ranked = has_input & (np.diff(pairs.answers.spans)[:, ::2].sum(axis=1) > 0)
        true = examples.as_peers_read(settings) if self._request.known else None
        if is_ranked.any():
            self._ranks.add(*self._compare(pairs.only(is_ranked), true, None))
        self._ranks.add_missed(int((~is_ranked).sum()))
        if self._request.top_k_metrics and self._request.k:
            unknown = self._unknown_answers(drawn, examples.unknown_labels)
            for chosen, is_listed in ((has_input, True), (~has_input, False)):
                if chosen.any():
                    self._add_top(pairs.only(chosen), unknown[chosen], true, is_listed=is_listed)

    def _add_negatives(self, corpus: Corpus) -> None:
        """Lines without a label have nothing to rank or recall. What reaches the threshold in them lowers precision."""
        sides = (Bags.of_corpus(corpus).take(corpus.line_starts[:-1] + place) for place in (0, 1))
        pairs = Pairs(corpus, *sides)
        has_input = contents_of(pairs.inputs, self._model) == KNOWN
        if has_input.any():
            pairs, nothing = pairs.only(has_input), np.empty(0, np.int64)
            sizes, withheld = np.zeros(pairs.corpus.lines, np.int64), self._filtered(pairs.inputs, None)
            top = self._listed_counts(pairs, Owned(nothing, nothing), sizes, withheld)
            self._top = top._replace(examples=0).plus(self._top)

    def add_held_out(self, holdout: Holdout) -> None:
        pairs, sizes = Pairs(holdout.corpus, holdout.inputs, holdout.answers), holdout.sizes
        truth = self._candidates.items(holdout.corpus, holdout.truths).distinct()
        better, tied = self._compare(pairs, None, self._file)
        # The answer was drawn from the known items. A draw from all of them may find an unknown one.
        draws = np.random.default_rng([self._model.settings.seed, 1]).integers(sizes)
        is_known = draws < np.bincount(truth.owners, minlength=len(sizes))
        self._ranks.add(better[is_known], tied[is_known])
        self._ranks.add_missed(int((~is_known).sum()) + len(holdout.lost))
        if self._request.k:
            # A recommender cannot know that an item of the history will come again, so no answer is spared.
            top = self._listed_counts(pairs, truth, sizes, self._top_k_exclusions(pairs, None))
            self._top = top.plus(self._unlisted_counts(None, holdout.lost))

    def _on_device(self, pairs: Pairs, passes: int, work: Callable[[Ranker], R]) -> R:
        corpus, candidates = pairs.corpus, self._candidates

        @phase("ranking")
        def run(backend: Backend) -> R:
            if backend.name not in self._rankers:
                encoder = DeviceEncoder(backend, self._model)
                self._rankers[backend.name] = ranker_of(encoder, candidates.bags, candidates.are_labels)
            return work(self._rankers[backend.name])

        self._cpu_seconds += passes * cpu_seconds(self._model, corpus.lines, candidates.size, len(corpus.tokens))
        return self._backends.run(None, self._cpu_seconds, run)

    def _filtered(self, inputs: Bags, true: Corpus | None) -> Mask:
        """The answers that the request's examples, and the test's own `true` ones, give to the same inputs."""
        groups, known = np.zeros(inputs.size, np.int64), None
        if self._request.known and true:
            corpora = [true, *self._request.known]
            groups, known = _known_answers(inputs, corpora, self._model.settings, self._candidates)
        return self._candidates.kinds.withheld(groups, known)

    def _compare(self, pairs: Pairs, true: Corpus | None, file: IO[bytes] | None) -> tuple[np.ndarray, np.ndarray]:
        """How many candidates beat each answer, and how many tie with it. The listings go to `file`."""
        passes = _Passes.of(pairs, self._filtered(pairs.inputs, true), self._candidates, self._request)
        better, tied = np.zeros((2, pairs.corpus.lines), np.int64)
        first = self._written

        def batches(ranker: Ranker, listed: int, withheld: Mask) -> Iterator[Ranking]:
            """Listings are written as they come, so the ranks are noted in passing."""
            listing = ranker.test_listing(listed)
            for part, (ranking, _) in ranker.batches(pairs.inputs, listing, pairs.answers, withheld):
                if withheld is passes.ranks:
                    better[part], tied[part] = ranking.better, ranking.tied
                yield ranking

        def rank(ranker: Ranker) -> None:
            if not file or passes.listing is not passes.ranks:
                deque(batches(ranker, 0, passes.ranks), maxlen=0)
            if file:
                self._write(file, pairs, batches(ranker, self._request.k, passes.listing), first)

        self._on_device(pairs, 2 if file and passes.listing is not passes.ranks else 1, rank)
        return better, tied

    def _write(self, file: IO[bytes], pairs: Pairs, listings: Iterator[Ranking], first: int) -> None:
        k = None if self._request.k < 0 else self._request.k
        dictionary, candidates = self._model.dictionary, self._candidates.bags
        texts = prediction_text(dictionary, pairs.inputs, pairs.answers, candidates, listings, k, first)
        for text in itertools.islice(texts, self._written - first, None):
            file.write(text)
            self._written += 1

    def _true_side(self, pairs: Pairs) -> Bags | None:
        """Where words are the input, all the items of a line are true answers, and not only the drawn one."""
        return None if self._model.settings.mode.words_are_input else pairs.answers

    def _unknown_answers(self, drawn: Pairs, labels: Sequence[Label]) -> np.ndarray:
        """How many true answers of each line the model does not know. It also notes them for the labels' scores."""
        chosen = items_within(drawn.corpus, self._true_side(drawn)) & unknown_items(drawn.corpus)
        unknown = self._candidates.owned(drawn.corpus, chosen).distinct()
        if self._candidates.are_labels:
            self._unknown_support.update(labels[-1 - token] for token in unknown.keys.tolist())
        return np.bincount(unknown.owners, minlength=drawn.corpus.lines)

    def _top_k_exclusions(self, pairs: Pairs, true: Corpus | None) -> Mask:
        withheld, candidates = self._filtered(pairs.inputs, true), self._candidates
        if not self._request.exclude_input:
            return withheld
        own_items = candidates.items(pairs.corpus, pairs.inputs)
        return withheld._replace(own=candidates.kinds.lists(pairs.corpus.lines, own_items))

    def _add_top(self, pairs: Pairs, unknown: np.ndarray, true: Corpus | None, is_listed: bool) -> None:
        """`unknown` counts each line's further true answers."""
        candidates, lines = self._candidates, pairs.corpus.lines
        with_repeats = candidates.items(pairs.corpus, self._true_side(pairs))
        truth = with_repeats.distinct()
        sizes = np.bincount(truth.owners, minlength=lines) + unknown
        if is_listed:
            withheld = self._top_k_exclusions(pairs, true)._replace(spared=candidates.kinds.lists(lines, truth))
            top = self._listed_counts(pairs, truth, sizes, withheld)
        else:
            top = self._unlisted_counts(truth, sizes)
        if self._model.settings.traits.is_classifier:  # As in fastText, a label counts as often as its line has it.
            support = np.bincount(with_repeats.keys - self._model.dictionary.word_count, minlength=candidates.size)
            top = top._replace(support=support, answers=len(with_repeats.keys) + int(unknown.sum()))
        self._top = top.plus(self._top)

    @property
    def _k(self) -> int:
        return self._request.k if self._request.k > 0 else self._candidates.size

    def _listed_counts(self, pairs: Pairs, truth: Owned, sizes: np.ndarray, withheld: Mask) -> TopCounts:
        kinds, threshold = self._candidates.kinds, self._request.threshold
        excluded = withheld if len(withheld.shared.items) or len(withheld.own.items) else None

        def count(ranker: Ranker) -> TopCounts:
            listing = ranker.test_listing(self._k) if threshold == -np.inf else ranker.listing(self._k, threshold)
            batches = ranker.batches(pairs.inputs, listing, None, excluded)
            listings = ((part, found.ranking.top_ids) for part, found in batches)
            return TopCounts.of(kinds.of_candidate, kinds.lists(len(sizes), truth), sizes, listings, self._k)

        return self._on_device(pairs, 1, count)

    def _unlisted_counts(self, truth: Owned | None, sizes: np.ndarray) -> TopCounts:
        """For examples that get no listing. Its k places are wrong, unless a threshold allows it to be short."""
        kinds = self._candidates.kinds
        places = min(self._k, self._candidates.size) if self._request.threshold == -np.inf else 0
        top = TopCounts.of(kinds.of_candidate, kinds.lists(len(sizes), truth), sizes, [], self._k)
        return top._replace(unfilled=places * len(sizes))

    def metrics(self) -> Metrics:
        metrics, top, model = self._ranks.metrics(), self._top, self._model
        metrics = replace(metrics, k=self._request.k) if self._request.top_k_metrics else metrics
        if not (top and (top.support.any() or self._unknown_support)):
            return metrics
        if self._candidates.are_labels:
            words = model.dictionary.word_count
            unknown = {label: LabelScores(0.0, 0.0, 0.0, count) for label, count in self._unknown_support.items()}
            metrics = replace(metrics, per_label=top.label_scores(lambda label: model.name_of(words + label)) | unknown)
        mean_recall, ndcg = (top.sums / top.examples).tolist()
        metrics = replace(metrics, precision_at_k=top.precision, recall_at_k=top.found / top.answers)
        return replace(metrics, mean_recall_at_k=mean_recall, ndcg_at_k=ndcg)
