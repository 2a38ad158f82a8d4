"""The sizes of a graph's runs that fit the time: dim, keys, batch and epochs."""

from collections.abc import Mapping, Set
from typing import Any

from embedgpu.config.graphs import GraphSettings
from embedgpu.graph.knowledge import Knowledge
from embedgpu.graph.pace import Keywords, Pace

_DIMS = 64, 128, 256, 512, 1024, 2048
USUAL_DIM = 128  # That of a network, whose vectors are features, and the least on a GPU.
_MOST_NUMBERS = 1 << 28  # In a table that is wider than that.
_NETWORK_KEYS = 256  # With more, vectors learn more of single edges, and less of communities.
_WIDEST_TRIAL = 512  # The best weights of the losses hardly change with the dim.
_TRIALS, _FEWEST_TRIAL_EPOCHS, _TRIAL_EPOCHS = 12, 2, 16
MOST_EPOCHS = 256
_UNTESTED_EPOCHS = 64
_WAVES_PER_EPOCH = 128
_USABLE_SHARE = 0.9  # Of the time that is left.


class Sizing:
    """What the user has fixed stays as it is."""

    def __init__(self, knowledge: Knowledge, fixed: Mapping[str, Any], pace: Pace, ranks: int = 1) -> None:
        self._knowledge, self._pace, self._ranks, self._fixed = knowledge, pace, ranks, dict(fixed)
        self._fixed_epochs: int | None = self._fixed.pop("epoch", None)  # Trials may be shorter.
        rows, least = knowledge.entities + 2 * knowledge.relations, USUAL_DIM if pace.on_gpu else _DIMS[0]
        self.dims = [dim for dim in _DIMS if dim >= least and (dim <= USUAL_DIM or rows * dim <= _MOST_NUMBERS)]
        if "dim" in fixed or knowledge.is_network:
            self.dims = [fixed.get("dim", USUAL_DIM)]

    def with_dim(self, keywords: Keywords, dim: int) -> Keywords:
        """And with as few keys as still teach well. On a GPU, fewer would hardly be faster."""
        keys = 2048 if self._pace.on_gpu else min(1024, max(256, 2 * dim))
        if self._knowledge.is_network:
            keys = _NETWORK_KEYS
        return keywords | {"dim": dim, "neg_search_limit": min(keys, self._knowledge.entities)} | dict(self._fixed)

    def _defaults(self) -> Keywords:
        least, most = (256, 16384) if self._pace.on_gpu else (256, 1024)
        batch = min(most, max(least, 1 << (self._pace.examples // _WAVES_PER_EPOCH).bit_length() >> 1))
        return {
            "lr": GraphSettings.lr,
            "regularization": GraphSettings.regularization,
            "relation_weight": 0.0 if self._knowledge.is_network else GraphSettings.relation_weight,
            "batch_size": min(batch, max(16, self._pace.examples // 16)),
            "epoch": _TRIAL_EPOCHS,
        }

    def first_trial(self, seconds: float) -> Keywords:
        """Small enough for a dozen like it in so many seconds, if any size is."""
        sized = [self.with_dim(self._defaults(), dim) for dim in self.dims if dim <= max(_WIDEST_TRIAL, self.dims[0])]
        fitting = [each for each in sized if self._pace.epoch_seconds(each) * _TRIAL_EPOCHS / 2 <= seconds / _TRIALS]
        keywords = fitting[-1] if fitting else sized[0]
        epochs = int(seconds / _TRIALS / self._pace.epoch_seconds(keywords))
        epochs = min(_TRIAL_EPOCHS, max(_FEWEST_TRIAL_EPOCHS, epochs))
        return keywords | {"epoch": min(epochs, self._fixed_epochs or epochs)}

    def without_validation(self) -> Keywords:
        """For a graph that is too small to spare any facts."""
        keywords = self._defaults() | {"epoch": _UNTESTED_EPOCHS}
        return self.with_dim(keywords, self._fixed.get("dim", USUAL_DIM))

    def _fitting_epochs(self, keywords: Keywords) -> int:
        seconds = _USABLE_SHARE * self._pace.left - self._pace.overhead(keywords["dim"])
        return int(seconds * self._ranks / self._pace.epoch_seconds(keywords))

    def _with_most_keys(self, keywords: Keywords, epochs: int) -> Keywords:
        entities = self._knowledge.entities
        while keywords["neg_search_limit"] < entities:
            more = keywords | {"neg_search_limit": min(2 * keywords["neg_search_limit"], entities)}
            if self._fitting_epochs(more) < epochs:
                break
            keywords = more
        return keywords

    def final(self, best: Keywords, may_grow: Set[str]) -> Keywords:
        """From the best trial's. `may_grow` has "dim" and "epoch", unless the search saw no gain from more."""
        wanted = most = self._fixed_epochs or best["epoch"]
        if "epoch" in may_grow and not self._fixed_epochs:
            wanted = min(MOST_EPOCHS, max(2 * _TRIAL_EPOCHS, best["epoch"]))
            most = min(MOST_EPOCHS, 4 * wanted)
        sized = [self.with_dim(best, dim) for dim in self.dims if dim <= best["dim"] or "dim" in may_grow]
        # Unless the user has fixed the epochs, the best trial's dim is worth having fewer of them.
        is_kept = [each["dim"] == best["dim"] and not self._fixed_epochs for each in sized]
        fitting = [
            each for each, kept in zip(sized, is_kept, strict=True) if kept or self._fitting_epochs(each) >= wanted
        ]
        keywords = fitting[-1] if fitting else sized[0]
        if "neg_search_limit" not in self._fixed and not self._knowledge.is_network:
            keywords = self._with_most_keys(keywords, wanted)
        return keywords | {"epoch": self._fixed_epochs or max(1, min(most, self._fitting_epochs(keywords)))}
