"""One stretch of training: from histories and a model's rows to the trainer's arrays, and back."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from embedgpu.config.histories import HistorySettings
from embedgpu.config.settings import Settings, only_settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.counting import counts_of
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import Strings, padded
from embedgpu.planning.lexicon import ItemFeatures
from embedgpu.recommend.factors import Factors, ItemState, lengths_by_popularity
from embedgpu.recommend.features import FeatureTable
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.lines import training_lines
from embedgpu.system.threads import chunks, for_each, usable_threads
from embedgpu.training.observer import Observer
from embedgpu.training.run import Run

# Without an order, a pass makes only half of a history's items answers, and all from one input. So many passes teach
# about as much as one in which each item is predicted on its own.
SPLITS_PER_EPOCH = 4
_ROWS_AT_ONCE = 1 << 12


def passes_per_epoch(keywords: Mapping[str, Any]) -> int:
    return 1 if keywords["loss"] == "hinge" or keywords["recency"] else SPLITS_PER_EPOCH


def settings_of(keywords: Mapping[str, Any]) -> Settings:
    """The hinge loss takes StarSpace's own step, with one item of a history against the others."""
    if keywords["loss"] == "hinge":
        return Settings(**only_settings(keywords), train_mode=1, share_emb=False, every_item=True)
    passes = keywords["epoch"] * passes_per_epoch(keywords)
    return HistorySettings(**{**keywords, "epoch": passes}, train_mode=1, share_emb=False)


def _count_features(table: FeatureTable | None) -> int:
    return len(table.names) if table else 0


class Learner:
    """Trains on one set of histories, any number of times.

    In the trainer's tables the features come first: the users' on the left, and the items' on the right.
    """

    def __init__(self, run: Run, factors: Factors, lines: Corpus, counts: np.ndarray) -> None:
        self._run, self._factors, self.lines, self.counts = run, factors, lines, counts

    @classmethod
    @contextlib.contextmanager
    def on(
        cls, factors: Factors, histories: Histories, users: np.ndarray, *, seed: int, threads: int, on_gpu: bool
    ) -> Iterator["Learner"]:
        """`histories` are those of these `users`. Items that were trained before are keys, even if they lack them."""
        first_item = max(_count_features(factors.user_features), _count_features(factors.item_features))
        features = factors.features_of(users)
        if features is None:
            features = sparse.csr_array((len(users), 1), dtype=np.float32)
        lines = training_lines(
            histories, factors.usual_weight, features, first_item=first_item, seed=seed, threads=threads
        )
        counts = counts_of(lines.tokens, first_item + len(factors.items))
        np.copyto(counts[first_item:], factors.counts, where=factors.state.lengths > 0)
        item_features = None
        if factors.item_features:
            matrix = factors.item_features.matrix
            item_features = ItemFeatures(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data)
        with Run() as run:
            run.use(lines, serves_many=on_gpu, item_features=item_features)
            yield cls(run, factors, lines, counts)

    @property
    def _first_item(self) -> int:
        return len(self.counts) - len(self._factors.items)

    @property
    def item_counts(self) -> np.ndarray:
        return self.counts[self._first_item :]

    def train(self, start: Factors | None, keywords: Mapping[str, Any], observer: Observer) -> Factors:
        """From random rows, or from those of a model that has the same items and features."""
        settings = settings_of(keywords)
        nameless = Strings(padded(b""), np.zeros(len(self.counts) + 1, np.int64))
        model = ModelData.untrained(
            settings, Dictionary(nameless, self.counts, self._first_item, len(self.lines.tokens))
        )
        squares = np.zeros((2, len(self.counts), 2), np.float32)
        model = replace(model, squares=squares.reshape(-1, 2), is_untrained=False)
        if start:
            self._put(start, model, squares)
        self._run.fit(model, observer=observer)
        return self._taken(start or self._factors, model, squares, keywords["popularity_bias"])

    def _by_parts(self, work: Any, settings: Settings) -> None:
        for_each(work, list(chunks(len(self._factors.items), _ROWS_AT_ONCE)), usable_threads(settings.thread))

    @staticmethod
    def _from_features(factors: Factors, model: ModelData, items: slice) -> np.ndarray | int:
        """What their features add to some items' outputs. The hinge loss knows none."""
        if not (factors.item_features and model.settings.training_loss.splits_histories):
            return 0
        return factors.item_features.matrix[items] @ model.tables.rhs[: _count_features(factors.item_features)]

    def _put(self, start: Factors, model: ModelData, squares: np.ndarray) -> None:
        """An item that was never trained starts from any guess, as long as a rarely seen item is."""
        values, first = model.tables.values, self._first_item
        for side, table in enumerate((start.user_features, start.item_features)):
            if table:
                values[side, : len(table.vectors)], squares[side, : len(table.vectors), side] = (
                    table.vectors,
                    table.squares,
                )
            squares[side, first:, side] = start.state.squares[side]
        is_trained = start.state.lengths > 0
        lengths = np.where(is_trained, start.state.lengths, np.quantile(start.state.lengths[is_trained], 0.1))

        def put(items: slice) -> None:
            is_known = start.outputs[items].any(axis=1, keepdims=True)
            own_rows = start.outputs[items] * lengths[items, None] - self._from_features(start, model, items)
            np.copyto(values[0, first:][items], start.inputs[items], where=is_known)
            np.copyto(values[1, first:][items], own_rows, where=is_known)

        self._by_parts(put, model.settings)

    def _taken(self, start: Factors, model: ModelData, squares: np.ndarray, popularity_bias: float) -> Factors:
        """Items that the histories lack stay as they were."""
        values, first, dim = model.tables.values, self._first_item, model.settings.dim
        inputs, outputs = (np.zeros((len(start.items), dim), np.float32) for _ in range(2))
        lengths, wanted = start.state.lengths.copy(), lengths_by_popularity(self.item_counts, popularity_bias)

        def take(items: slice) -> None:
            is_trained = self.item_counts[items] > 0
            whole = values[1, first:][items] + self._from_features(start, model, items)
            np.copyto(lengths[items], np.linalg.norm(whole, axis=1).clip(1e-30) / wanted[items], where=is_trained)
            if start.inputs.size:
                inputs[items], outputs[items] = start.inputs[items], start.outputs[items]
            np.copyto(inputs[items], values[0, first:][items], where=is_trained[:, None])
            np.divide(whole, lengths[items, None], out=outputs[items], where=is_trained[:, None])

        self._by_parts(take, model.settings)
        tables = {}
        for side, name in enumerate(("user_features", "item_features")):
            table = getattr(start, name)
            if table:
                rows = slice(len(table.names))
                tables[name] = table._replace(
                    vectors=values[side, rows].copy(), squares=squares[side, rows, side].copy()
                )
        state = ItemState(lengths, np.stack([squares[side, first:, side] for side in range(2)]))
        return replace(start, inputs=inputs, outputs=outputs, state=state, **tables)
