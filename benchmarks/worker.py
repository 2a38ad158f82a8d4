"""Train one task with each seed, in this process or this MPI job: `python -m benchmarks.worker TASK DATA PREFIX JSON`.

JSON has further keywords. The vectors go to PREFIX-<seed>.npz, and the seconds of each loop to standard output.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

import embedgpu
from benchmarks.harness import LoopTimer
from benchmarks.quality import SEEDS
from benchmarks.tasks import TASKS


def main(name: str, data: str, prefix: str, more: str) -> None:
    task, timer, keywords = TASKS[name], LoopTimer(), json.loads(more)
    for seed in SEEDS:
        model = embedgpu.train(task.train_file(Path(data)), **task.settings | keywords, seed=seed)
        if keywords.get("distributed") and sys.modules["mpi4py.MPI"].COMM_WORLD.rank:
            continue
        symbols = b"\n".join(os.fsencode(str(symbol)) for symbol in (*model.words, *model.labels))
        np.savez(f"{prefix}-{seed}.npz", symbols=np.frombuffer(symbols, np.uint8), table=model.lhs_table)
        print(timer.seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
