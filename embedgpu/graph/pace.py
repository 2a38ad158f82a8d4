"""How long training on a graph takes, and how much of a fit's time is left."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from embedgpu.graph.knowledge import Knowledge
from embedgpu.system.timing import working_time

Keywords = dict[str, Any]
_SECONDS_PER_FACT, _SECONDS_PER_NUMBER = 5e-8, 5e-9  # Counting facts, and fetching a table.
_USUAL_THREADS = 4
_THREAD_SCALING = 0.85  # n threads are n to this power times as fast as one.


class Costs(NamedTuple):
    """In seconds, on an H100 or on one core. A fit corrects them by what it measures."""

    product: float  # For each example, key and number of a row.
    softmax: float  # For each example and key.
    operator: float  # For each example and number of a row.
    update: float  # For each wave, key and number of a row.
    wave: float
    ranking: float  # For each question, entity and number of a row.


_GPU = Costs(product=7e-15, softmax=3.5e-12, operator=4e-11, update=1e-11, wave=1.3e-4, ranking=6e-14)
_CORE = Costs(product=8e-11, softmax=1.3e-9, operator=6e-9, update=2e-9, wave=2e-5, ranking=4e-11)


class Pace:
    """A deterministic fit reads no clock. Its time passes by the estimates, and its threads have no say in those."""

    def __init__(
        self, knowledge: Knowledge, seconds: float, started: float, *, on_gpu: bool, threads: int, deterministic: bool
    ) -> None:
        self._knowledge, self._started, self.on_gpu, self.reads_clock = knowledge, started, on_gpu, not deterministic
        self._costs, self._estimated = _GPU if on_gpu else _CORE, 0.0
        self._slowness = 1.0 if on_gpu else (_USUAL_THREADS if deterministic else threads) ** -_THREAD_SCALING
        self.seconds, self.examples = seconds, 2 * knowledge.distinct_facts

    @property
    def left(self) -> float:
        return self.seconds - (working_time() - self._started if self.reads_clock else self._estimated)

    def example_seconds(self, keywords: Mapping[str, Any]) -> float:
        costs, dim = self._costs, keywords["dim"]
        keys = min(keywords["neg_search_limit"], self._knowledge.entities)
        keys += 2 * self._knowledge.relations if keywords["relation_weight"] else 0
        of_wave = (costs.wave + costs.update * keys * dim) / min(keywords["batch_size"], self.examples)
        return self._slowness * (keys * (costs.product * dim + costs.softmax) + costs.operator * dim + of_wave)

    def epoch_seconds(self, keywords: Mapping[str, Any]) -> float:
        return self.examples * self.example_seconds(keywords)

    def ranking_seconds(self, dim: int, triples: int) -> float:
        return self._slowness * self._costs.ranking * 2 * triples * self._knowledge.entities * dim

    def overhead(self, dim: int) -> float:
        """What the host does around a run."""
        return _SECONDS_PER_FACT * len(self._knowledge.facts) + _SECONDS_PER_NUMBER * self._knowledge.entities * dim

    def spend(self, estimate: float) -> None:
        self._estimated += estimate

    def correct(self, keywords: Mapping[str, Any], examples: int, seconds: float) -> None:
        if self.reads_clock:
            self._slowness *= seconds / (examples * self.example_seconds(keywords))
