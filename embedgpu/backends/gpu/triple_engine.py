"""The dense step for a graph on a GPU: the stages of `triples.cu`, wave after wave."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.gpu.dense_engine import INPUT_BYTES, DenseGpuEngine, workspace_of
from embedgpu.backends.gpu.products import Layouts, StoredProducts, WaveCall, padded
from embedgpu.backends.gpu.source import Packed
from embedgpu.planning.job import Job, Rule
from embedgpu.planning.sampling import Sampler

_KERNELS = "encode_triples", "encode_keys", "differentiate_triples", "update_keys"
# Those of a `DenseWorkspace` that only bags need.
_UNUSED: Layouts = {"bags": ((0,), np.uint8), "fingerprints": ((0,), np.uint64)} | dict.fromkeys(
    ["vectors", "portion_sums", "input_offsets", "input_riders", "key_riders"], ((0,), np.float32)
)


class _Softmax(NamedTuple):
    """That over the entities, or that over the relations."""

    first_row: int
    rows: int
    keys: int
    products: StoredProducts
    arrays: dict[str, Any]

    @property
    def is_drawn(self) -> bool:
        return self.keys < self.rows


class TripleGpuEngine(DenseGpuEngine):
    def _plan(self, job: Job) -> None:
        self.tile_size, self.most_tiles = min(job.settings.batch_size, job.census.pairs), 1
        self._kernels = {name: self._gpu.kernel(self.shape.source, name, self.shape._asdict()) for name in _KERNELS}

    def _allocate_scratch(self) -> None:
        job, relations = self._job, self._job.lexicon.first_output
        of_rows = self._allocate(self._layouts_of_sums(job.table_rows) | _UNUSED, "Summing the rows' gradients")
        self._scratch = SimpleNamespace(
            entities=self._softmax(relations, job.lexicon.outputs, job.negatives, of_rows),
            relations=self._softmax(0, relations, relations, of_rows),
            waves=self._allocate_waves(),
        )

    def _softmax(self, first_row: int, rows: int, keys: int, of_rows: dict[str, Any]) -> _Softmax:
        products = StoredProducts(self._gpu, self.shape, self.tile_size, keys)
        layouts = products.layouts | {
            "examples": ((self.tile_size, INPUT_BYTES), np.uint8),
            "listed": ((keys + 2 * self.tile_size,), np.int32),
            "key_offsets": ((padded(keys),), np.float32),
        }
        return _Softmax(first_row, rows, keys, products, of_rows | self._allocate(layouts, f"Scoring {keys:,} keys"))

    def _step_of(self, softmax: _Softmax, staged: Sampler, rule: Rule) -> SimpleNamespace:
        lexicon = staged.lexicon._replace(first_output=softmax.first_row, outputs=softmax.rows)
        sampler = staged._replace(lexicon=lexicon, negatives=softmax.keys, every_output=not softmax.is_drawn)
        dense = workspace_of(softmax.arrays, self._gpu, portions=1)
        return SimpleNamespace(sampler=sampler, weights=self._weights, rule=rule, dense=dense)

    def _begin(self, staged: Sampler, rule: Rule) -> Packed:
        softmaxes = self._scratch.entities, self._scratch.relations
        entities, relations = (self._step_of(softmax, staged, rule) for softmax in softmaxes)
        as_step, _, as_second_step = self._kernels["encode_triples"].parameters
        self._steps, self._of_relations = (
            [as_step.pack(entities), as_step.pack(relations)],
            as_second_step.pack(relations),
        )
        for softmax, step in zip(softmaxes, self._steps, strict=True):
            if not softmax.is_drawn:  # A merge may have changed their rows.
                self._launch("encode_keys", softmax.keys, step, self._slots[0])
        return self._steps[0]

    def _launch_waves(self, step: Packed, rule: Rule, waves: np.ndarray) -> None:
        entities, relations, examples = self._scratch.entities, self._scratch.relations, self.tile_size
        for wave in self._slots[: len(waves)]:
            self._launch("encode_triples", examples, step, wave, self._of_relations)
            if entities.is_drawn:
                self._launch("encode_keys", entities.keys, step, wave)
            call = WaveCall(step, wave, examples, entities.keys, rule.learns, to_bits=1 / math.log(2))
            entities.products.forward(call, entities.arrays)
            if rule.relation_weight:
                relations.products.forward(call._replace(step=self._steps[1], keys=relations.keys), relations.arrays)
            self._launch("differentiate_triples", examples, step, wave, self._of_relations)
            if rule.learns:
                self._launch("update_keys", entities.keys + (2 * examples if entities.is_drawn else 0), step, wave)
                self._launch("update_keys", relations.keys, self._steps[1], wave)
