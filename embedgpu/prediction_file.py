"""StarSpace's prediction file."""

from collections.abc import Iterator

from embedgpu.backends.base import Ranking
from embedgpu.corpus import Bags
from embedgpu.dictionary import BagSpeller, Dictionary


def prediction_text(
    dictionary: Dictionary, inputs: Bags, answers: Bags, candidates: Bags, ranking: Ranking, k: int
) -> Iterator[bytes]:
    speller = BagSpeller(dictionary)
    spell_candidate = speller.cached(candidates)
    for example, answer_score in enumerate(ranking.answer_scores.tolist()):
        top = zip(ranking.top_scores[example].tolist(), ranking.top_ids[example].tolist(), strict=True)
        entries = [(score, b"--", spell_candidate(index)) for score, index in top if index >= 0]
        answer = speller.spell(answers, example)
        entries.insert(sum(score >= answer_score for score, _, _ in entries), (answer_score, b"++", answer))
        yield b"Example %d:\nLHS:\n%s\nRHS: \n%s\nPredictions: \n" % (example, speller.spell(inputs, example), answer)
        yield b"".join(b"(%s) [%g]\t%s\n" % (mark, score, text) for score, mark, text in entries[:k]) + b"\n"
