"""The processes that train one model. Every one of them must make the same calls, in the same order."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from embedgpu.core.corpus import Share
from embedgpu.errors import SettingsError

T = TypeVar("T")
# The leader says everything else, but has not seen the other processes' lines.
_LEVELS_OF_OTHERS = {"embedgpu": logging.ERROR, "embedgpu.timing": logging.ERROR, "embedgpu.data": logging.WARNING}


class Group:
    """This one is a process on its own. `mpi.py` has the other kind."""

    is_distributed = False
    is_stopping = False  # All have agreed to end an interrupted run.
    share = Share()
    local_rank = 0  # Among the processes on this host.
    neighbours = 1  # The processes that may run on this one's cores, itself included.

    @property
    def leads(self) -> bool:
        """The leader reports and saves."""
        return self.share.number == 0

    def gather(self, value: T) -> list[T]:
        return [value]

    def from_leader(self, make: Callable[[], T]) -> T:
        return make()

    def any(self, *flags: bool) -> list[bool]:
        return list(flags)

    def unite(self, marks: np.ndarray) -> np.ndarray:
        """The places at which any process has a 1."""
        return np.flatnonzero(marks)

    def add_up(self, array: np.ndarray) -> None:
        """Sum it over the processes, in place."""

    def has_gpu_each(self, bus_id: str | None) -> bool:
        """Whether every process has a GPU that no other uses. Each names its own, if it has one."""
        return False


@contextlib.contextmanager
def joined(distributed: str) -> Iterator[Group]:
    """If any process leaves this block with an error, all do."""
    if not distributed:
        yield Group()
        return
    try:
        from embedgpu.distributed.mpi import MpiGroup
    except (ImportError, RuntimeError, OSError) as error:
        raise SettingsError(
            f"-distributed mpi needs mpi4py and an MPI library: {str(error).splitlines()[0]}. Install embedgpu "
            "with the extra `mpi`, and your cluster's MPI or `pip install mpich`."
        ) from error
    with MpiGroup() as group, contextlib.ExitStack() as restoring:
        if not group.leads:
            for name, level in _LEVELS_OF_OTHERS.items():
                logger = logging.getLogger(name)
                restoring.callback(logger.setLevel, logger.level)
                logger.setLevel(level)
        yield group
