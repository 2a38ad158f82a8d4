"""datatrove with the real fastText over shards in zstd: MODEL FOLDER OUTPUT PROCESSES LABEL THRESHOLD.

Each process is one task, so it loads the model once. It prints how many records were read, and how many kept.
"""

import importlib
import sys
import tempfile


def main() -> None:
    executor, readers, filters, writers = (
        importlib.import_module(f"datatrove.{name}")
        for name in ("executor", "pipeline.readers", "pipeline.filters", "pipeline.writers")
    )
    model, folder, output, count, label, threshold = sys.argv[1:]
    steps = [
        readers.JsonlReader(folder, add_file_path=False),
        filters.FastTextClassifierFilter(model, (label, float(threshold)), newline_replacement=" "),
        writers.JsonlWriter(output, compression="zstd"),
    ]
    with tempfile.TemporaryDirectory() as logs:
        job = executor.LocalPipelineExecutor(steps, tasks=int(count), logging_dir=logs, start_method="fork")
        counts = job.run().stats[1]
    print(counts["total"].total, counts["forwarded"].total, file=sys.stderr)


if __name__ == "__main__":
    main()
