"""What each objective, loss and train mode means. Other code asks these records, and does not test their names."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

# The codes by which the sampler and the step know them. `sampler.cuh` and `losses.cuh` have the same.
STARSPACE, SUPERVISED, SKIPGRAM, CBOW = range(4)
HINGE, SAMPLED_SOFTMAX, NEGATIVE_SAMPLING, FULL_SOFTMAX, ONE_VS_ALL, HIERARCHICAL_SOFTMAX = range(6)
TO_TARGET, MASKED_SOFTMAX, TRIPLE_SOFTMAX = range(6, 9)


class Tool(enum.Enum):
    STARSPACE = "StarSpace"
    FASTTEXT = "fastText"


class Loss(NamedTuple):
    code: int
    cost_per_negative: float  # Where a pass over a row of the table costs 1.
    scores_every_output: bool = False  # Instead of sampled negatives.
    takes_every_label: bool = False  # As an answer, instead of one label that is drawn from the line.
    follows_paths: bool = False  # An answer stands for the nodes above it in a tree, and there are no negatives.
    has_margin: bool = False  # Only the negatives that score within -margin of the answer count.
    is_softmax: bool = False  # An output's probability depends on the scores of all the others.
    has_targets: bool = False  # An example's answer is a given vector, and there are no negatives.
    splits_histories: bool = False  # A part of a line is the input, and the rest are answers. Neither is a negative.
    has_operator: bool = False  # An example is a triple, whose relation acts on its head.

    @property
    def has_catalogue(self) -> bool:
        """Whether a wave is one batch, whose keys are all the labels, or drawn ones that stand for all."""
        return self.splits_histories or self.has_operator

    @property
    def is_sampled_softmax(self) -> bool:
        return self.is_softmax and not self.scores_every_output

    @property
    def sums_to_one(self) -> bool:
        """Whether the outputs share one distribution. Otherwise each has a probability of its own, or none."""
        return self.is_softmax or self.follows_paths


@dataclass(frozen=True, kw_only=True)
class Objective:
    code: int
    tool: Tool  # Whose flags, messages and model file its users know.
    losses: Mapping[str, Loss]  # Those that it can be trained with.

    # The symbols that have a vector only to be scored against, and from which negatives are drawn. Inputs are then
    # compared with outputs by dot, and with one another by cosine. With None, both sides are bags of the text.
    outputs: Literal["labels", "words"] | None
    starts_uniform: bool  # The initial weights are uniform within 1 / dim, instead of normal.
    averages_subwords: bool  # A word's vector is the mean of its rows, instead of their sum.
    caps_rows: bool  # At the length -norm.
    measures_steps: bool  # A row is damped by how far its updates really move scores, instead of by the rate.

    # Text is read as fastText reads it: a line ends in the word </s>, and the dictionary says what is a label.
    ends_lines: bool
    fewest_negatives: int  # That a tile shares, to stand in for those that fastText draws for each answer.
    cost_per_byte: int  # Of training on its text, roughly, where lines with labels cost 1.
    merges: tuple[int, int]  # How often ranks merge in a run, and the most times an epoch that this may come to.

    @property
    def is_fasttext(self) -> bool:
        return self.tool is Tool.FASTTEXT

    @property
    def is_classifier(self) -> bool:
        """Its labels have probabilities."""
        return self.outputs == "labels"

    @property
    def learns_words(self) -> bool:
        """Its examples are windows of sampled words, and it has no labels to predict."""
        return self.outputs == "words"


# No flag chooses these three.
DISTILLING = Loss(TO_TARGET, 0, has_targets=True)
OVER_CATALOGUE = Loss(MASKED_SOFTMAX, 0.3, is_softmax=True, splits_histories=True)
OVER_ENTITIES = Loss(TRIPLE_SOFTMAX, 0.3, is_softmax=True, has_operator=True)
_FULL_SOFTMAX = Loss(FULL_SOFTMAX, 0.3, scores_every_output=True, is_softmax=True)
_STARSPACE = Objective(
    code=STARSPACE,
    tool=Tool.STARSPACE,
    losses={
        "hinge": Loss(HINGE, 0.2, has_margin=True),
        "softmax": Loss(SAMPLED_SOFTMAX, 0.5, is_softmax=True),
        "fullSoftmax": _FULL_SOFTMAX,
    },
    outputs=None,
    starts_uniform=False,
    averages_subwords=False,
    caps_rows=True,
    measures_steps=False,
    ends_lines=False,
    fewest_negatives=1,
    cost_per_byte=1,
    merges=(128, 16),
)
GRAPH = replace(_STARSPACE, caps_rows=False)
_SUPERVISED = Objective(
    code=SUPERVISED,
    tool=Tool.FASTTEXT,
    losses={
        "ns": Loss(NEGATIVE_SAMPLING, 0.5),
        "softmax": _FULL_SOFTMAX,
        "ova": Loss(ONE_VS_ALL, 0.3, scores_every_output=True, takes_every_label=True),
        "hs": Loss(HIERARCHICAL_SOFTMAX, 0, follows_paths=True),
    },
    outputs="labels",
    starts_uniform=True,
    averages_subwords=True,
    caps_rows=False,
    measures_steps=True,
    ends_lines=True,
    fewest_negatives=16,
    cost_per_byte=1,
    merges=(512, 128),  # Its high rates need more.
)
_CBOW = replace(_SUPERVISED, code=CBOW, outputs="words", cost_per_byte=10, merges=(128, 16))
OBJECTIVES = {
    "starspace": _STARSPACE,
    "supervised": _SUPERVISED,
    "skipgram": replace(_CBOW, code=SKIPGRAM, fewest_negatives=32),
    "cbow": _CBOW,
}


class Needs(NamedTuple):
    """What a line must have to be an example."""

    words: bool  # A known word in its first bag.
    items: int  # So many labels, or in labelDoc documents.


class TrainMode(NamedTuple):
    """How each mode draws is known only to the sampler."""

    needs: Needs
    needs_in_words: str
    has_pairs: bool = True  # Otherwise it has only word examples, and no answers to test.
    picks_an_item: bool = True  # At random, as the answer or as the input.
    answers_with_one_item: bool = True
    has_fixed_input: bool = False  # A line's input does not depend on what is drawn.
    words_are_input: bool = False  # And every item is a true answer to them.


_AMONG_ITEMS = TrainMode(Needs(words=False, items=2), "two known labels")
TRAIN_MODES = (
    TrainMode(Needs(words=True, items=1), "a known word and a known label", has_fixed_input=True, words_are_input=True),
    _AMONG_ITEMS,
    _AMONG_ITEMS._replace(answers_with_one_item=False),
    _AMONG_ITEMS,
    _AMONG_ITEMS._replace(picks_an_item=False, has_fixed_input=True),
    TrainMode(Needs(words=True, items=0), "a known word", has_pairs=False, picks_an_item=False),
)
