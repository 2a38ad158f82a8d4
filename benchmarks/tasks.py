"""The quality tasks. A task holds when the median of three seeds reaches its floor."""

from pathlib import Path
from typing import Any, NamedTuple

from embedgpu.cli import flags


class Task(NamedTuple):
    name: str
    folder: str
    metric: str
    floor: float
    flags: str
    basedoc: str | None = None

    def train_file(self, data: Path) -> Path:
        return data / self.folder / "train.txt"

    @property
    def settings(self) -> dict[str, Any]:
        return flags.parse(self.flags.split()).given


# fmt: off
TASKS = {task.name: task for task in (
    Task("ag_news", "ag_news_subset", "hit@1", 0.882,
         "-initRandSd 0.01 -adagrad false -lr 0.01 -epoch 5 -dim 10 -negSearchLimit 5 -similarity dot"),
    Task("ag_news_defaults", "ag_news_subset", "hit@1", 0.868,
         "-epoch 5"),
    Task("cooking", "cooking", "hit@10", 0.598,
         "-lr 0.05 -epoch 25"),
    Task("clinc_softmax", "clinc150", "hit@1", 0.862,
         "-loss softmax -similarity dot -lr 0.1 -epoch 20 -norm 10"),
    Task("digits", "digits", "hit@1", 0.945,
         "-useWeight true -initRandSd 0.1 -adagrad false -lr 0.01 -epoch 50 -dim 100 -negSearchLimit 5 "
         "-similarity dot"),
    Task("lastfm", "lastfm", "hit@50", 0.188,
         "-trainMode 1 -label A -initRandSd 0.01 -lr 0.01 -epoch 100 -dim 100 -maxNegSamples 100 "
         "-negSearchLimit 100"),
    Task("squad", "squad_dev", "hit@10", 0.69,
         "-fileFormat labelDoc -initRandSd 0.01 -lr 0.05 -epoch 10 -negSearchLimit 10",
         basedoc="basedoc.txt"),
    Task("wiki_search", "wiki_docs", "hit@10", 0.56,
         "-fileFormat labelDoc -trainMode 2 -initRandSd 0.01 -lr 0.05 -epoch 50 -negSearchLimit 5 "
         "-maxNegSamples 3 -dropoutRHS 0.8 -minCount 5",
         basedoc="basedoc.txt"),
    Task("wiki_sentences", "wiki_docs", "hit@10", 0.262,
         "-fileFormat labelDoc -trainMode 3 -initRandSd 0.01 -lr 0.05 -epoch 50 -negSearchLimit 10 -minCount 5",
         basedoc="basedoc_tm3.txt"),
    Task("wiki_words", "wiki_docs", "wordsim353", 0.48,
         "-trainMode 5 -lr 0.05 -epoch 1 -negSearchLimit 10 -minCount 5"),
    Task("fb15k", "fb15k", "hit@10", 0.396,
         "-adagrad false -margin 0.05 -lr 0.1 -epoch 10 -dim 50 -maxNegSamples 50 -negSearchLimit 50 "
         "-similarity dot"),
)}
# fmt: on
