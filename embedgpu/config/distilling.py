"""The settings of distilling."""

from dataclasses import dataclass

from embedgpu.config.objectives import DISTILLING, Loss
from embedgpu.config.settings import Settings

# Those that a user may give. The teacher decides the dim, and the loss has no others.
DISTILL_SETTINGS = (
    "model", "tokenizer", "vocab_size", "spm_model", "min_count", "ngrams", "minn", "maxn", "bucket", "epoch", "lr",
    "dropout_lhs", "device", "thread", "seed", "deterministic",
)  # fmt: skip
TABLE_KEYWORDS = "field", "header", "separator", "escape", "encoding"
DISTILL_KEYWORDS = *DISTILL_SETTINGS, *TABLE_KEYWORDS, "lines"


@dataclass(frozen=True, kw_only=True)
class DistillSettings(Settings):
    """A student's, while it is trained. The finished model has plain `Settings`."""

    @property
    def loss_traits(self) -> Loss:
        return DISTILLING
