"""The settings of learning from whole histories, as the recommender does."""

from dataclasses import dataclass

from embedgpu.config.objectives import OVER_CATALOGUE, Loss
from embedgpu.config.settings import Settings
from embedgpu.config.specs import NOT_NEGATIVE, between, setting

# Those that a user may give: of `train`, and of the recommender alone.
RECOMMENDER_SETTINGS = (
    "dim", "epoch", "lr", "term_lr", "loss", "temperature", "margin", "neg_search_limit", "batch_size", "norm",
    "dropout_lhs", "init_rand_sd", "max_train_time", "seed", "deterministic", "device", "thread",
)  # fmt: skip
OWN_SETTINGS = "recency", "popularity_bias"
INPUT_SHARE = 0.5  # Without an order, each item is part of the input with this chance, and otherwise an answer.


@dataclass(frozen=True, kw_only=True)
class HistorySettings(Settings):
    """A line is a user: its words are the user's features, and its labels the items, from the oldest to the newest."""

    # fmt: off
    recency: float = setting(0.0, "recency", "Training",
        "an item that is n places from the present counts 1 / n to this power; with 0, histories have no order",
        NOT_NEGATIVE)
    popularity_bias: float = setting(0.0, "popularityBias", "Training",
        "the length of an item's vector follows the number of its users to this power", between(-1, 1))
    # fmt: on

    @property
    def loss_traits(self) -> Loss:
        return OVER_CATALOGUE

    @property
    def visits_every_item(self) -> bool:
        """In order, a history has an example for each of its items. Otherwise it is one example."""
        return self.recency > 0

    @property
    def dropped_shares(self) -> tuple[float, float]:
        if self.recency:
            return self.dropout_lhs, 0
        return 1 - INPUT_SHARE * (1 - self.dropout_lhs), INPUT_SHARE
