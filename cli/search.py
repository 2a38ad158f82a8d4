"""`embedgpu index` and `embedgpu search`."""

import dataclasses
import json
import os
from typing import Any

import numpy as np

import embedgpu
from embedgpu.backends.choice import require_device
from embedgpu.cli.commands import DocumentFlags, IndexFlags, SearchFlags
from embedgpu.cli.corpus import counted
from embedgpu.cli.flags import Arguments, UsageError
from embedgpu.cli.inference import Results, lines_to_predict
from embedgpu.config.settings import Flags
from embedgpu.console.streams import emit, remark, say, status_on_stderr
from embedgpu.errors import DataError, SettingsError
from embedgpu.evaluation.retrieval import RetrievalMetrics
from embedgpu.formats.index import holds_index
from embedgpu.formats.names import require_fitting_name
from embedgpu.model import Model
from embedgpu.prediction import feeds
from embedgpu.prediction.candidates import lines_in
from embedgpu.prediction.document_index import Index, content_of
from embedgpu.prediction.documents import Columns, read_documents
from embedgpu.system import atomic, folders
from embedgpu.system.paths import FilePath
from embedgpu.system.streams import named_failure
from embedgpu.text.source import Source

_USUAL_K = 10


def _table(own: DocumentFlags) -> dict[str, Any]:
    """The keywords that describe it."""
    layout = {"header": own.header, "separator": own.separator, "escape": own.escape, "encoding": own.encoding}
    return {"field": own.field, "id_field": own.id} | layout


def _weight(text: str) -> Any:
    """A number if it is one, and None if it was not given. `Model.index` refuses any word but auto."""
    try:
        return float(text)
    except ValueError:
        return text or None


def _load_model(arguments: Arguments[Any]) -> Model:
    require_device(Flags(**arguments.given))
    return embedgpu.load(arguments.positional[0], **arguments.settings)


def _check_output(output: FilePath | None, read: FilePath | None) -> None:
    """The command line's own guard does not look into folders."""
    if output:
        atomic.check_output(output, [file.path for file in folders.list_files(read).files] if read else [])


def _require_index(path: FilePath) -> None:
    folders.require_readable(os.fspath(path))
    if not holds_index(path):
        raise DataError(f"'{path}' is not an index. Make one with `embedgpu index`.")


def _vectors(path: FilePath | None) -> np.ndarray | None:
    if not path:
        return None
    try:
        with named_failure(path):
            return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise DataError(f"'{path}' is not an array of numbers in NumPy's .npy format.") from error


def _updated(model: Model, documents: str | None, own: IndexFlags) -> Index:
    assert own.update
    _require_index(own.update)
    index = model.index(own.update, lexical_weight=_weight(own.lexical_weight), language=own.language or "auto")
    if own.remove:
        lines = lines_in(dataclasses.replace(Source.single(own.remove), refused=()), model.predictor.model)
        index.remove([line.strip() for line in lines if line.strip()])
    if documents:
        index.add(documents, vectors=_vectors(own.vectors), **_table(own))
    return index


def run_index(arguments: Arguments[IndexFlags]) -> None:
    own, documents = arguments.own, (*arguments.positional, None)[1]
    output = own.output or own.update
    if not output:
        raise UsageError("-output or -update must be given.")
    if own.remove and not own.update:
        raise UsageError("-remove needs -update, which names the index.")
    if not (documents or own.update):
        raise UsageError("The documents must be given: a file, a folder, or - for standard input.")
    if not documents and (own.vectors or Columns.of(_table(own)) != Columns()):
        raise UsageError("-vectors, -field and the like describe documents, and none are given.")
    require_fitting_name(output, "An index")
    _check_output(output, documents)
    model = _load_model(arguments)
    if own.update:
        index = _updated(model, documents, own)
    else:
        weight = _weight(own.lexical_weight or "auto")
        index = model.index(
            documents, vectors=_vectors(own.vectors), lexical_weight=weight, language=own.language or "auto",
            **_table(own),
        )  # fmt: skip
    index.save(output)
    bm25 = f", with a lexical weight of {index.lexical_weight:g} and the language {index.language}"
    remark(f"Wrote {counted(len(index), 'document')} to {output}{bm25 if index.lexical_weight else ''}.")


def _report(metrics: RetrievalMetrics, path: FilePath | None) -> None:
    at_k = f"@{metrics.k}" if metrics.k > 0 else ""
    with status_on_stderr(path == "-"):
        say(
            f"queries\t{metrics.queries}",
            f"nDCG{at_k}\t{metrics.ndcg_at_k:.4f}",
            f"recall{at_k}\t{metrics.recall_at_k:.4f}",
            f"precision{at_k}\t{metrics.precision_at_k:.4f}",
            f"MRR{at_k}\t{metrics.mrr:.4f}",
        )
    if path:
        fields = vars(metrics) | {"per_query": {str(query): each for query, each in metrics.per_query.items()}}
        text = json.dumps(fields, indent=1).encode() + b"\n"
        if path == "-":
            emit(text)
        else:
            atomic.write_files({path: [text]})


def _check_search(own: SearchFlags, flags: Flags, typed: list[str]) -> None:
    if typed and (own.queries or own.qrels or Columns.of(_table(own)) != Columns()):
        raise UsageError("Queries on the command line take no -queries, no -qrels, and no flag for a table.")
    if own.qrels and (own.output or own.format or own.scores_only):
        raise SettingsError("With -qrels, search prints metrics and lists no documents. -json PATH writes the metrics.")
    if flags.json and not own.qrels:
        raise SettingsError("-json writes the metrics of -qrels. For documents in JSON Lines, give -format jsonl.")
    _check_output(own.output or (None if flags.json == "-" else flags.json), own.queries)


def run_search(arguments: Arguments[SearchFlags]) -> None:
    own, (_, path, *typed) = arguments.own, arguments.positional
    flags = dataclasses.replace(Flags(**arguments.given), k=arguments.given.get("k", _USUAL_K))
    _check_search(own, flags, typed)
    output, columns, queries = Results("search", own.output, own.format), Columns.of(_table(own)), own.queries or "-"
    _require_index(path)
    model = _load_model(arguments)
    predictor, index = model.predictor, model.index(path, lexical_weight=_weight(own.lexical_weight))
    if own.qrels:
        metrics = model.evaluate(
            queries, qrels=own.qrels, basedoc=index, k=flags.k, threshold=flags.threshold,
            exclude_input=flags.exclude_input, **_table(own),
        )  # fmt: skip
        _report(metrics, flags.json)
        return
    ids = None
    if typed or own.queries or columns != Columns():
        texts, ids = read_documents(typed or queries, None, columns, predictor.model, noun="query")
        feed = feeds.of_arguments(predictor.model, texts)
    else:  # Each line is answered as it arrives.
        feed = lines_to_predict(model, Source.single("-"))
    output.write(predictor, content_of(index), feed, flags, text_ids=ids, shows_names=not own.scores_only)
