"""`embedgpu compile`: filling the caches in advance, as while a container's image is built."""

import tempfile
import time
from pathlib import Path

import numpy as np

import embedgpu
from embedgpu.backends.base import Ranking
from embedgpu.backends.choice import open_backend
from embedgpu.backends.gpu.reading import plan_segments
from embedgpu.cli.flags import Arguments
from embedgpu.compiled.cache import numba_cache_folder
from embedgpu.config.settings import Settings
from embedgpu.console.streams import say
from embedgpu.core.model_data import ModelData
from embedgpu.core.shards import cut_into_shards
from embedgpu.core.texts import TEXT_PADDING, Texts, new_bytes
from embedgpu.curation.judge import Judge, Rule
from embedgpu.curation.summary import count_verdicts
from embedgpu.distributed.group import Group
from embedgpu.errors import DeviceError
from embedgpu.formats import cells, results
from embedgpu.formats.prepared import prepare
from embedgpu.model import Model
from embedgpu.planning.defaults import Kind
from embedgpu.planning.job import plan_job
from embedgpu.prediction.calibrated import labels_texts
from embedgpu.prediction.cold_start import MOST_BYTES
from embedgpu.prediction.ranking import Found
from embedgpu.tabular.json_lines import JsonObjects
from embedgpu.tabular.json_scan import unescaped
from embedgpu.tabular.opening import open_table
from embedgpu.text.reader import read_training_data
from embedgpu.text.scan import hash_strings
from embedgpu.text.source import Source
from embedgpu.tuning.split import Splitter

_MANY_TEXTS = ["a word"] * MOST_BYTES


def _ask(model: Model) -> None:
    """Many texts come first, since they never take the plain steps of a cold start."""
    settings = model.predictor.model.settings
    if not model.words:
        model.embed(labels=[[model.labels[0]]])
        return
    for texts in (_MANY_TEXTS, "a word"):
        model.embed(texts)
        if model.labels and not (settings.label_doc or settings.traits.learns_words):
            model.predict(texts, k=1)
        else:
            model.predict(texts, k=1, candidates=model.words[:1])


def _compile_writers() -> None:
    """Those of the commands that answer a file."""
    lines, known = Texts.of_lines(np.zeros(TEXT_PADDING, np.uint8)), np.empty(0, bool)
    names, ids, scores = (
        results.Names.of([], np.empty(0, np.int64)),
        np.empty((0, 1), np.int32),
        np.empty((0, 1), np.float32),
    )
    for as_json in (False, True):
        results.listings(lines, names, ids, scores, known, as_json)
    columns = [cells.of_labels(names, ids.ravel(), as_json=True), cells.of_scores(scores.ravel(), as_json=True)]
    columns += [cells.of_counts(lines.starts), cells.of_json(lines), cells.of_strings(lines, known)]
    cells.joined_rows(columns, names.strings)
    nulls = cells.Nulls(*np.empty((2, len(columns), 0), np.int64))
    cells.extended_objects(lines, known, columns, names.strings, nulls, new_bytes)
    cells.unchanged(lines, new_bytes)
    plan_segments(lines, True, 0, 1, np.empty((1, 3), np.int64))


def _compile_classifying(model: Model) -> None:
    """The verdicts and their counts, and the scanner of JSON Lines."""
    judge = Judge(model.predictor, Rule())
    nothing = np.empty(0, bool)
    verdicts = judge.verdicts(Found(Ranking.empty(0, 1, has_answers=False), nothing), nothing)
    count_verdicts(0, judge, verdicts, nothing)
    records = JsonObjects(Texts.of([b'{"text": "word"}']))
    unescaped(records.find("text", {}))


def _compile_rarer_paths(data: Path) -> None:
    """Those of JSON Lines, prepared corpora, shards, SentencePiece, word2vec, merges, -idf, tune and the dense step.

    An image's cache then lacks nothing.
    """
    data.with_suffix(".jsonl").write_text('{"text": "word"}\n')
    with open_table(data.with_suffix(".jsonl")) as table:
        table.read(["text"])
    embedgpu.train(data.with_suffix(".jsonl"), train_mode=5, epoch=0, device="cpu")
    embedgpu.train(data, loss="fullSoftmax", idf=True, log_counts=True, device="cpu")
    data.with_suffix(".bin").write_bytes(b"1 1\nword " + np.float32(1).tobytes())
    embedgpu.load(data.with_suffix(".bin"))
    settings, prepared = Settings(), data.with_suffix(".corpus")
    prepare(Source.single(data), settings, prepared)
    embedgpu.train(prepared, epoch=0, device="cpu")
    dictionary, corpus = read_training_data(Source.single(data), settings)
    hash_strings(dictionary.symbols)
    (shard,) = cut_into_shards(corpus, 1, seed=0)
    shard.gather(np.empty(shard.nbytes, np.uint8), 1)
    model = ModelData.untrained(settings, dictionary)
    Splitter(Kind.TEXTS).held_out(model, corpus)
    engine = open_backend("cpu", 1).engine(plan_job(model, corpus), model.tables)
    engine.replica(Group()).merge(np.zeros(1, np.intp), np.ones(1, np.float32))
    engine.close()


def _compile_queries(data: Path, where: str) -> None:
    """Each way of reading, scoring and writing, and quantising."""
    classifier = embedgpu.supervised(data, dim=4, epoch=0, device=where)
    tree = embedgpu.quantize(embedgpu.supervised(data, dim=4, loss="hs", word_ngrams=2, bucket=300, device=where))
    spelled = embedgpu.supervised(data, dim=4, epoch=0, maxn=2, bucket=300, tokenizer="words", device=where)
    in_pieces = embedgpu.supervised(data, dim=4, epoch=0, tokenizer="sentencepiece", device=where)
    for model in (tree, spelled, in_pieces):
        _ask(model)
    classifier.predict(["a", "b"], exclude_input=True)
    tree.predict_proba(["a", "b"])
    _compile_classifying(classifier)
    _compile_writers()


def trial(where: str) -> str:
    """Train, save, load and test a tiny model, and compile all other work on that device too."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        data, path = Path(folder, "data.txt"), Path(folder, "model")
        data.write_text("".join(f"word{i % 4} other{i % 7} __label__{i % 4}\n" for i in range(400)))
        embedgpu.train(data, model=path, device=where)
        embedgpu.load(f"{path}.tsv").evaluate(data, basedoc=data, device=where)
        embedgpu.train(data, maxn=3, bucket=9, epoch=0, device=where)
        _compile_queries(data, where)
        if where == "cpu":
            _compile_rarer_paths(data)
        score = embedgpu.load(path).evaluate(data, device=where).hit_at_1
    if score < 0.9:
        raise DeviceError(f"A trial model on the {where} reached a hit@1 of only {score}.")
    return f"works: trained, saved and tested in {time.perf_counter() - start:.1f} s"


def run_compile(arguments: Arguments) -> None:
    start, device = time.perf_counter(), arguments.given.get("device", "auto")
    for path in arguments.positional:
        model = embedgpu.load(path, **arguments.settings)
        _ask(model)
        if labels_texts(model.predictor.model) and model.words:
            _compile_classifying(model)
    if arguments.positional:
        _compile_writers()
    else:
        for where in ("cpu", device) if device.startswith("gpu") else ("cpu",):
            trial(where)
    say(f"Compiled into {numba_cache_folder()} in {time.perf_counter() - start:.1f} s.")
