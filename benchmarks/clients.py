"""datatrove's two uses of fastText, unchanged, with the real module and then with `embedgpu shims -for fasttext`.

It needs datatrove, and the distribution fasttext-numpy2-wheel that datatrove asks for. The models are local files.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Iterator

from benchmarks.classify import FILTER, TREE, model_file
from benchmarks.harness import EMBEDGPU, Bench, Row, timed

_PROGRAM = """
import json, sys, time
from datatrove.data import Document
from datatrove.pipeline.filters import FastTextClassifierFilter
from datatrove.utils.lid import FT176LID

FT176LID.MODEL_URL = sys.argv[2]
steps = {"filter": FastTextClassifierFilter(sys.argv[1], ("1", 0.5)).filter, "language": FT176LID().predict}
texts, speeds = open(sys.argv[3]).read().splitlines(), {}
for name, step in steps.items():
    step(Document("loads the model", ""))
    start = time.perf_counter()
    for text in texts:
        step(Document(text, ""))
    speeds[name] = round(len(texts) / (time.perf_counter() - start))
print(json.dumps(speeds), file=sys.stderr)
"""


def datatrove(bench: Bench) -> Iterator[Row]:
    """Documents a second, on one core."""
    if not importlib.util.find_spec("datatrove"):
        return
    timed(*EMBEDGPU, "shims", shims := bench.scratch / "shims", "-for", "fasttext")
    files = model_file(bench, FILTER), model_file(bench, TREE), bench.data / "wiki_docs" / "train.txt"
    local = {"HF_ASSETS_CACHE": str(bench.scratch), "HF_HUB_OFFLINE": "1"}
    for module, first in (("fastText", []), ("embedgpu", [str(shims)])):
        path = os.pathsep.join([*first, os.environ.get("PYTHONPATH", "")])
        run = timed(sys.executable, "-c", _PROGRAM, *files, env=local | {"PYTHONPATH": path})
        yield {"module": module} | json.loads(run.log.splitlines()[-1])
