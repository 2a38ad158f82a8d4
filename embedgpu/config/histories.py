"""The settings of learning from whole histories, as the recommender does."""

from dataclasses import dataclass

from embedgpu.config.objectives import OVER_CATALOGUE, Loss
from embedgpu.config.settings import Settings
from embedgpu.config.specs import NOT_NEGATIVE, Constraint, setting

_SHARE = Constraint("between 0.01 and 0.99", lambda value: 0.01 <= value <= 0.99)


@dataclass(frozen=True, kw_only=True)
class HistorySettings(Settings):
    """A line is a user: its words are the user's features, and its labels the items, from the oldest to the newest."""

    # fmt: off
    recency: float = setting(0.0, "recency", "Training",
        "an item that is n places from the present counts 1 / n to this power; with 0, histories have no order",
        NOT_NEGATIVE)
    input_share: float = setting(0.5, "inputShare", "Training",
        "without an order, each item is part of the input with this chance, and otherwise an answer", _SHARE)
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
        return 1 - self.input_share * (1 - self.dropout_lhs), self.input_share
