"""The dense step on threads, and when it is chosen."""

from typing import Any

import numpy as np

from embedgpu.backends.cpu.catalogue import CatalogueWorkspace, train_histories
from embedgpu.backends.cpu.dense import train_waves
from embedgpu.backends.cpu.dense_workspace import DenseWorkspace, Layout
from embedgpu.backends.cpu.engine import THREADS_OF_A_WAVE, CpuEngine
from embedgpu.backends.cpu.row_softmax import GROUP
from embedgpu.backends.cpu.row_sums import RowSums
from embedgpu.backends.cpu.triples import TripleWorkspace, train_triples
from embedgpu.compiled.simd import LANES
from embedgpu.core.tables import Tables
from embedgpu.planning.job import LARGEST_TILE, SMALLEST_TILE, Job, Rule
from embedgpu.planning.sampling import Sampler
from embedgpu.planning.waves import Keys, Waves
from embedgpu.system.threads import usable_threads

_OUTPUTS_PER_THREAD = 40
_SMALLEST_PART = 24  # Keys. Each part has its own gradient of every example, and those must be added up.
_WIDEST_STRIP = 256  # Examples. Their vectors then stay in a core's own cache.
_MOST_SCORES = 1 << 26  # Of a strip.
_HISTORIES_IN_A_GROUP = 24  # Whole blocks of a product. Each group reads all the keys.


class DenseCpuEngine(CpuEngine):
    def __init__(self, job: Job, tables: Tables) -> None:
        super().__init__(job, tables)
        self._negatives = job.negatives
        self._dense = DenseWorkspace.empty(self._layout, self._weights.stride)

    def _plan(self, job: Job, threads: int) -> None:
        strip = min(_WIDEST_STRIP, max(LARGEST_TILE, _MOST_SCORES // max(1, job.negatives)))
        waves = Waves.of(job, widest=strip, tile_size=SMALLEST_TILE)
        self.in_waves, self.tile_size, self.most_tiles = True, waves.tile_size, waves.most_tiles
        group = min(SMALLEST_TILE, waves.tile_size)
        groups = -(-waves.examples // group)
        drawn_per_group = -(-job.negatives // groups) if waves.keys is Keys.DRAWN else 0
        keys = groups * (group + drawn_per_group) if waves.keys.are_bags else job.lexicon.outputs
        # The parts decide the order of sums.
        parts = max(1, min(THREADS_OF_A_WAVE if job.settings.deterministic else threads, keys // _SMALLEST_PART))
        self._layout = Layout(
            group=group,
            groups=groups,
            groups_per_strip=min(groups, strip // group),
            keys_are_bags=waves.keys.are_bags,
            drawn_per_group=drawn_per_group,
            keys=keys,
            parts=parts,
        )
        self._threads, self._stacked = min(threads, max(parts, groups)), groups

    def _drawn_at_once(self, staged: Sampler) -> Sampler:
        return staged._replace(tile_size=self._layout.group, negatives=self._layout.drawn_per_group)

    def _threads_for(self, tiles_at_once: int) -> int:
        return self._threads if self._layout.keys_are_bags else min(self._threads, tiles_at_once)

    def _scratch_bytes(self, job: Job, stride: int) -> int:
        layout = self._layout
        strip = layout.group * layout.groups_per_strip + 2 * LANES
        key_vectors = 3 if layout.keys_are_bags else 1  # A bag also has a gradient, and a place in its group.
        vectors = layout.keys * key_vectors + (layout.parts + 2) * strip + layout.groups * (3 * layout.group + 4)
        return 4 * (layout.keys * strip + vectors * stride)

    def _train_tiles(self, *arguments: Any) -> tuple[int, int]:
        return train_waves(self._dense, *arguments[:-1])

    def run(self, staged: Sampler, rule: Rule, first: int, stop: int) -> np.ndarray:
        """Validation data draws as many keys as the training data, for which there is room."""
        return super().run(staged._replace(negatives=self._negatives), rule, first, stop)


class CatalogueCpuEngine(CpuEngine):
    """For whole histories."""

    def __init__(self, job: Job, tables: Tables) -> None:
        super().__init__(job, tables)
        stride, threads = self._weights.stride, self._threads
        sums = RowSums.empty(tables.rows, stride, threads)
        self._dense = CatalogueWorkspace.empty(self._stacked * self._group, job.negatives, stride, threads, sums)

    def _plan(self, job: Job, threads: int) -> None:
        self.in_waves, self.most_tiles = True, 1
        self.tile_size = Waves.of(job, _WIDEST_STRIP, SMALLEST_TILE).tile_size
        self._group = min(_HISTORIES_IN_A_GROUP, self.tile_size)
        self._stacked = -(-self.tile_size // self._group)
        self._threads = min(threads, self._stacked, job.negatives)

    def _drawn_at_once(self, staged: Sampler) -> Sampler:
        return staged._replace(tile_size=self._group, negatives=0)

    def _threads_for(self, tiles_at_once: int) -> int:
        return self._threads

    def _scratch_bytes(self, job: Job, stride: int) -> int:
        examples = self._stacked * self._group
        return 4 * (job.negatives * examples + stride * (2 * job.negatives + 5 * examples + job.table_rows))

    def _train_tiles(self, *arguments: Any) -> tuple[int, int]:
        return train_histories(self._dense, *arguments[:-1])


class TripleCpuEngine(CpuEngine):
    """For a graph."""

    def __init__(self, job: Job, tables: Tables) -> None:
        super().__init__(job, tables)
        self._dense = TripleWorkspace.empty(job, self._groups * GROUP, self._weights.stride, self._threads)

    def _plan(self, job: Job, threads: int) -> None:
        self.in_waves, self.most_tiles, self._stacked = True, 1, 1
        self.tile_size = min(job.settings.batch_size, job.census.pairs)
        self._groups = -(-self.tile_size // GROUP)
        self._threads = min(threads, self._groups)

    def _drawn_at_once(self, staged: Sampler) -> Sampler:
        return staged._replace(tile_size=1, negatives=0)  # It has no bags.

    def _threads_for(self, tiles_at_once: int) -> int:
        return self._threads

    def _scratch_bytes(self, job: Job, stride: int) -> int:
        examples, keys = self._groups * GROUP, job.negatives + job.lexicon.first_output
        return 4 * (keys * examples + stride * (keys + 9 * examples + job.table_rows))

    def _train_tiles(self, *arguments: Any) -> tuple[int, int]:
        sampler, weights, rule, _, _, barrier, thread, first, _ = arguments
        return train_triples(self._dense, sampler, weights, rule, barrier, thread, first)


def engine_for(job: Job, tables: Tables) -> CpuEngine:
    """Threads meet several times a wave, which pays only if the outputs are most of the work, and give each enough."""
    if job.settings.training_loss.splits_histories:
        return CatalogueCpuEngine(job, tables)
    if job.settings.training_loss.has_operator:
        return TripleCpuEngine(job, tables)
    threads = 1 if job.settings.deterministic else usable_threads(job.settings.thread)  # Waves meet in any case.
    is_dense = job.is_dense(max(_OUTPUTS_PER_THREAD * threads, job.profile.lhs_size))
    return (DenseCpuEngine if is_dense else CpuEngine)(job, tables)
