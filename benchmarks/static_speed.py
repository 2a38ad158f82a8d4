"""How fast a static model embeds, beside model2vec with the same folder."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

import embedgpu
from benchmarks.harness import Bench, Row, seconds_of
from benchmarks.sentence_tasks import joined_pairs, rows_of
from benchmarks.sentences import student

# Of text. A sentence's vector is fifteen times as large as the sentence.
_BYTES = {("documents", "gpu"): 1e9, ("documents", "cpu"): 3e8, ("sentences", "gpu"): 1e8, ("sentences", "cpu"): 3e7}


def _both(bench: Bench, device: str) -> tuple[embedgpu.Model, Callable[..., np.ndarray] | None]:
    folder = bench.scratch / "student"
    student(bench, "cpu").save(folder, format="model2vec")
    ours = embedgpu.load(folder, device=device, thread=bench.threads)
    if device == "gpu" or not importlib.util.find_spec("model2vec"):
        return ours, None
    theirs = importlib.import_module("model2vec").StaticModel.from_pretrained(folder)
    return ours, functools.partial(theirs.encode, max_length=None)


def _texts(bench: Bench, kind: str) -> list[str]:
    if kind == "documents":
        return [" ".join(row) for row in rows_of(bench.data / "wiki_docs" / "train.txt")]
    return [text for row in rows_of(joined_pairs(bench)) for text in row]


def _speed(embed: Callable[[Any], Any], texts: Any, size: int) -> int:
    embed(texts[:5000])
    return round(size / seconds_of(lambda: embed(texts)) / 1e6)


def bulk(bench: Bench) -> Iterator[Row]:
    """Megabytes of text a second, from texts in memory to an array on the host."""
    for device in bench.devices:
        ours, theirs = _both(bench, device)
        for kind in "documents", "sentences":
            texts = _texts(bench, kind)
            size = sum(len(text.encode()) for text in texts)
            copies = max(1, round(_BYTES[kind, device] / size))
            texts, size = texts * copies, size * copies
            row: Row = {
                "device": device,
                "texts": kind,
                "mb": round(size / 1e6),
                "list": _speed(ours.embed, texts, size),
            }
            row["arrow"] = _speed(ours.embed, pa.array(texts, pa.large_string()), size)
            if theirs:
                row["model2vec"] = _speed(theirs, texts, size)
                row["largest_difference"] = float(np.abs(ours.embed(texts[:5000]) - theirs(texts[:5000])).max())
            yield row


def calls(bench: Bench) -> Iterator[Row]:
    """Microseconds for one sentence. The two take turns, so that a busy machine slows both."""
    (ours, theirs), texts = _both(bench, "cpu"), _texts(bench, "sentences")[::29]
    ours.embed(texts)
    embedders = {"embedgpu": ours.embed} | ({"model2vec": theirs} if theirs else {})
    rounds = [[seconds_of(lambda: list(map(embed, texts)), 1) for embed in embedders.values()] for _ in range(9)]  # noqa: B023
    yield dict(zip(embedders, (np.median(rounds, axis=0) / len(texts) * 1e6).round(2).tolist(), strict=True))
