"""A group of MPI ranks.

Every exchange opens with a roll call, which a rank that has failed also answers. So its error reaches the others,
who would otherwise wait for it for ever.
"""

import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from embedgpu.core.corpus import Share
from embedgpu.distributed.group import Group
from embedgpu.errors import EmbedGPUError, RankError, SettingsError

T = TypeVar("T")
PATIENCE_SECONDS = 5  # How long a rank that has failed waits for the others, before it has MPI end them.
_LAUNCHER_SIZES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_MOST_FLAGS = 7
_SPIN_SECONDS = 1e-4


def _cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}


def _end_job(code: int) -> None:
    """Only the world's abort reaches the launcher. On any other communicator, MPICH may leave busy ranks running."""
    MPI.COMM_WORLD.Abort(code)


class MpiGroup(Group):
    is_distributed = True

    def __init__(self) -> None:
        for name in _LAUNCHER_SIZES if MPI.COMM_WORLD.size == 1 else ():
            if os.environ.get(name, "1") != "1":
                raise SettingsError(
                    f"{name} is {os.environ[name]}, but MPI sees only this process. Use the mpiexec of the MPI "
                    "library that mpi4py loads, or give srun --mpi=pmi2 or --mpi=pmix."
                )
        self._comm, self._failed = pkl5.Intracomm(MPI.COMM_WORLD.Dup()), False
        self.share = Share(self._comm.rank, self._comm.size)
        self._host = MPI.Get_processor_name()
        places = self.gather((self._host, _cores()))
        self.local_rank = sum(host == self._host for host, _ in places[: self.share.number])
        self.neighbours = sum(host == self._host and bool(cores & _cores()) for host, cores in places)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None or self.is_stopping:
            self._roll_call()
        elif not self._failed:
            self._report(error)
        self._comm.Free()

    def _report(self, error: BaseException) -> None:
        text = str(error) if isinstance(error, EmbedGPUError) else repr(error)
        cause = f"Rank {self.share.number} on {self._host} failed: {text}"
        try:
            self._answer([True], PATIENCE_SECONDS)
            self._comm.allgather(cause)
        except BaseException:
            print(f"embedgpu: error: {cause}", file=sys.stderr, flush=True)
            time.sleep(0.2)  # The launcher drops what it has not passed on yet.
            _end_job(1)

    def _answer(self, flags: list[bool], patience: float = math.inf) -> list[bool]:
        votes = np.zeros(1 + _MOST_FLAGS, np.uint8)
        votes[: len(flags)] = flags
        request, start = self._comm.Iallreduce(MPI.IN_PLACE, votes, MPI.BOR), time.perf_counter()
        try:
            while not request.Test():  # Waiting inside MPI would keep a core busy, and signals out.
                if (waited := time.perf_counter() - start) > patience:
                    raise TimeoutError
                if waited > _SPIN_SECONDS:
                    time.sleep(min(waited / 20, 0.01))
        except KeyboardInterrupt:  # This roll call cannot be taken back.
            _end_job(130)
        return votes[: len(flags)].astype(bool).tolist()

    def _roll_call(self, *flags: bool) -> list[bool]:
        self._failed, *outcome = self._answer([False, *flags])
        if self._failed:
            raise RankError(next(filter(None, self._comm.allgather(None))))
        return outcome

    def gather(self, value: T) -> list[T]:
        self._roll_call()
        return self._comm.allgather(value)

    def from_leader(self, make: Callable[[], T]) -> T:
        value = make() if self.leads else None
        self._roll_call()
        return self._comm.bcast(value)

    def any(self, *flags: bool) -> list[bool]:
        return self._roll_call(*flags)

    def unite(self, marks: np.ndarray) -> np.ndarray:
        bits = np.packbits(marks)
        self._roll_call()
        self._comm.Allreduce(MPI.IN_PLACE, bits, MPI.BOR)
        return np.flatnonzero(np.unpackbits(bits))

    def add_up(self, array: np.ndarray) -> None:
        self._roll_call()
        self._comm.Allreduce(MPI.IN_PLACE, array)

    def has_gpu_each(self, bus_id: str | None) -> bool:
        places = self.gather(bus_id and (self._host, bus_id))
        return all(places) and len(set(places)) == len(places)
