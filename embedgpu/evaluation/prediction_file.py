"""StarSpace's prediction file."""

from typing import IO

from embedgpu.backends.base import Ranking
from embedgpu.core.corpus import Bags
from embedgpu.core.dictionary import BagSpeller, Dictionary


class PredictionFile:
    def __init__(self, file: IO[bytes], dictionary: Dictionary, candidates: Bags, k: int) -> None:
        self._file = file
        self._most_listed = None if k < 0 else k
        self._speller = BagSpeller(dictionary)
        self._spell_candidate = self._speller.cached(candidates)
        self._examples = 0

    def write(self, inputs: Bags, answers: Bags, ranking: Ranking) -> None:
        """Add some examples. Each answer goes into its listing at the place that its score gives it."""
        for row, answer_score in enumerate(ranking.answer_scores.tolist()):
            text, answer = self._speller.spell(inputs, row), self._speller.spell(answers, row)
            top = zip(ranking.top_scores[row].tolist(), ranking.top_ids[row].tolist(), strict=True)
            entries = [(b"--", score, self._spell_candidate(index)) for score, index in top if index >= 0]
            entries.insert(sum(score >= answer_score for _, score, _ in entries), (b"++", answer_score, answer))
            head = b"Example %d:\nLHS:\n%s\nRHS: \n%s\nPredictions: \n" % (self._examples, text, answer)
            listing = b"".join(b"(%s) [%g]\t%s\n" % entry for entry in entries[: self._most_listed])
            self._file.write(head + listing + b"\n")
            self._examples += 1
