"""Train with each seed, in this process or this MPI job: `python -m benchmarks.worker KIND NAME DATA PREFIX JSON`.

KIND is task or fasttext, and JSON has further keywords. It prints a row. A task's vectors go to files under PREFIX.
"""

import json
import logging
import os
import sys
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import embedgpu
from benchmarks import fasttext
from benchmarks.harness import LoopTimer, Row
from benchmarks.quality import SEEDS
from benchmarks.tasks import TASKS


def _leads() -> bool:
    return "mpi4py.MPI" not in sys.modules or sys.modules["mpi4py.MPI"].COMM_WORLD.rank == 0


def _task(name: str, data: Path, prefix: str, keywords: dict[str, Any]) -> Row:
    task, timer, seconds, paths = TASKS[name], LoopTimer(), [], [f"{prefix}-{seed}.npz" for seed in SEEDS]
    for seed, path in zip(SEEDS, paths, strict=True):
        model = embedgpu.train(task.train_file(data), **task.settings | keywords, seed=seed)
        seconds.append(timer.seconds)
        if _leads():
            symbols = b"\n".join(os.fsencode(str(symbol)) for symbol in (*model.words, *model.labels))
            np.savez(path, symbols=np.frombuffer(symbols, np.uint8), table=model.lhs_table)
    return {"task": name, "trainer": keywords["device"], "loop_s": median(seconds), "models": paths}


def main(kind: str, name: str, data: str, prefix: str, more: str) -> None:
    logging.getLogger("embedgpu.data").disabled = True
    if kind == "task":
        row = _task(name, Path(data), prefix, json.loads(more))
    else:
        row = fasttext.ours(next(job for job in fasttext.JOBS if job.name == name), Path(data), **json.loads(more))
    if _leads():
        print(json.dumps(row))


if __name__ == "__main__":
    main(*sys.argv[1:])
