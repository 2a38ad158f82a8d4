"""fastText's own way to quantise: keep the longest rows, and let the others vanish from the texts."""

from dataclasses import replace

import numpy as np

from embedgpu.config.fasttext import QuantizeOptions
from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import CODES
from embedgpu.core.tables import Side
from embedgpu.errors import ResourceError, SettingsError
from embedgpu.formats import fasttext, matrices
from embedgpu.formats.binary import entry_sizes
from embedgpu.quantization.plan import PLAIN, USUAL_RUN, Plan
from embedgpu.quantization.pruning import with_longest_description
from embedgpu.quantization.worth import lengths_of


def _worths(model: ModelData) -> np.ndarray:
    """The rows' lengths, but the end of a line is worth most."""
    lengths = lengths_of(model, Side.LEFT)
    lengths[model.dictionary.end_row : model.dictionary.end_row + 1] = np.inf
    return lengths


def _worthiest(worths: np.ndarray, count: int) -> np.ndarray:
    """In falling order. Among equals, the first row leads."""
    count = min(count, len(worths))
    rows = np.flatnonzero(worths >= np.partition(worths, -count)[-count])
    return rows[np.argsort(-worths[rows], kind="stable")[:count]]


def _rows_within(size: int, model: ModelData, worths: np.ndarray, plan: Plan, options: QuantizeOptions) -> int:
    """The most with which the `.ftz` has at most `size` bytes."""
    regions, dim, entries = model.tables.regions, model.settings.dim, entry_sizes(model.dictionary)
    empty, one = (matrices.matrix_bytes(rows, dim, plan.feature_run, options.qnorm) for rows in (0, 1))
    labels = matrices.matrix_bytes(regions.labels, dim, plan.label_run, options.qnorm)
    model = with_longest_description(model)
    retrained = model.with_settings(replace(model.settings, lr=options.lr, seed=options.seed))
    trailer = max(map(fasttext.ftz_trailer_bytes, (model, retrained)))
    fixed = fasttext.HEADER_BYTES + entries[regions.words :].sum() + empty + labels + trailer
    costs = np.append(entries[: regions.words], np.full(regions.buckets, matrices.KEPT_BUCKET_BYTES)) + one - empty
    sizes = fixed + np.cumsum(costs[_worthiest(worths, max(CODES, size // (one - empty)))])
    least = sizes[:CODES][-1]
    if size < least:
        raise ResourceError(f"With -dim {dim}, a model takes {least:,} bytes or more. Allow a larger size.")
    return int(np.searchsorted(sizes, size, "right"))


def plan_as_fasttext(model: ModelData, options: QuantizeOptions) -> Plan:
    worths = _worths(model)
    plan = Plan(
        kept=np.arange(len(worths)),
        feature_run=options.dsub or USUAL_RUN,
        label_run=USUAL_RUN if options.qout else PLAIN,  # fastText's -dsub is only for the inputs.
        sides=[Side.LEFT],
        has_blank_row=False,
        folds_into_words=False,
        keeps_scores=True,
        as_fasttext=True,
    )
    rows = min(len(worths), options.cutoff) if options.cutoff > 0 else len(worths)
    if rows < min(CODES, len(worths)):
        raise SettingsError(f"-cutoff must keep {CODES} rows of words and buckets or more, as in fastText.")
    if options.most_bytes is not None:
        rows = min(rows, _rows_within(options.most_bytes, model, worths, plan, options))
    if options.cutoff == 0 and rows < len(worths):
        raise ResourceError("With -cutoff 0, the model keeps every row, and these do not fit. Allow a larger size.")
    if rows == len(worths):
        return plan
    return plan._replace(kept=np.sort(_worthiest(worths, rows)), keeps_scores=False)
