"""Lines for `settings.jsonl` with `-loss fullSoftmax`: `python -m benchmarks.sweep.every_label DATA`.

No peer has that loss, so the bar is embedgpu's own score with one example in flight. The flags are those of the
sampled softmaxes on data with few labels, under dot as they were drawn, and under cosine.
"""

import json
import re
import sys
from pathlib import Path
from statistics import mean
from unittest import mock

from benchmarks.sweep.setting import recorded
from benchmarks.sweep.suites import score_once, train_here


def main(data: Path) -> None:
    for each in recorded():
        flags = re.sub(r"-negSearchLimit \d+ -loss softmax", "-loss fullSoftmax", each.flags)
        if flags == each.flags or not re.match("ag_news|bibtex|cooking|clinc150", each.data):
            continue
        for setting in (each._replace(flags=flags), each._replace(flags=flags.replace(" -similarity dot", ""))):
            with mock.patch("embedgpu.planning.job.safe_width", lambda *_: 1):
                scores = [
                    score_once(data, train_here, setting, seed, {"device": "cpu", "thread": 1}) for seed in (0, 1)
                ]
            line = setting._replace(peer=round(mean(scores), 4))._asdict()
            print(json.dumps({name: value for name, value in line.items() if value is not None}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
