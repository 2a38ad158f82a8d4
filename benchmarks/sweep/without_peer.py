"""Lines for `settings.jsonl` with flags that no peer has: `python -m benchmarks.sweep.without_peer DATA`.

The bar is embedgpu's own score with one batch in flight.
"""

import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from unittest import mock

from benchmarks.sweep.setting import Setting, recorded
from benchmarks.sweep.suites import score_once, train_here

_POPULARITY = "-loss softmax -popularity 1 -batchSize 32 -lr 0.05 -dim 64 -negSearchLimit 128"
WITH_POPULARITY = (
    Setting("train", "lastfm", "hit@50", f"{_POPULARITY} -trainMode 1 -label A -everyItem 1 -epoch 5"),
    Setting("train", "codex_s_lines", "hit@10", f"{_POPULARITY} -epoch 10"),
    Setting("train", "fb15k237_lines", "hit@10", f"{_POPULARITY} -epoch 3"),
)
_IN_BATCH = "-fileFormat labelDoc -loss fullSoftmax"
_IN_BATCH_CHOICES = {
    "lr": (0.01, 0.05, 0.2),
    "dim": (32, 100, 300),
    "batchSize": (64, 512, 2048),
    "adagrad": ("true", "true", "false"),
    "temperature": (0.05, 0.1),
    "dropoutLHS": (0, 0.3),
    "dropoutRHS": (0, 0.5),
}


def with_drawn_keys() -> Iterator[Setting]:
    """With so many negatives, they take the dense step."""
    for each in WITH_POPULARITY:
        yield each._replace(flags=each.flags.replace("-negSearchLimit 128", "-negSearchLimit 1024"))


def within_batch() -> Iterator[Setting]:
    generator = random.Random(0)
    articles = Setting("train", "wiki_docs", "hit@10", f"{_IN_BATCH} -minCount 5", "basedoc.txt")
    families = [Setting("train", "squad_dev", "hit@10", f"{_IN_BATCH} -epoch 10", "basedoc.txt")] * 4
    families += [articles._replace(flags=f"{articles.flags} -trainMode 2 -epoch 5")] * 2
    families += [articles._replace(flags=f"{articles.flags} -trainMode 3 -epoch 20", basedoc="basedoc_tm3.txt")] * 2
    for family in families:
        drawn = [f"-{flag} {generator.choice(values)}" for flag, values in _IN_BATCH_CHOICES.items()]
        yield family._replace(flags=" ".join([family.flags, *drawn]))


def with_full_softmax() -> Iterator[Setting]:
    """The sampled softmaxes on data with few labels, under dot as they were drawn, and under cosine."""
    for each in recorded():
        flags = re.sub(r"-negSearchLimit \d+ -loss softmax", "-loss fullSoftmax", each.flags)
        if flags != each.flags and re.match("ag_news|bibtex|cooking|clinc150", each.data):
            yield each._replace(flags=flags)
            yield each._replace(flags=flags.replace(" -similarity dot", ""))


def with_own_score(setting: Setting, data: Path) -> Setting:
    with mock.patch("embedgpu.planning.job.safe_concurrency", lambda *_: 1):
        scores = [score_once(data, train_here, setting, seed, {"device": "cpu", "thread": 1}) for seed in (0, 1)]
    return setting._replace(peer=round(mean(scores), 4))


if __name__ == "__main__":
    for setting in (*with_full_softmax(), *WITH_POPULARITY, *with_drawn_keys(), *within_batch()):
        print(with_own_score(setting, Path(sys.argv[1])).line, flush=True)
