"""What a run tells its user, stage by stage."""

import enum
from typing import NamedTuple

from embedgpu.core.history import Epoch
from embedgpu.core.model_data import ModelData
from embedgpu.formats.files import Opened, Targets
from embedgpu.system.paths import FilePath


class Ending(enum.Enum):
    FINISHED = enum.auto()
    OUT_OF_PATIENCE = enum.auto()
    OUT_OF_TIME = enum.auto()
    ASKED_TO_STOP = enum.auto()


class Progress(NamedTuple):
    done: int  # Examples, over all epochs.
    resumed: int  # Those of them that earlier runs did.
    total: int
    epoch: int
    epoch_share: float
    rate: float
    error: float  # So far in this epoch.
    seconds: float


class Observer:
    """Hears how a run goes, in this order. This one says nothing."""

    def reading(self, name: str) -> None:
        """A new dictionary is about to be made."""

    def loaded(self, path: FilePath, opened: Opened) -> None:
        """Or a model was loaded to continue."""

    def read(self, model: ModelData, name: str, examples: int) -> None:
        pass

    def read_validation(self, name: str, examples: int) -> None:
        pass

    def epoch_started(self, index: int, rate: float, rate_drop: float) -> None:
        pass

    def advanced(self, progress: Progress) -> None:
        pass

    def epoch_ended(self, epoch: Epoch) -> None:
        pass

    def ended(self, ending: Ending, progress: Progress) -> None:
        pass

    def stopped(self) -> None:
        """An exception is ending the loop."""

    def saved(self, targets: Targets) -> None:
        pass
