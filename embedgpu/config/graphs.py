"""The settings of learning from the triples of a graph."""

from dataclasses import dataclass

from embedgpu.config.objectives import GRAPH, OVER_ENTITIES, Loss, Objective
from embedgpu.config.settings import Settings
from embedgpu.config.specs import Constraint, OnLoad, between, like, setting, specs_of

# Those that a user may give: of `train`, and of a graph alone.
GRAPH_SETTINGS = (
    "dim", "epoch", "lr", "neg_search_limit", "batch_size", "seed", "deterministic", "checkpoint",
    "checkpoint_interval", "resume", "distributed", "device", "thread",
)  # fmt: skip
OWN_GRAPH_SETTINGS = "regularization", "relation_weight"
_EVEN = Constraint("even, and above 0", lambda value: value > 0 and value % 2 == 0)


@dataclass(frozen=True, kw_only=True)
class GraphSettings(Settings):
    """The words are the relations, each followed by its reciprocal, and the labels are the entities.

    Both sides of a triple read the left-hand table. The right-hand one has Adagrad's sum for each of its elements, so
    checkpoints and merges carry those as they do any rows.
    """

    # fmt: off
    dim: int = like(specs_of(Settings)["dim"], constraint=_EVEN)  # A row holds complex numbers.
    similarity: str = like(specs_of(Settings)["similarity"], default="dot")
    init_rand_sd: float = like(specs_of(Settings)["init_rand_sd"], default=0.05)
    lr: float = like(specs_of(Settings)["lr"], default=0.15)
    share_emb: bool = like(specs_of(Settings)["share_emb"], default=False)
    regularization: float = setting(0.02, "regularization", "Training",
        "the weight of N3, which penalises the cubes of a triple's numbers", between(0, 100), OnLoad.TRAINED)
    relation_weight: float = setting(0.25, "relationWeight", "Training",
        "the weight of predicting the relation from the head and the tail", between(0, 64), OnLoad.TRAINED)
    # fmt: on

    @property
    def traits(self) -> Objective:
        return GRAPH

    @property
    def loss_traits(self) -> Loss:
        return OVER_ENTITIES
