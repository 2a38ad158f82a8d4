"""The files of TensorFlow's Embedding Projector."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from embedgpu.core.model_data import ModelData
from embedgpu.formats.rows import format_numbers
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath
from embedgpu.system.threads import chunks

_CONFIG = b'embeddings {\n  tensor_name: "embedgpu"\n  tensor_path: "vectors.tsv"\n  metadata_path: "metadata.tsv"\n}\n'


def _metadata_line(model: ModelData, row: int) -> bytes:
    name = " ".join(str(model.name_of(row)).encode(errors="surrogateescape").decode(errors="backslashreplace").split())
    kind = "word" if row < model.dictionary.word_count else "label"
    return f"{name or '(empty)'}\t{kind}\t{model.dictionary.counts[row]}\n".encode()


def save_for_projector(model: ModelData, folder: FilePath, inputs: Iterable[FilePath] = ()) -> list[FilePath]:
    """Write the vectors, their names and the configuration into a folder. None may replace one of the `inputs`."""
    rows = len(model.dictionary)
    atomic.make_folder(folder)
    vectors = (
        b"%s\n" % line[1:]
        for part in chunks(rows, 4096)
        for line in format_numbers(model.symbol_vectors(np.arange(part.start, part.stop)), b"\t")
    )
    metadata = [b"symbol\tkind\tcount\n", *(_metadata_line(model, row) for row in range(rows))]
    contents = {"vectors.tsv": vectors, "metadata.tsv": metadata, "projector_config.pbtxt": [_CONFIG]}
    paths: list[FilePath] = [Path(folder, name) for name in contents]
    atomic.check_outputs(paths, inputs)
    atomic.write_files(dict(zip(paths, contents.values(), strict=True)))
    return paths
