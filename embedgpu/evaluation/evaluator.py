"""A test that is under way. It ranks one part at a time, and each rule chooses what goes into its tally."""

import enum
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

import numpy as np

from embedgpu.backends.base import Ranking
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.encoder import KNOWN
from embedgpu.core.exclusions import Mask, Owned
from embedgpu.core.lists import Lists, offsets_of
from embedgpu.core.model_data import ModelData
from embedgpu.evaluation.decisions import Decisions, TrueLabels
from embedgpu.evaluation.holdout import Holdout
from embedgpu.evaluation.prediction_file import PredictionFile
from embedgpu.evaluation.tally import Tally, Truth
from embedgpu.evaluation.thresholds import LEAST_PROBABILITY, MOST_LABELS
from embedgpu.evaluation.unknowns import Pairs, TestLines, unknown_items
from embedgpu.planning.sampling import one_pair_per_line
from embedgpu.prediction.calibrated import ProbabilityRanker, has_probabilities, labels_texts
from embedgpu.prediction.candidates import Candidates, fingerprints, items_within
from embedgpu.prediction.encoder import DeviceEncoder, contents_of
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.probabilities import ranker_of
from embedgpu.prediction.ranking import Ranker, cpu_seconds
from embedgpu.system.paths import FilePath
from embedgpu.system.timing import phase

NO_THRESHOLD = -np.inf
TestPart = TestLines | Holdout | Corpus  # A corpus has lost what the model does not know, and serves only the peers.


class Rule(enum.Enum):
    OWN = enum.auto()  # Ranks and listings. What the model cannot answer counts as missed.
    STARSPACE = enum.auto()  # Ranks. What the model does not know vanishes.
    FASTTEXT = enum.auto()  # Listings, unfiltered. Unknown labels vanish, and an unknown text gets the usual ones.


class Conditions(NamedTuple):
    k: int = 5  # The length of a listing: -1 for all candidates, and 0 for no listing.
    threshold: float = NO_THRESHOLD  # The least score of a listing that is tallied.
    prediction_file: FilePath | None = None  # It has the examples that StarSpace would test.
    exclude_lhs: bool = False  # Leave the input's own items out of the prediction file.
    exclude_input: bool = False  # And out of the ranks and listings too.
    keeps_outcomes: bool = False  # For a curve of precision and recall.
    judges_classifier: bool = False  # Our own rule also tallies `Decisions`, if the model is one.
    by_probability: bool = False  # Our own rule's listings and threshold are those of `predict_proba`.


