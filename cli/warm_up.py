"""Tiny jobs that together run all compiled code. As a script, this runs those with the given numbers on the CPU."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import embedgpu
from embedgpu.backends.base import Ranking
from embedgpu.backends.choice import open_backend
from embedgpu.backends.gpu.segments import plan_segments
from embedgpu.config.settings import Settings
from embedgpu.core.model_data import ModelData
from embedgpu.core.shards import cut_into_shards
from embedgpu.core.texts import TEXT_PADDING, Texts, new_bytes, shortened
from embedgpu.curation.judge import Judge, Rule
from embedgpu.curation.summary import count_verdicts
from embedgpu.distributed.group import Group
from embedgpu.errors import DeviceError, SettingsError
from embedgpu.formats import cells, results
from embedgpu.formats.prepared import prepare
from embedgpu.model import Model
from embedgpu.planning.defaults import Kind
from embedgpu.planning.job import plan_job
from embedgpu.planning.lexicon import Lexicon
from embedgpu.prediction.cold_start import MOST_BYTES
from embedgpu.prediction.ranking import Found
from embedgpu.system.extras import is_installed
from embedgpu.tabular.json_lines import JsonObjects
from embedgpu.tabular.json_scan import unescaped
from embedgpu.tabular.opening import open_table
from embedgpu.text import huggingface
from embedgpu.text.reader import read_training_data
from embedgpu.text.scan import hash_strings
from embedgpu.text.source import Source
from embedgpu.training.warm_up import train_one_example
from embedgpu.tuning.split import Splitter

_MANY_TEXTS = ["a word"] * MOST_BYTES


def ask(model: Model) -> None:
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


def compile_writers() -> None:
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


def compile_classifying(model: Model) -> None:
    """The verdicts and their counts, and the scanner of JSON Lines."""
    judge = Judge(model.predictor, Rule())
    nothing = np.empty(0, bool)
    verdicts = judge.verdicts(Found(Ranking.empty(0, 1, has_answers=False), nothing), nothing)
    count_verdicts(0, judge, verdicts, nothing)
    records = JsonObjects(Texts.of([b'{"text": "word"}']))
    unescaped(records.find("text", {}))


def _write_lines(folder: Path) -> Path:
    path = folder / "data.txt"
    path.write_text("".join(f"word{i % 4} other{i % 7} __label__{i % 4}\n" for i in range(400)))
    return path


def _tiled_step(data: Path, where: str) -> None:
    train_one_example(device=where)


def _dense_step(data: Path, where: str) -> None:
    train_one_example(device=where, loss="fullSoftmax")


def _testing(data: Path, where: str) -> None:
    path = data.with_name("model")
    embedgpu.train(data, model=path, epoch=0, device=where)
    embedgpu.load(f"{path}.tsv").evaluate(data, basedoc=data, device=where)
    embedgpu.load(path).evaluate(data, device=where)


def _plain_queries(data: Path, where: str) -> None:
    classifier = embedgpu.supervised(data, dim=4, epoch=0, device=where)
    classifier.predict(["a", "b"], exclude_input=True)
    compile_classifying(classifier)


def _quantized_tree(data: Path, where: str) -> None:
    tree = embedgpu.supervised(data, dim=4, epoch=0, loss="hs", word_ngrams=2, bucket=300, device=where)
    Lexicon.of(tree.predictor.model)  # Its paths, which only training needs.
    ask(small := embedgpu.quantize(tree))
    small.predict_proba(["a", "b"])


def _spelled_queries(data: Path, where: str) -> None:
    ask(embedgpu.supervised(data, dim=4, epoch=0, maxn=2, bucket=300, tokenizer="words", device=where))


def _queries_in_pieces(data: Path, where: str) -> None:
    ask(embedgpu.supervised(data, dim=4, epoch=0, tokenizer="sentencepiece", device=where))


def _static_queries(data: Path, where: str) -> None:
    """WordPiece, if its extra is installed."""
    try:
        huggingface.imported_library()
    except SettingsError:
        return
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    pieces: dict[str, Any] = {
        "type": "WordPiece",
        "vocab": {"?": 0, "word": 1, "##0": 2, "##1": 3, "##2": 4, "##3": 5},
        "unk_token": "?",
    }
    pieces |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    description = {"added_tokens": [], "normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    data.with_suffix(".json").write_text(json.dumps(description | {"model": pieces}))
    model = embedgpu.train(data, dim=4, epoch=0, tokenizer=data.with_suffix(".json"), device=where)
    ask(model)
    model.index(["word " + "a" * 4 * MOST_BYTES])  # So many bytes of words are cut as in training.
    shortened(Texts.of([b"word"]), max_characters=1)


def _hybrid_search(data: Path, where: str) -> None:
    if is_installed("bm25s"):
        model = embedgpu.train(data, dim=4, epoch=0, device=where)
        model.predict("word0", candidates=model.index(["word0", "word1"], lexical_weight="auto"))


def _recommending(data: Path, where: str) -> None:
    if is_installed("scipy"):
        from embedgpu.recommend import Recommender
        from embedgpu.recommend.catalogue import QUERIES_BEFORE_SCREEN

        rows = [(row % 5, row % 7) for row in range(20)]
        model = Recommender(epoch=1, device=where).fit(rows, show_progress=False)
        model.recommend([0, 1])
        for _ in range(QUERIES_BEFORE_SCREEN + 1):
            model.recommend(0)


def _linking(data: Path, where: str) -> None:
    from embedgpu.graph import Graph

    graph = Graph(dim=128, epoch=1, device=where).fit([(0, 0, 1), (1, 0, 2)], show_progress=False)
    graph.evaluate([(0, 0, 2)])


def _writers(data: Path, where: str) -> None:
    compile_writers()


def _other_inputs(data: Path, where: str) -> None:
    """JSON Lines, prepared corpora, word2vec's vectors, subwords and -idf."""
    data.with_suffix(".jsonl").write_text('{"text": "word"}\n')
    with open_table(data.with_suffix(".jsonl")) as table:
        table.read(["text"])
    embedgpu.train(data.with_suffix(".jsonl"), train_mode=5, epoch=0, device=where)
    embedgpu.train(data, maxn=3, bucket=9, idf=True, log_counts=True, epoch=0, device=where)
    data.with_suffix(".bin").write_bytes(b"1 1\nword " + np.float32(1).tobytes())
    embedgpu.load(data.with_suffix(".bin"))
    prepare(Source.single(data), Settings(), data.with_suffix(".corpus"))
    embedgpu.train(data.with_suffix(".corpus"), epoch=0, device=where)


