"""The dense step on a GPU: the stages of `dense.cu`, wave after wave."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from embedgpu.backends.gpu.dense_shape import DenseShape
from embedgpu.backends.gpu.device import Gpu, blocks_for
from embedgpu.backends.gpu.engine import GpuEngine
from embedgpu.backends.gpu.products import (
    FusedProducts,
    Layouts,
    NoProducts,
    Products,
    StoredProducts,
    WaveCall,
    padded,
)
from embedgpu.backends.gpu.shape import BAG_BYTES
from embedgpu.backends.gpu.source import Packed, struct_layout
from embedgpu.core.tables import Tables
from embedgpu.planning.job import LARGEST_TILE, Job, Rule
from embedgpu.planning.sampling import Sampler
from embedgpu.planning.waves import Keys, Waves
from embedgpu.system.threads import chunks

_FEWEST_OUTPUTS = 32  # With fewer, fastText's losses take the tiled step.
_WIDEST_WAVE = 4224  # Examples: whole groups of queries, whether those have 128 or 192.
_TILES_PER_WAVE = 132  # Where tiles can be so small. A slow start begins with one.
_SHORTEST_PORTION, _LONGEST_PORTION = 4, 10  # Features, in a bag of average length.
_RESIDENT_THREADS = 1024  # On a multiprocessor.
_WAVES_AT_ONCE = 32  # Their launches are recorded once, and then replayed with one call.
_SETTLING_BLOCKS = 8  # For each multiprocessor.
INPUT_BYTES = 28
_KERNELS_OF_KEYS = {
    Keys.OUTPUTS: ["encode_outputs", "differentiate", "update_outputs"],
    Keys.BATCH: ["match_keys", "differentiate"],
    Keys.DRAWN: ["match_keys", "differentiate"],
    Keys.TARGETS: ["pull_to_targets"],
    Keys.CATALOGUE: ["encode_items", "weigh_answers", "differentiate_histories", "update_items", "update_features"],
}
_LOSS_OF_KEYS = {Keys.TARGETS: "pull_to_targets", Keys.CATALOGUE: "differentiate_histories"}


def is_dense(job: Job) -> bool:
    return job.is_dense(fewest_outputs=max(_FEWEST_OUTPUTS, job.profile.lhs_size / 3))


def workspace_of(arrays: dict[str, Any], gpu: Gpu, portions: int) -> SimpleNamespace:
    """The `DenseWorkspace` of `dense.cuh`."""
    inputs, keys = (
        SimpleNamespace(**{field: arrays[f"{name}_{field}"] for field in ("halves", "offsets", "riders", "sums")})
        for name in ("input", "key")
    )
    return SimpleNamespace(**arrays, inputs=inputs, keys=keys, product_blocks=gpu.multiprocessors, portions=portions)


class DenseGpuEngine(GpuEngine):
    in_waves = True

    def __init__(self, gpu: Gpu, job: Job, tables: Tables, shape: DenseShape | None = None) -> None:
        self.shape = shape or DenseShape.of(job.settings, gpu)
        self._subwarps = self.shape.threads // self.shape.lanes
        super().__init__(gpu, job, tables, self.shape.source, self.shape)

    def _plan(self, job: Job) -> None:
        gpu, shape = self._gpu, self.shape
        waves = Waves.of(job, _WIDEST_WAVE, min(LARGEST_TILE, blocks_for(job.safe_concurrency, _TILES_PER_WAVE)))
        self.tile_size, self.most_tiles = waves.tile_size, waves.most_tiles
        self._keys = waves.keys
        names = ["encode", "update_bags", *_KERNELS_OF_KEYS[waves.keys]]
        names += ["settle_rows"] if shape.lists_rows else []
        self._kernels = {name: gpu.kernel("dense.cu", name, shape._asdict()) for name in names}
        self._portions = self._count_portions(job, waves.examples)
        self._recording: tuple[bytes, Any] | None = None

    def _count_portions(self, job: Job, examples: int) -> int:
        """Into which a bag is cut: short ones if subwarps would idle, and otherwise enough to shorten the longest."""
        settings, profile = job.settings, job.profile
        # These go by a feature's place in its whole bag.
        if self.shape.subwords or settings.traits.learns_words or self.shape.histories:
            return 1
        features = max(profile.lhs_size, profile.rhs_size if self._keys.are_bags else 0)
        before_dropout = features / max(0.05, 1 - settings.dropout_lhs)
        resident = self._gpu.multiprocessors * _RESIDENT_THREADS // self.shape.lanes
        for_idlers = min(features / _SHORTEST_PORTION, resident / self._count_pooled_bags(examples))
        portions = max(1, int(for_idlers), int(features / _LONGEST_PORTION), int(before_dropout / self.shape.lanes))
        return min(self._subwarps, 1 << portions.bit_length() - 1)

    def _count_keys(self, examples: int) -> int:
        return self._job.negatives + (examples if self._keys.are_bags else 0)

    def _count_pooled_bags(self, examples: int) -> int:
        return examples + (self._count_keys(examples) if self._keys.are_bags else 0)

    def _layouts_of_sums(self, count: int) -> Layouts:
        sum_bytes = 32 if self.shape.deterministic else 16  # sizeof(AnswerSum)
        return {"answer_sums": ((count, self.shape.chunks + 1, sum_bytes), np.uint8), "is_answer": ((count,), np.bool_)}

    def _layouts(self, examples: int, keys: int) -> Layouts:
        chunks_of_row, pooled = self.shape.chunks, self._count_pooled_bags(examples)
        summed = self._job.table_rows if self.shape.histories else keys
        return (
            self._products.layouts
            | self._layouts_of_sums(summed)
            | {
                "bags": ((max(2 * examples, pooled), BAG_BYTES), np.uint8),
                "vectors": ((pooled, chunks_of_row, 4), np.float32),
                "portion_sums": (
                    (pooled * self._portions if self._portions > 1 else 0, chunks_of_row + 1, 4),
                    np.float32,
                ),
                "examples": ((examples, INPUT_BYTES), np.uint8),
                "fingerprints": ((keys if self._keys.are_bags else 0,), np.uint64),
                "listed": ((summed if self.shape.histories else 0,), np.int32),
                "input_riders": ((padded(examples),), np.float32),
                "key_riders": ((padded(keys),), np.float32),
                "input_offsets": ((padded(examples),), np.float32),
                "key_offsets": ((padded(keys),), np.float32),
            }
        )

    def _allocate_scratch(self) -> None:
        gpu, examples = self._gpu, self.most_tiles * self.tile_size
        keys = self._count_keys(examples)
        kind = FusedProducts if self.shape.fused else StoredProducts
        self._products: Products = NoProducts() if self._keys is Keys.TARGETS else kind(gpu, self.shape, examples, keys)
        arrays = self._allocate(self._layouts(examples, keys), f"Scoring {keys:,} candidates")
        workspace = workspace_of(arrays, gpu, self._portions)
        self._scratch = SimpleNamespace(arrays=arrays, workspace=workspace, waves=self._allocate_waves())

    def _allocate(self, layouts: Layouts, purpose: str) -> dict[str, Any]:
        size = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layouts.values())
        self._require_memory(size, purpose, self._job.cure_for_scratch)
        return {name: self._gpu.zeros(shape, dtype) for name, (shape, dtype) in layouts.items()}

    def _allocate_waves(self) -> Any:
        """The list of waves. `_slots` gets each of its places as an argument."""
        waves = self._gpu.empty((_WAVES_AT_ONCE, struct_layout("dense.cu", "Wave").itemsize), np.uint8)
        wave_parameter = next(iter(self._kernels.values())).parameters[1]
        self._slots = [wave_parameter.pack(waves[slot]) for slot in range(_WAVES_AT_ONCE)]
        return waves

    def _launch(self, name: str, subwarps: int, *arguments: Packed) -> None:
        self._kernels[name].launch(blocks_for(subwarps, self._subwarps), self.shape.threads, *arguments)

    def _launch_wave(self, step: Packed, rule: Rule, slot: int, examples: int) -> None:
        wave, keys = self._slots[slot], self._count_keys(examples)
        call = WaveCall(step, wave, examples, keys, rule.learns, float(rule.inverse_temperature) / math.log(2))
        portions = self._count_pooled_bags(examples) * self._portions
        self._launch("encode", portions, step, wave)
        if self._keys.are_bags:
            self._launch("match_keys", padded(keys), step, wave)
        if self._keys is Keys.CATALOGUE:
            self._launch("encode_items", keys, step, wave)
            self._launch("weigh_answers", examples, step, wave)
        self._products.forward(call, self._scratch.arrays)
        self._launch(_LOSS_OF_KEYS.get(self._keys, "differentiate"), padded(examples), step, wave)
        if not rule.learns:
            return
        self._products.backward(call)
        self._launch("update_bags", portions, step, wave)
        whole_card = _SETTLING_BLOCKS * self._gpu.multiprocessors * self._subwarps
        if self.shape.lists_rows:
            self._launch("settle_rows", whole_card, step, wave)
        if self._keys is Keys.CATALOGUE:
            self._launch("update_items", whole_card, step, wave)
        if len(self._job.lexicon.item_features.rows):
            self._launch("update_features", whole_card, step, wave)
        if self._keys is Keys.OUTPUTS:
            self._launch("update_outputs", keys, step, wave)

    def _recorded(self, step: Packed, rule: Rule) -> Any:
        """The launches for every slot, with room for a full wave in each."""

        def launch_all() -> None:
            for slot in range(_WAVES_AT_ONCE):
                self._launch_wave(step, rule, slot, rule.tiles_at_once * self.tile_size)

        if not self._recording or self._recording[0] != step.bytes:
            self._recording = step.bytes, self._gpu.record(launch_all)
        return self._recording[1]

    def _launch_waves(self, step: Packed, rule: Rule, waves: np.ndarray) -> None:
        if self._products.can_be_recorded and 2 * len(waves) > _WAVES_AT_ONCE:
            self._recorded(step, rule).launch()
        else:
            for slot, examples in enumerate(waves["examples"].tolist()):
                self._launch_wave(step, rule, slot, examples)

    def _train(self, step: Packed, rule: Rule, waves: np.ndarray) -> np.ndarray:
        """Returns the losses of up to `_WAVES_AT_ONCE` waves. The slots after them are empty."""
        listed = np.zeros(_WAVES_AT_ONCE, waves.dtype)
        listed[: len(waves)] = waves
        self._scratch.waves.set(listed.view(np.uint8).reshape(_WAVES_AT_ONCE, -1))
        self._launch_waves(step, rule, waves)
        return self._scratch.waves.get().view(waves.dtype)["loss"][: len(waves), 0]

    def _list_waves(self, staged: Sampler, rule: Rule, first: int, stop: int) -> np.ndarray:
        """A wave ends where its epoch or the range does."""
        starts, tile = [], first
        while tile < stop:
            starts.append(tile)
            place = tile % staged.tiles
            tile += min(staged.tiles - place, rule.tiles_at_once - place % rule.tiles_at_once)
        waves = np.zeros(len(starts), struct_layout("dense.cu", "Wave"))
        waves["first_tile"] = starts
        waves["examples"] = np.diff([*starts, stop]) * self.tile_size
        waves["rate"] = rule.start_rate - waves["first_tile"] * rule.rate_drop
        return waves

    def _begin(self, staged: Sampler, rule: Rule) -> Packed:
        """Prepare for a range of waves, and return their `Step`."""
        sampler = staged._replace(negatives=self._job.negatives)
        fields = SimpleNamespace(sampler=sampler, weights=self._weights, rule=rule, dense=self._scratch.workspace)
        step = self._kernels["encode"].parameters[0].pack(fields)
        if self._keys is Keys.OUTPUTS:  # A merge may have changed their rows.
            self._launch("encode_outputs", padded(self._job.negatives), step)
        return step

    def run(self, staged: Sampler, rule: Rule, first: int, stop: int) -> np.ndarray:
        epochs, waves = staged.epochs_of(first, stop), self._list_waves(staged, rule, first, stop)
        if not len(waves):
            return np.zeros(len(epochs))
        with self._gpu.active():
            step = self._begin(staged, rule)
            losses = [self._train(step, rule, waves[part]) for part in chunks(len(waves), _WAVES_AT_ONCE)]
        return np.bincount(waves["first_tile"] // staged.tiles - epochs.start, np.concatenate(losses), len(epochs))