class Evaluator:
    """An answer does not compete with itself, nor with what `known` and its own part give to the same input."""

    def __init__(
        self, predictor: Predictor, model: ModelData, candidates: Candidates, rules: Sequence[Rule],
        conditions: Conditions, known: Sequence[Corpus] = (), file: IO[bytes] | None = None,
    ) -> None:  # fmt: skip
        """`model` is the predictor's, with the test's settings. `file` is the open prediction file."""
        self._predictor, self._model, self._candidates = predictor, model, candidates
        self._rules, self._conditions, self._known = rules, conditions, known
        self._file = PredictionFile(file, model.dictionary, candidates.bags, conditions.k) if file else None
        self._rankers: dict[tuple[DeviceEncoder, bool], Ranker] = {}
        self._cpu_seconds = cpu_seconds(model, 0, 0, len(candidates.bags.tokens))
        self.tallies = {
            rule: Tally(model, candidates, conditions.k, keeps_outcomes=conditions.keeps_outcomes) for rule in Rule
        }
        if conditions.judges_classifier and conditions.k and candidates.are_labels and labels_texts(model):
            self.tallies[Rule.OWN].decisions = Decisions(model, has_threshold=conditions.threshold != NO_THRESHOLD)

    def add(self, part: TestPart) -> None:
        if isinstance(part, Holdout):
            self._add_histories(part)
        elif isinstance(part, Corpus):
            self._add_as_peers(part)
        else:
            if Rule.OWN in self._rules:
                self._add_as_own(part)
            if self._file or set(self._rules) != {Rule.OWN}:
                self._add_as_peers(part.as_peers_read(self._model.settings))
            if Rule.FASTTEXT in self._rules and self._conditions.keeps_outcomes:
                # Along a curve, a threshold lets a line go without a label.
                self._add_as_fasttext(part.negatives(self._model.settings))

    def _add_as_peers(self, corpus: Corpus) -> None:
        if corpus.lines and (Rule.STARSPACE in self._rules or self._file):
            self.add_as_starspace(self._drawn(corpus, Rule.STARSPACE))
        if Rule.FASTTEXT in self._rules:
            self._add_as_fasttext(corpus)

    def add_as_starspace(self, pairs: Pairs) -> np.ndarray:
        """Take given pairs, and return their ranks."""
        return self.tallies[Rule.STARSPACE].add_ranks(*self._compare(pairs, pairs.corpus, self._file))

    def _add_as_fasttext(self, corpus: Corpus) -> None:
        tally, threshold = self.tallies[Rule.FASTTEXT], self._conditions.threshold
        truth = self._truth(corpus, corpus.are_items & (np.diff(corpus.bag_starts) > 0))
        tally.add_truth(truth)
        self._list(tally, Bags.texts_of(corpus), truth, 0.0 if threshold == NO_THRESHOLD else threshold)

    def _add_as_own(self, lines: TestLines) -> None:
        """Each line's answer is drawn from all its items. If it or the input is unknown, it is missed."""
        settings, conditions, tally = self._model.settings, self._conditions, self.tallies[Rule.OWN]
        if settings.learns_from_no_label and conditions.k:
            self._add_negatives(lines)
        corpus = lines.with_answers(settings)
        if not corpus.lines:
            return
        drawn = self._drawn(corpus, Rule.OWN)
        pairs = drawn.without_unknown()
        tested = lines.as_peers_read(settings) if self._known else None
        has_input = contents_of(pairs.inputs, self._model) == KNOWN
        is_ranked = has_input & (np.diff(pairs.answers.spans)[:, ::2].sum(axis=1) > 0)
        if is_ranked.any():
            tally.add_ranks(*self._compare(pairs.only(is_ranked), tested, file=None))
        tally.add_missed_ranks(int((~is_ranked).sum()))
        if not conditions.k:
            return
        unknown = self._candidates.owned(corpus, self._are_answers(drawn) & unknown_items(corpus)).distinct()
        if self._candidates.are_labels:
            tally.unknown_labels.update(lines.unknown_labels[-1 - token] for token in unknown.keys.tolist())
        truth = self._truth(pairs.corpus, self._are_answers(pairs))
        truth = truth._replace(sizes=truth.sizes + np.bincount(unknown.owners, minlength=corpus.lines))
        mask = self._mask(pairs, tested, of_answer=False, of_input=conditions.exclude_input)
        tally.add_truth(truth)
        labels = self._true_labels(corpus, lines) if tally.decisions else None
        self._list(
            tally, pairs.inputs, truth, conditions.threshold, mask._replace(spared=truth.kinds), ~has_input, labels
        )
        self._add_unanswered(int((~has_input).sum()))
        if tally.decisions and labels:
            tally.decisions.add_truth(labels)
            self._add_probabilities(tally.decisions, pairs.inputs, labels, ~has_input)

    def _add_negatives(self, lines: TestLines) -> None:
        """Lines without a label have nothing to rank or recall. What reaches a threshold lowers precision."""
        tally, negatives = self.tallies[Rule.OWN], lines.negatives(self._model.settings)
        if not negatives.lines:
            return
        texts, nothing = Bags.texts_of(negatives), self._truth(negatives, np.zeros_like(negatives.are_items))
        is_blank, labels = contents_of(texts, self._model) != KNOWN, TrueLabels(nothing.kinds, lines.unknown_labels)
        if self._conditions.threshold != NO_THRESHOLD:
            self._list(tally, texts, nothing, self._conditions.threshold, None, is_blank, labels)
        if tally.decisions:
            self._add_probabilities(tally.decisions, texts, labels, is_blank)

    def _true_labels(self, corpus: Corpus, lines: TestLines) -> TrueLabels:
        """`corpus` is the part of `lines` that has answers."""
        owners, tokens = self._candidates.owned(corpus, corpus.are_items).distinct()
        order, dictionary = np.argsort(owners, kind="stable"), self._model.dictionary
        labels = np.where(tokens >= 0, tokens - dictionary.word_count, dictionary.label_count - 1 - tokens)
        starts = offsets_of(np.bincount(owners, minlength=corpus.lines))
        return TrueLabels(Lists(starts, labels[order]), lines.unknown_labels)

    def _add_probabilities(self, decisions: Decisions, texts: Bags, labels: TrueLabels, is_blank: np.ndarray) -> None:
        """The labels that `classify` could give, whatever the test's own k, threshold and filter."""

        def note(part: slice, ranking: Ranking) -> None:
            ids = np.where(is_blank[part, None], -1, ranking.top_ids)
            decisions.add_probabilities(labels, part, ids, ranking.top_scores)

        model = self._model
        if has_probabilities(model):
            # A tree's own listing follows only the likely branches, and is within 0.0002 of the exact probabilities.
            is_plain_tree = model.settings.loss_traits.follows_paths and not model.calibration
            self._rank([note], texts, None, None, MOST_LABELS, LEAST_PROBABILITY, by_probability=not is_plain_tree)

    def _add_histories(self, holdout: Holdout) -> None:
        tally, pairs = self.tallies[Rule.OWN], Pairs(holdout.corpus, holdout.inputs, holdout.answers)
        known = self._truth(holdout.corpus, items_within(holdout.corpus, holdout.truths))
        better, tied = self._compare(pairs, None, self._file, is_history=True)
        # The answer was drawn from the known items. A draw from all of them may find an unknown one.
        is_known = np.random.default_rng([self._model.settings.seed, 1]).integers(holdout.sizes) < known.sizes
        tally.add_ranks(better[is_known], tied[is_known])
        tally.add_missed_ranks(int((~is_known).sum()) + len(holdout.lost))
        if self._conditions.k:
            truth = known._replace(sizes=holdout.sizes)
            tally.add_truth(truth)
            # A recommender cannot know that an item of the history will come again, so no answer is spared.
            mask = self._mask(pairs, None, of_answer=False, of_input=True)
            self._list(tally, pairs.inputs, truth, self._conditions.threshold, mask)
            tally.add_truth(Truth(self._candidates.kinds.lists(len(holdout.lost), None), holdout.lost))
            self._add_unanswered(len(holdout.lost))

    def _add_unanswered(self, examples: int) -> None:
        if self._conditions.threshold == NO_THRESHOLD:  # A threshold allows a listing to be short.
            self.tallies[Rule.OWN].add_missed_listings(examples)

    def _drawn(self, corpus: Corpus, rule: Rule) -> Pairs:
        settings, first = self._model.settings, self.tallies[rule].ranked_examples
        return Pairs(corpus, *one_pair_per_line(corpus, settings.train_mode, settings.seed, first))

    def _are_answers(self, pairs: Pairs) -> np.ndarray:
        """For each bag. Where words are the input, all the items of a line are answers, and not only the drawn one."""
        return items_within(pairs.corpus, None if self._model.settings.mode.words_are_input else pairs.answers)

    def _truth(self, corpus: Corpus, are_answers: np.ndarray) -> Truth:
        answers = self._candidates.owned(corpus, are_answers)
        sizes = np.bincount(answers.distinct().owners, minlength=corpus.lines)
        if not self._model.settings.traits.is_classifier:
            return Truth(self._candidates.kinds.lists(corpus.lines, answers), sizes)
        # As in fastText, a label counts as often as its line has it.
        starts = offsets_of(np.bincount(answers.owners, minlength=corpus.lines))
        labels = (answers.keys - self._model.dictionary.word_count).astype(np.int32)
        return Truth(Lists(starts, labels), sizes, repeats=len(labels) - int(sizes.sum()))

    def _known_answers(self, inputs: Bags, tested: Corpus) -> tuple[np.ndarray, Owned]:
        """A number for each input, which equal inputs share, and the answers that true examples give to each."""
        distinct, groups = np.unique(fingerprints(inputs), return_inverse=True)
        owners, keys = [], []
        for corpus in (tested, *self._known):
            pairs = Pairs(corpus, *one_pair_per_line(corpus, self._model.settings.train_mode, seed=0))
            answers, prints = self._candidates.owned(corpus, self._are_answers(pairs)), fingerprints(pairs.inputs)
            group_of_line = np.searchsorted(distinct, prints).clip(max=len(distinct) - 1)
            is_asked = (distinct[group_of_line] == prints)[answers.owners]
            owners.append(group_of_line[answers.owners[is_asked]])
            keys.append(answers.keys[is_asked])
        return groups, Owned(np.concatenate(owners), np.concatenate(keys))

    def _mask(self, pairs: Pairs, tested: Corpus | None, *, of_answer: bool, of_input: bool) -> Mask:
        """The known answers to each pair's input, and if asked for, its own answer and the items of its input."""
        corpus, inputs, answers = pairs
        groups, known = np.zeros(corpus.lines, np.int64), None
        if self._known and tested:
            groups, known = self._known_answers(inputs, tested)
        own = Owned(np.arange(corpus.lines), self._candidates.keys(answers)) if of_answer else None
        if of_input:
            items = self._candidates.items(corpus, inputs)
            own = own.joined(items) if own else items
        return self._candidates.kinds.withheld(groups, known, own)

    def _compare(
        self, pairs: Pairs, tested: Corpus | None, file: PredictionFile | None, is_history: bool = False
    ) -> np.ndarray:
        """Two rows: how many candidates beat each answer, and how many tie with it. The listings go to `file`."""
        (corpus, inputs, answers), conditions = pairs, self._conditions
        counts = np.zeros((2, corpus.lines), np.int64)

        def note(part: slice, ranking: Ranking) -> None:
            counts[:, part] = ranking.better, ranking.tied

        def write(part: slice, ranking: Ranking) -> None:
            assert file
            file.write(inputs.take(part), answers.take(part), ranking)

        excludes_input = conditions.exclude_input or is_history
        mask = self._mask(pairs, tested, of_answer=True, of_input=excludes_input)
        if not file:
            self._rank([note], inputs, answers, mask, k=0)
        elif conditions.exclude_lhs and not excludes_input:
            self._rank([note], inputs, answers, mask, k=0)
            self._rank([write], inputs, answers, self._mask(pairs, tested, of_answer=True, of_input=True), conditions.k)
        else:
            self._rank([note, write], inputs, answers, mask, conditions.k)
        return counts

    def _list(
        self, tally: Tally, inputs: Bags, truth: Truth, threshold: float, mask: Mask | None = None,
        is_blank: np.ndarray | None = None, labels: TrueLabels | None = None,
    ) -> None:  # fmt: skip
        """Tally each input's best candidates, or none where it `is_blank`. Its decisions need the `labels`."""

        def count(part: slice, ranking: Ranking) -> None:
            ids = ranking.top_ids if is_blank is None else np.where(is_blank[part, None], -1, ranking.top_ids)
            tally.add_listings(truth, part, ids, ranking.top_scores)
            if tally.decisions and labels:
                tally.decisions.add_listings(labels, part, ids)

        if mask and not (len(mask.shared.items) or len(mask.own.items)):
            mask = None
        if inputs.size:
            by_probability = self._conditions.by_probability and tally is self.tallies[Rule.OWN]
            self._rank([count], inputs, None, mask, self._conditions.k, threshold, by_probability=by_probability)

    def _ranker(self, encoder: DeviceEncoder, by_probability: bool) -> Ranker:
        key, candidates = (encoder, by_probability), self._candidates
        if key not in self._rankers:
            if by_probability:
                self._rankers[key] = ProbabilityRanker(encoder, candidates.bags, self._predictor.calibration)
            else:
                self._rankers[key] = ranker_of(encoder, candidates.bags, candidates.are_labels)
        return self._rankers[key]

    @phase("ranking")
    def _rank(
        self, takers: list[Callable[[slice, Ranking], None]], inputs: Bags, answers: Bags | None, mask: Mask | None,
        k: int, threshold: float = NO_THRESHOLD, *, by_probability: bool = False,
    ) -> None:  # fmt: skip
        """Give each batch to the takers once, even if the CPU starts again in the place of a failing GPU."""
        candidates, taken = self._candidates, 0

        def work(encoder: DeviceEncoder) -> None:
            nonlocal taken
            ranker = self._ranker(encoder, by_probability)
            listing = ranker.test_listing(k) if threshold == NO_THRESHOLD else ranker.listing(k, threshold)
            for part, found in ranker.batches(inputs, listing, answers, mask):
                if part.start >= taken:  # Every device has the same batches.
                    for take in takers:
                        take(part, found.ranking)
                    taken = part.stop

        self._cpu_seconds += cpu_seconds(self._model, inputs.size, candidates.size, len(inputs.tokens))
        self._predictor.run(self._model.settings.device, self._cpu_seconds, work)
