"""Compile every kernel with NVRTC for each generation of cards that takes other paths. It needs no GPU."""

import itertools
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import resources
from types import SimpleNamespace
from typing import Any

import numpy as np
from cupy.cuda import nvrtc

from embedgpu.backends.gpu.compiler import compile_source
from embedgpu.backends.gpu.corpus import corpus_constants
from embedgpu.backends.gpu.dense_engine import is_dense
from embedgpu.backends.gpu.dense_shape import DenseShape
from embedgpu.backends.gpu.reading import text_constants
from embedgpu.backends.gpu.shape import choose_shape
from embedgpu.backends.gpu.source import cuda_source
from embedgpu.config.distilling import DistillSettings
from embedgpu.config.fasttext import implied_settings
from embedgpu.config.graphs import GraphSettings
from embedgpu.config.histories import HistorySettings
from embedgpu.config.settings import declaration_of
from embedgpu.core.corpus import Corpus
from embedgpu.core.encoder import Reading
from embedgpu.planning.job import Job
from embedgpu.planning.lexicon import Lexicon
from embedgpu.planning.profile import Profile
from embedgpu.planning.sampling import Census
from embedgpu.system.threads import available_cores

SHARED_MEMORY = {60: 48 << 10, 75: 64 << 10, 90: 227 << 10, 120: 99 << 10}
SETTINGS: list[dict[str, Any]] = [
    {},
    {"dim": 1, "loss": "softmax", "similarity": "dot", "adagrad": False, "neg_search_limit": 1},
    {"dim": 2048, "neg_search_limit": 1000, "dropout_lhs": 0.5},
    {"deterministic": True, "train_mode": 5, "maxn": 3},
    implied_settings("skipgram") | {"loss": "ns", "maxn": 3},
    implied_settings("cbow") | {"loss": "softmax", "deterministic": True},
    implied_settings("supervised") | {"loss": "ova"},
    implied_settings("supervised") | {"loss": "hs"},
    implied_settings("skipgram") | {"loss": "hs", "maxn": 6},
    {"dim": 300},
    {"loss": "softmax", "popularity": True, "every_item": True, "neg_search_limit": 256, "dim": 256},
    {"loss": "fullSoftmax", "dim": 256},
    {"loss": "fullSoftmax", "dim": 400, "file_format": "labelDoc"},
    {"loss": "softmax", "popularity": True, "neg_search_limit": 4096, "deterministic": True},
]
GRAPHS: list[dict[str, Any]] = [{"dim": 2048}, {"dim": 10, "deterministic": True}]


def train_constants(
    capability: int, settings: dict[str, Any], serial: bool, outputs: int = 700, declaration: Any = None
) -> dict[str, int]:
    shared, ones = SHARED_MEMORY[capability], np.ones(1)
    card = SimpleNamespace(
        capability=capability, multiprocessors=56, shared_per_block=shared, shared_per_multiprocessor=shared + 1024,
        l2_bytes=4 << 20, nvrtc_version=nvrtc.getVersion(),
    )  # fmt: skip
    census, profile = Census(10**6, 0, 1), Profile(ones, ones, ones, ones, 40, 1, 1)
    lexicon = Lexicon.none()._replace(expanded=settings.get("maxn", 0), outputs=outputs)
    job = Job(
        (declaration or declaration_of(settings))(**settings),
        Corpus(ones, ones, ones, ones, ones),
        None,
        census,
        profile,
        10**5,
        serial,
        lexicon,
    )
    return (DenseShape.of(job.settings, card) if is_dense(job) else choose_shape(job, card))._asdict()


def reading_constants() -> list[dict[str, int]]:
    plain = dict.fromkeys(Reading._fields, 0) | {"separators": 1 << 32, "ngrams": 1, "minn": 1}
    subwords = {"maxn": 5, "bucket": 2_000_000, "fasttext": True}
    shapes = [({"empty_tokens": True}, 100, 112), (subwords | {"unit_words": True, "in_pieces": True}, 2050, 2050)]
    shapes.append((subwords | {"ends_lines": True, "ngrams": 3}, 2, 2))
    shapes.append((subwords | {"ends_lines": True, "ngrams": 2, "pruned": True}, 16, 16))
    return [text_constants(SimpleNamespace(**plain | changes), dim, pitch) for changes, dim, pitch in shapes]


def compiles(name: str, capability: int, constants: dict[str, int]) -> bool:
    try:
        compile_source(nvrtc, cuda_source(name, constants), capability)
    except RuntimeError as error:
        print(f"{name} for sm_{capability} with {constants}:\n{error}")
        return False
    return True


def main() -> int:
    names = [file.name for file in resources.files("embedgpu.cuda_kernels").iterdir() if file.name.endswith(".cu")]
    builds = []
    for name, capability in itertools.product(names, SHARED_MEMORY):
        shapes = [train_constants(capability, each, serial=False) for each in SETTINGS]
        shapes.append(train_constants(capability, {}, serial=True))
        shapes.append(train_constants(capability, implied_settings("supervised"), serial=False, outputs=2))
        shapes.append(train_constants(capability, {"dim": 384}, serial=False, declaration=DistillSettings))
        shapes.append(train_constants(capability, {"dim": 128}, serial=False, declaration=HistorySettings))
        variants = {
            "train.cu": [shape for shape in shapes if "fused" not in shape],
            "dense.cu": [shape for shape in shapes if "fused" in shape],
            "triples.cu": [
                train_constants(capability, each, serial=False, declaration=GraphSettings) for each in GRAPHS
            ],
            "text.cu": reading_constants(),
            "centroids.cu": [{"dim": 100, "run": 2}, {"dim": 301, "run": 100}],
            "corpus.cu": [corpus_constants(ends_lines=True)],
        }.get(name, [{}])
        builds += [(name, capability, constants) for constants in variants]
    with ProcessPoolExecutor(available_cores()) as pool:
        results = list(pool.map(compiles, *zip(*builds, strict=True)))
    print(f"NVRTC {nvrtc.getVersion()}: {sum(results)} of {len(results)} kernel builds succeeded")
    return int(not (results and all(results)))


if __name__ == "__main__":
    sys.exit(main())
