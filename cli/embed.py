"""`embedgpu embed`: which format the vectors get, and under which names."""

import functools
from pathlib import Path

from embedgpu.cli.commands import EmbedFlags
from embedgpu.cli.corpus import counted, load_models, require_no_failure, run_pass, task_of
from embedgpu.cli.flags import Arguments
from embedgpu.cli.inference import model_and_lines
from embedgpu.cli.training import process_group
from embedgpu.config.settings import Flags
from embedgpu.console.streams import remark
from embedgpu.curation.embedder import Embedder, NpyWriter, ids_beside
from embedgpu.curation.jobs import Job, plan
from embedgpu.curation.opening import RecordOptions
from embedgpu.curation.summary import BAD, RECORDS, SKIPPED, UNKNOWN, Counts
from embedgpu.curation.writers import Output
from embedgpu.errors import SettingsError
from embedgpu.prediction.queries import read_lines
from embedgpu.prediction.ranking import NUMBERS_PER_BATCH
from embedgpu.system import atomic
from embedgpu.system.streams import compression_named, content_ending
from embedgpu.system.threads import Cores, chunks
from embedgpu.tabular.layout import Format
from embedgpu.tabular.opening import format_named
from embedgpu.text.kinds import tables_refused


def _names_in_folder(chosen: str, name: str) -> list[str]:
    """`a.jsonl.zst` gives `a.npy` and its ids, or `a.parquet`."""
    stem = str(Path(name).with_suffix("")) if compression_named(name) else name
    if format_named(name) or content_ending(name) == ".txt":
        stem = str(Path(stem).with_suffix(""))
    if chosen == "parquet" or (not chosen and format_named(name) is Format.PARQUET):
        return [f"{stem}.parquet"]
    return [f"{stem}.npy", ids_beside(stem)]


def _is_for_parquet(path: str, chosen: str) -> bool:
    """Of a result that the user has named."""
    named = "parquet" if format_named(path) is Format.PARQUET else "npy" if path.endswith(".npy") else ""
    is_misnamed = not named and (format_named(path) or content_ending(path) in (".txt", ".vec", ".npz"))
    if compression_named(path) or is_misnamed or (chosen and named and chosen != named):
        kind = {"npy": "NumPy's .npy format", "parquet": "Parquet"}.get(chosen, "NumPy's .npy format or Parquet")
        raise SettingsError(f"embed writes {kind}, so its output should not be named '{path}'.")
    if (chosen or named) != "parquet":
        atomic.refuse_stream(path, "a .npy file starts with its length")
    return (chosen or named) == "parquet"


def _plan(model: str, inputs: list[str], own: EmbedFlags) -> list[Job]:
    jobs = plan(inputs, [own.output], functools.partial(_names_in_folder, own.format), models=[model])
    if not jobs[0].name and not _is_for_parquet(own.output, own.format):
        jobs = [jobs[0]._replace(outputs=(own.output, ids_beside(own.output)))]
        atomic.check_distinct(jobs[0].outputs, [model, *inputs])
    if own.vector_field and all(len(job.outputs) > 1 for job in jobs):
        raise SettingsError("-vectorField names a column of Parquet, and these results are .npy files.")
    return jobs


def _embed_words(arguments: Arguments[EmbedFlags]) -> tuple[Counts, int]:
    """A word's vector is looked up, and has no pooling."""
    own, inputs = arguments.own, arguments.positional[1:]
    is_plain = own == EmbedFlags(output=own.output, side=own.side) and not arguments.given.get("distributed")
    if not is_plain or len(inputs) > 1 or _is_for_parquet(own.output, ""):
        raise SettingsError("-side word takes one file with a word a line, and writes one .npy file.")
    model, source = model_and_lines(arguments)
    counts = Counts()
    with atomic.replacing(own.output) as file, NpyWriter(Output(own.output, file, Cores(1)), model.dim) as writer:
        for lines in read_lines(source, model.predictor.model, interactive=False):
            for part in chunks(len(lines.texts), NUMBERS_PER_BATCH // model.dim):
                vectors = model.word_vectors(lines.texts[part])
                writer.write(vectors)
                counts.update({RECORDS: len(vectors), UNKNOWN: int((~vectors.any(axis=1)).sum())})
    return counts, model.dim


def _report(counts: Counts, dim: int, output: str) -> None:
    text = f"Wrote {counts[RECORDS]:,} vectors of {dim} to {output}; "
    text += f"{counts[UNKNOWN]:,} are zero, for lines without a known word"
    text += f", and {counts[BAD]:,} for bad records." if counts[BAD] else "."
    remark(text + (f" Skipped {counted(counts[SKIPPED], 'file')}, done before." if counts[SKIPPED] else ""))


def run_embed(arguments: Arguments[EmbedFlags]) -> None:
    own, flags, (path, *inputs) = arguments.own, Flags(**arguments.given), arguments.positional
    if own.side == "word":
        _report(*_embed_words(arguments), own.output)
        return
    with process_group(flags.distributed) as group:
        jobs = group.from_leader(lambda: _plan(path, inputs or ["-"], own))
        (model,) = load_models([path], [arguments], jobs, group)
        tables = tables_refused(model.predictor.model.settings.label_doc)
        options = RecordOptions((own.field,), own.layout, flags.lines, id_field=own.id, tables=tables)
        embedder = Embedder(model.predictor, own.side, options, own.vector_field or "embedding")
        counts = run_pass(embedder, jobs, task_of([model], [arguments]), group)
    _report(counts, model.predictor.encoder.dim, own.output)
    require_no_failure(counts, jobs)
