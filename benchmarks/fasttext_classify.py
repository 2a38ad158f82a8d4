"""The real fastText over a file, as its users run it: MODEL FILE OUTPUT PROCESSES.

The processes are forked after loading, so they share one table. It prints the seconds from then on.
"""

import multiprocessing
import sys
import time
from pathlib import Path
from typing import Any

import fasttext

_BYTES_AT_ONCE = 1 << 18


def _classify_share(model: Any, path: Path, output: str, number: int, shares: int) -> None:
    start, stop = (path.stat().st_size * each // shares for each in (number, number + 1))
    with path.open("rb") as file, Path(f"{output}.{number}").open("w") as out:
        file.seek(max(0, start - 1))
        file.readline(-1 if start else 0)
        while (left := stop - file.tell()) > 0:
            labels, chances = model.f.multilinePredict(file.readlines(min(left, _BYTES_AT_ONCE)), 1, 0.0, "strict")
            out.writelines(f"{label[0]}\t{chance[0]:g}\n" for label, chance in zip(labels, chances, strict=True))


def main() -> None:
    model, path, output, count = fasttext.load_model(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4])
    start, process = time.perf_counter(), multiprocessing.get_context("fork").Process
    workers = [process(target=_classify_share, args=(model, path, output, number, count)) for number in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print(time.perf_counter() - start, file=sys.stderr)
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
