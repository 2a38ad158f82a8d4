"""What a fitted graph consists of."""

from dataclasses import dataclass
from typing import Any

from embedgpu.graph.knowledge import Knowledge
from embedgpu.graph.learning import Learned
from embedgpu.tabular.ids import Ids


@dataclass(frozen=True, eq=False)
class Fitted:
    """It never changes: an update makes a new one."""

    entities: Ids
    relations: Ids | None  # A plain network has none.
    knowledge: Knowledge
    learned: Learned
    keywords: dict[str, Any]  # That it was trained with.
    columns: dict[str, str]  # By role, the names of those that `fit` read.
    validation_mrr: float | None
