"""One line of `settings.jsonl`, and how a model that was trained with it is scored, whoever trained it."""

import json
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import embedgpu
from benchmarks.referee import score_model, word_similarities
from benchmarks.tasks import Task
from embedgpu.cli import flags
from embedgpu.config.fasttext import command_specs
from embedgpu.config.settings import SPECS
from embedgpu.fasttext import load_model

RECORDED = Path(__file__).with_name("settings.jsonl")


class Setting(NamedTuple):
    command: str
    data: str
    metric: str  # hit@k, P@k, R@k, or "similarity": the mean of WordSim-353 and SimLex-999.
    flags: str
    basedoc: str | None = None
    peer: float = 0

    @property
    def keywords(self) -> dict[str, Any]:
        specs = SPECS if self.command == "train" else command_specs(self.command)
        by_flag, words = {f"-{spec.flag}": spec for spec in specs.values()}, self.flags.split()
        pairs = zip(words[::2], words[1::2], strict=True)
        return {by_flag[flag].name: flags.parse_value(by_flag[flag], text) for flag, text in pairs}

    @property
    def line(self) -> str:
        return json.dumps({name: value for name, value in self._asdict().items() if value is not None})

    def score(self, data: Path, path: Path) -> float:
        """A run that failed has left no model, and scores 0."""
        if not path.exists():
            return 0
        test = data / self.data / "test.txt"
        if self.command == "supervised":  # By fastText's own rule, which leaves out labels that training never saw.
            _, precision, recall = load_model(str(path)).test(str(test), k=int(self.metric[2:]))
            return precision if self.metric.startswith("P") else recall
        model = embedgpu.load(path, device="cpu", thread=1)
        if self.metric == "similarity":
            return mean(word_similarities(data, model))
        if "ngrams" in self.keywords:  # The referee knows only single words.
            return getattr(model.evaluate(test), self.metric.replace("@", "_at_"))
        return score_model(Task("", self.data, self.metric, 0, self.flags, self.basedoc), data, model)


def recorded() -> list[Setting]:
    return [Setting(**json.loads(line)) for line in RECORDED.read_text().splitlines()]