def _around_training(data: Path, where: str) -> None:
    """Shards, a search's split, and merges."""
    settings = Settings()
    dictionary, corpus = read_training_data(Source.single(data), settings)
    hash_strings(dictionary.symbols)
    (shard,) = cut_into_shards(corpus, 1, seed=0)
    shard.gather(np.empty(shard.nbytes, np.uint8), 1)
    model = ModelData.untrained(settings, dictionary)
    Splitter(Kind.TEXTS).held_out(model, corpus)
    engine = open_backend(where, 1).engine(plan_job(model, corpus), model.tables)
    engine.replica(Group()).merge(np.zeros(1, np.intp), np.ones(1, np.float32))
    engine.close()


Piece = Callable[[Path, str], None]
# None needs another. The four steps come first, and each takes as long as several of the rest.
ON_ANY_DEVICE: list[Piece] = [
    _tiled_step, _dense_step, _recommending, _linking, _spelled_queries, _quantized_tree, _testing, _plain_queries,
    _queries_in_pieces, _static_queries,
]  # fmt: skip
ON_THE_CPU: list[Piece] = [*ON_ANY_DEVICE, _other_inputs, _around_training, _hybrid_search, _writers]


def run_piece(piece: Piece, where: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        piece(_write_lines(Path(folder)), where)


def check_training(data: Path, where: str) -> None:
    embedgpu.train(data, model=data.with_name("model"), device=where)
    score = embedgpu.load(data.with_name("model")).evaluate(data, device=where).hit_at_1
    if score < 0.9:
        raise DeviceError(f"A trial model on the {where} reached a hit@1 of only {score}.")


if __name__ == "__main__":
    for number in sys.argv[1:]:
        run_piece(ON_THE_CPU[int(number)], "cpu")
