"""StarSpace's prediction file."""

from collections.abc import Iterable, Iterator

from embedgpu.backends.base import Ranking
from embedgpu.core.corpus import Bags
from embedgpu.core.dictionary import BagSpeller, Dictionary


def prediction_text(
    dictionary: Dictionary,
    inputs: Bags,
    answers: Bags,
    candidates: Bags,
    batches: Iterable[Ranking],
    k: int | None,
    first: int,
) -> Iterator[bytes]:
    """The text of one example at a time. They are numbered from `first`."""
    speller = BagSpeller(dictionary)
    spell_candidate = speller.cached(candidates)
    rows = (
        row
        for ranking in batches
        for row in zip(ranking.answer_scores.tolist(), ranking.top_scores, ranking.top_ids, strict=True)
    )
    for example, (answer_score, scores, ids) in enumerate(rows):
        top = zip(scores.tolist(), ids.tolist(), strict=True)
        entries = [(score, b"--", spell_candidate(index)) for score, index in top if index >= 0]
        answer = speller.spell(answers, example)
        entries.insert(sum(score >= answer_score for score, _, _ in entries), (answer_score, b"++", answer))
        head = b"Example %d:\nLHS:\n%s\nRHS: \n%s\nPredictions: \n" % (
            first + example,
            speller.spell(inputs, example),
            answer,
        )
        yield head + b"".join(b"(%s) [%g]\t%s\n" % (mark, score, text) for score, mark, text in entries[:k]) + b"\n"
