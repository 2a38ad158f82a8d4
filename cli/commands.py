"""Every command, declared once: its arguments, its own flags, and the settings that it uses."""

import sys
from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from embedgpu.config.distilling import DISTILL_KEYWORDS
from embedgpu.config.fasttext import OPTIONS, AutotuneFlags, FastTextFlags, QuantizeOptions
from embedgpu.config.graphs import GRAPH_SETTINGS, GraphSettings
from embedgpu.config.histories import RECOMMENDER_SETTINGS, HistorySettings
from embedgpu.config.settings import FORMAT_NAMES, READING_SETTINGS, SETTING_NAMES, SPECS, TABLE_SETTINGS
from embedgpu.config.specs import NOT_NEGATIVE, POSITIVE, Constraint, Spec, like, one_of, setting, specs_of
from embedgpu.system.paths import FilePath
from embedgpu.tabular.layout import Layout

OWN = "Its own flags"
_NOT_EMPTY = Constraint("given a value", bool)
_REPORTING = frozenset({"verbose", "debug"})
# What decides how a model reads text and scores it.
QUERYING = _REPORTING | {name for name, spec in SPECS.items() if spec.is_kept}
QUERYING |= {"device", "thread", "spm_model", "mmap", "lines"}
_OF_EACH_MODEL = QUERYING - _REPORTING - {"device", "thread", "mmap", "lines"}
_OF_EACH_MODEL |= {"field", "keep", "threshold", "top", "score_of", "label_field", "score_field"}


def _own(flag: str, help_text: str, default: str = "", choices: tuple[str, ...] = ()) -> str:
    return setting(default, flag, OWN, help_text, one_of(*choices) if choices else _NOT_EMPTY)


@dataclass(frozen=True)
class NoFlags:
    pass


@dataclass(frozen=True)
class PredictFlags:
    format: str = _own("format", "tsv or jsonl [tsv]", choices=("tsv", "jsonl"))
    probabilities: bool = setting(
        False, "probabilities", OWN, "scores and -threshold are probabilities, as in classify"
    )
    output: FilePath | None = setting(None, "output", OWN, "the file to write [standard output]")


@dataclass(frozen=True)
class TableFlags:
    header: bool = setting(True, "header", OWN, "with 0, the table has none, and its columns are 1, 2, ...")
    separator: str = _own("separator", "the table's field separator, or tab [detected]")
    escape: str = _own("escape", "what precedes a quote in a quoted cell [detected]", choices=("quote", "backslash"))
    encoding: str = _own("encoding", "the input's encoding [UTF-8, or what a byte order mark says]")

    @property
    def layout(self) -> Layout:
        return Layout(self.separator, self.encoding, self.header, self.escape)


@dataclass(frozen=True)
class RecordFlags(TableFlags):
    field: str = _own("field", "the column or field that holds the text; a.b reaches into an object [text]")
    id: str = _own("id", "the column or field that holds each record's id [id, or else the row's number]")


@dataclass(frozen=True)
class ClassifyFlags(RecordFlags):
    output: str = _own("output", "the file to write, or for several inputs a folder [standard output]")
    keep: str = _own("keep", "write only the records with one of these labels, separated by commas")
    top: str = _own("top", "with keep, the share of all records to keep, such as 10%; it prints the threshold")
    rejected: str = _own("rejected", "with keep, the file or folder for the other records")
    scores_only: bool = setting(False, "scoresOnly", OWN, "write each record's id and scores, and not its text")
    score_of: str = _own("scoreOf", "also write the scores of these labels, separated by commas")
    label_field: str = _own("labelField", "the field to add for the label [label; with several models, MODEL_label]")
    score_field: str = _own("scoreField", "the field to add for its score [score; with several models, MODEL_score]")
    compress_level: int = setting(
        0, "compressLevel", OWN, "the level of the results' compression; 0 is the codec's default", NOT_NEGATIVE
    )


@dataclass(frozen=True)
class EmbedFlags(RecordFlags):
    output: str = _own("output", "the .npy or .parquet file to write, or for several inputs a folder")
    format: str = _own("format", "npy or parquet [as the output's name says, or else as the input is]",
        choices=("npy", "parquet"))  # fmt: skip
    vector_field: str = _own("vectorField", "in Parquet, the column to add [embedding]")
    side: str = _own(
        "side", "lhs for inputs, rhs for candidates, word for a word a line", "lhs", ("lhs", "rhs", "word")
    )


@dataclass(frozen=True)
class DocumentFlags(RecordFlags):
    field: str = _own("field", "the columns that hold the text, separated by commas [text, after any title]")
    id: str = _own("id", "the column that holds the ids [id, _id and the like, or else the row's number]")


@dataclass(frozen=True)
class IndexFlags(DocumentFlags):
    output: FilePath | None = setting(None, "output", OWN, "the index to write [that of update]")
    lexical_weight: str = _own("lexicalWeight", "the share of BM25 in the ranking, from 0 to 1 [auto]")
    language: str = _own("language", "whose stems and stop words BM25 uses, such as german, or none [auto]")
    vectors: FilePath | None = setting(None, "vectors", OWN, "a .npy file with the documents' vectors [the model's]")
    update: FilePath | None = setting(None, "update", OWN, "an index to add the documents to, or to remove some from")
    remove: FilePath | None = setting(None, "remove", OWN, "with update, a file with an id a line, to remove first")


@dataclass(frozen=True)
class SearchFlags(DocumentFlags):
    queries: FilePath | None = setting(None, "queries", OWN, "a file of lines, a table or a folder [standard input]")
    qrels: FilePath | None = setting(None, "qrels", OWN, "graded judgements; it then prints nDCG, recall and MRR")
    lexical_weight: str = _own("lexicalWeight", "the share of BM25 in the ranking, from 0 to 1, or auto [the index's]")
    format: str = _own("format", "tsv or jsonl [tsv]", choices=("tsv", "jsonl"))
    scores_only: bool = setting(False, "scoresOnly", OWN, "write each document's id and score, and not its text")
    output: FilePath | None = setting(None, "output", OWN, "the file to write [standard output]")


@dataclass(frozen=True)
class DistillFlags:
    teacher: str = _own("teacher", "the name or the folder of a model of sentence-transformers")
    vectors: str = _own("vectors", "or else its vectors: a .npy file, or a column beside the texts [embedding]")


@dataclass(frozen=True)
class RecommendFlags(TableFlags):
    output: FilePath | None = setting(None, "output", OWN, "the lists to write: .parquet, .csv or .tsv")
    update: FilePath | None = setting(None, "update", OWN, "a model to add the table's rows to; it is saved again")
    n: int = setting(10, "N", OWN, "the length of a list", POSITIVE)
    neighbours: bool = setting(False, "neighbours", OWN, "list each item's most similar ones, and not each user's best")
    repeats: str = _own("repeats", "list what a user has; auto does if users come back", "auto", ("auto", "0", "1"))
    items: FilePath | None = setting(None, "items", OWN, "a table of the items that alone may be listed")
    filter_items: FilePath | None = setting(None, "filterItems", OWN, "a table of items to leave out, perhaps by user")
    item_features: FilePath | None = setting(None, "itemFeatures", OWN, "a table that describes the items")
    user_features: FilePath | None = setting(None, "userFeatures", OWN, "a table that describes the users")
    test: FilePath | None = setting(
        None, "test", OWN, "a table of held-out rows; their scores at N are printed as JSON"
    )
    user: str = _own("user", "the column of users [one with a usual name]")
    item: str = _own("item", "the column of items [one with a usual name]")
    weight: str = _own("weight", "the column of weights, or none [weight]")
    time: str = _own("time", "the column of times, several with commas, or none [one with a usual name]")
    time_format: str = _own("timeFormat", "the form of its dates, as %d/%m/%Y [ISO, or any clear one]")
    # fmt: off
    recency: float = like(specs_of(HistorySettings)["recency"], group=OWN,
        help="how much more recent items count [chosen on each user's last rows]")
    popularity_bias: float = like(specs_of(HistorySettings)["popularity_bias"], group=OWN,
        help="more than 0 favours popular items, and less favours rare ones [chosen on held-out rows]")
    # fmt: on


@dataclass(frozen=True)
class GraphFlags(TableFlags):
    seconds: float = setting(60.0, "seconds", OWN, "the time for a whole fit", POSITIVE)
    update: FilePath | None = setting(None, "update", OWN, "a graph to add the triples to; it is saved again")
    test: FilePath | None = setting(None, "test", OWN, "held-out triples; their filtered scores are printed as JSON")
    queries: FilePath | None = setting(None, "queries", OWN, "triples with ? for what is asked; whole ones are scored")
    output: FilePath | None = setting(None, "output", OWN, "the answers to write: .parquet, .csv or .tsv")
    include_known: bool = setting(False, "includeKnown", OWN, "also list the answers that are known facts")
    vectors: FilePath | None = setting(None, "vectors", OWN, "the entities' vectors to write: .parquet, .csv or .tsv")
    head: str = _own("head", "the column of heads [one with a usual name, or the first]")
    relation: str = _own("relation", "the column of relations, or none [one with a usual name, or the second of three]")
    tail: str = _own("tail", "the column of tails [one with a usual name, or the last]")
    weight: str = _own("weight", "in a plain network, the column of weights, or none [weight]")
    # fmt: off
    header: bool = like(specs_of(TableFlags)["header"], default=False,
        help="whether a CSV has a header; unless this is given, it has one if its first row has usual names")
    regularization: float = like(specs_of(GraphSettings)["regularization"], group=OWN,
        help="the weight of the N3 penalty; unless this is given, it is chosen on held-out triples")
    relation_weight: float = like(specs_of(GraphSettings)["relation_weight"], group=OWN,
        help="the weight of predicting the relation; unless this is given, it is chosen on held-out triples")
    # fmt: on


@dataclass(frozen=True)
class ExportFlags:
    format: str = _own(
        "format", f"{', '.join(FORMAT_NAMES[1:])}, or projector for a folder", "auto", (*FORMAT_NAMES, "projector")
    )


@dataclass(frozen=True)
class PlotFlags:
    output: str = _own("output", "the picture to write: .png, .svg or .pdf")
    among: str = _own("among", "labels or words [labels, if there are any]", choices=("labels", "words"))
    points: int = setting(200, "points", OWN, "how many of the most frequent to draw", NOT_NEGATIVE)


@dataclass(frozen=True)
class PrepareFlags:
    output: str = _own("output", "the corpus to write; give it to train as -trainFile")


@dataclass(frozen=True)
class DatasetFlags:
    output: str = _own("output", "the folder for the converted files [./NAME]")
    archive: str = _own("archive", "convert this archive instead of downloading one")


@dataclass(frozen=True)
class ConvertFlags(TableFlags):
    text: str = _own("text", "the columns that hold the text, separated by commas")
    labels: str = _own("labels", "the columns that hold labels")
    label_sep: str = _own("labelSep", "what separates several labels in one cell [none]")
    weight: str = _own("weight", "the column that holds each example's weight")
    group_by: str = _own("groupBy", "the column of users: each gets one line, with the -labels of all their rows")
    order_by: str = _own("orderBy", "with groupBy, the column of times or numbers that orders a user's labels")
    users_of: str = _own("usersOf", "with groupBy, write the lines for this table's users, as test -heldOut needs them")
    triples: str = _own("triples", "a graph's columns of heads, relations and tails: each row is asked both ways")
    time_format: str = _own("timeFormat", "with orderBy, the form of its dates, as %d/%m/%Y [ISO, or any clear one]")
    relation_prefix: str = _own("relationPrefix", "with triples, what to write before each relation [nothing]")
    space_as: str = _own("spaceAs", "what stands for a space in a label, an entity or a relation", "_")
    output: str = _own("output", "the file to write [standard output]")
    file_format: str = like(SPECS["file_format"], group=OWN, help="labelDoc makes each text column a document")
    label: str = like(SPECS["label"], group=OWN, help="the prefix to give labels", constraint=Constraint(
        "a prefix without spaces", lambda value: value and SPECS["label"].accepts(value)
    ))  # fmt: skip


@dataclass(frozen=True)
class TuneFlags:
    seconds: float = setting(0.0, "seconds", OWN, "the time for it all; 0 means 60, or with trials any", NOT_NEGATIVE)
    trials: int = setting(0, "trials", OWN, "how many models to try; 0 leaves that to the time", NOT_NEGATIVE)
    metric: str = _own("metric", "mrr, hit@K, precision@K, recall@K or ndcg@K [one that suits the data]")
    trials_file: str = _own("trialsFile", "write each trial's settings and score here, as JSON")
    model_size: str = _own("modelSize", "quantise the model to a file of at most this size, such as 2M")


@dataclass(frozen=True)
class SupervisedTuneFlags(TuneFlags, FastTextFlags):
    filter_by: str = like(SPECS["filter_by"], group=OWN)


@dataclass(frozen=True)
class QuantizeFlags(FastTextFlags, QuantizeOptions):
    output: FilePath | None = like(
        specs_of(OPTIONS["supervised"])["output"],
        help="the file to write; without MODEL, read <output>.bin and write <output>.ftz, as fastText does",
    )


@dataclass(frozen=True)
class ShimsFlags:
    tool: str = _own("for", "starspace or fasttext", "starspace", ("starspace", "fasttext"))


class Command(NamedTuple):
    module: str  # Has a function `run_<command>`. It is imported only after the command line has proved sound.
    arguments: str
    summary: str
    positional: range = range(1)
    required: tuple[str, ...] = ()
    own: type = NoFlags  # The flags of this command alone, which are not settings.
    uses: Set[str] | None = None  # Any other setting gets a warning. With None, the command sees to that.
    objective: str = ""  # For fastText's commands, whose options stand in the place of the settings.
    reads: tuple[int, ...] | range = (0,)  # The positional arguments that name files to read.
    by_position: tuple[str, ...] = ()  # The settings that its positional arguments give, as in fastText's test.
    writes: tuple[str, ...] = ("output",)  # The flags that name files to write. Any other flag's file is read.
    of_each_model: Set[str] = frozenset()  # With any, `-model` adds a model, and those flags after it are its own.

    @property
    def specs(self) -> dict[str, Spec]:
        return specs_of(OPTIONS[self.objective]) if self.objective else SPECS


def _fasttext(objective: str, summary: str) -> Command:
    arguments, required = "-input FILE -output NAME [flags]", ("input", "output")
    writes = "output", "checkpoint", "trials_file"
    return Command(
        "fasttext", arguments, summary, required=required, own=FastTextFlags, objective=objective, writes=writes
    )


def _query(arguments: str, summary: str, positional: range) -> Command:
    reads = (0, 1) if arguments.startswith("FILE") else (0,)
    return Command("fasttext_queries", f"MODEL {arguments}".strip(), summary, positional, uses=QUERYING, reads=reads)


# fmt: off
COMMANDS = {
    "train": Command("training", "-trainFile FILE -model MODEL [flags]", "train a model",
        required=("trainFile", "model"), uses=SETTING_NAMES | _REPORTING | {"train_file", "basedoc"},
        writes=("model", "checkpoint")),
    "test": Command("testing", "-testFile FILE -model MODEL [flags], or MODEL FILE [K [THRESHOLD]]",
        "rank a test set's answers", range(5), required=("testFile", "model"), reads=(),
        by_position=("model", "test_file", "k", "threshold"), writes=("prediction_file", "json")),
    "supervised": _fasttext("supervised", "train fastText's classifier")._replace(own=AutotuneFlags),
    "quantize": Command("fasttext", "MODEL [-output FILE] [-size 2M] [flags], or -output NAME [flags]",
        "shrink a model that has labels; as in fastText, -output NAME alone turns NAME.bin into NAME.ftz",
        range(2), own=QuantizeFlags, objective="supervised"),
    "skipgram": _fasttext("skipgram", "train fastText's word vectors, predicting neighbours from a word"),
    "cbow": _fasttext("cbow", "train fastText's word vectors, predicting a word from its neighbours"),
    "tune": Command("tune", "-trainFile FILE -model MODEL [-seconds 60] [flags of train, which then stay fixed]",
        "find good settings, and train with them; `tune supervised` does so for fastText's classifier",
        required=("trainFile", "model"), own=TuneFlags, writes=("model", "checkpoint", "trials_file"),
        uses=SETTING_NAMES | _REPORTING | {"train_file", "basedoc", "filter_by"}),
    "tune supervised": _fasttext("supervised", "find good settings for supervised, and train with them")._replace(
        module="tune", own=SupervisedTuneFlags),
    "distill": Command("distill", "TEXTS -model MODEL [-teacher NAME | -vectors FILE.npy|COLUMN] [-tokenizer PATH]",
        "make a static model whose vectors match a teacher's", range(1, 2), required=("model",), own=DistillFlags,
        uses=_REPORTING | set(DISTILL_KEYWORDS), writes=("model",)),
    "predict": Command("inference", "MODEL [FILE] [-K 5] [-threshold P] [-basedoc FILE] [-excludeInput 1]",
        "give each line its best labels or documents",
        range(1, 3), own=PredictFlags, uses=QUERYING | {"k", "threshold", "basedoc", "exclude_input"}, reads=(0, 1)),
    "index": Command("search", "MODEL DOCUMENTS -output INDEX, or MODEL [DOCUMENTS] -update INDEX [-remove IDS]",
        "make the documents of a table, a folder or a file of lines searchable",
        range(1, 3), own=IndexFlags, uses=QUERYING, reads=(0, 1)),
    "search": Command("search",
        "MODEL INDEX [QUERY... | -queries FILE] [-K 10] [-threshold S] [-excludeInput 1] [-qrels FILE [-json PATH]]",
        "give each query its best documents, or test the search against judgements",
        range(2, sys.maxsize), own=SearchFlags, uses=QUERYING | {"k", "threshold", "exclude_input", "json"},
        reads=(0, 1), writes=("output", "json")),
    "recommend": Command("recommend",
        "[TABLE|FOLDER] [-model MODEL | -update MODEL] [-output LISTS.parquet] [-N 10] [-neighbours 1]",
        "fit or update a recommender, and write each user's best items", range(2), own=RecommendFlags,
        uses=_REPORTING | {"model", *RECOMMENDER_SETTINGS}),
    "graph": Command("graph",
        "[TRIPLES|FOLDER] [-model GRAPH | -update GRAPH] [-test FILE [-filterBy FILES]] "
        "[-queries FILE -output ANSWERS.tsv [-K 10]] [-vectors FILE]",
        "fit or update a knowledge graph or a network, test it, and predict its links", range(2), own=GraphFlags,
        uses=_REPORTING | {"model", "validation_file", "filter_by", "k", *GRAPH_SETTINGS},
        writes=("output", "vectors", "checkpoint")),
    "classify": Command("classify",
        "MODEL [FILE|FOLDER...] [-output PATH] [-keep LABEL] [-threshold P | -top SHARE] [-json SUMMARY] "
        "[-model MODEL [its flags]]... [-distributed mpi]",
        "label or filter lines, CSV, JSON Lines or Parquet",
        range(1, sys.maxsize), own=ClassifyFlags, uses=QUERYING | {"threshold", "distributed", "json"},
        reads=range(sys.maxsize), writes=("output", "rejected", "json"), of_each_model=_OF_EACH_MODEL),
    "embed": Command("embed", "MODEL [FILE|FOLDER...] -output PATH [-distributed mpi]",
        "give each line or record a vector",
        range(1, sys.maxsize), required=("output",), own=EmbedFlags, uses=QUERYING | {"distributed"},
        reads=range(sys.maxsize)),
    "export": Command("model_files", "MODEL OUTPUT [-format F]", "convert a model to another format",
        range(2, 3), own=ExportFlags, uses=QUERYING - {"device"}),
    "info": Command("model_files", "FILE", "describe a model or a prepared corpus, and verify its checksums",
        range(1, 2)),
    "plot": Command("model_files", "MODEL -output FILE.png", "draw the training curves and a map of the vectors",
        range(1, 2), required=("output",), own=PlotFlags, uses=QUERYING - {"device"}),
    "embed_doc": Command("tools", "MODEL [FILE]", "print a vector for each line",
        range(1, 3), uses=QUERYING, reads=(0, 1)),
    "query_nn": Command("tools", "MODEL [K]", "print the symbols nearest to each line", range(1, 3), uses=QUERYING),
    "query_predict": Command("tools", "MODEL K [BASEDOC]", "print the best candidates for each line",
        range(2, 4), uses=QUERYING, reads=(0, 2)),
    "print_ngrams": Command("tools", "MODEL", "print the row of the n-gram on each line", range(1, 3), uses=QUERYING),
    "prepare": Command("prepare", "-trainFile FILE -output CORPUS [flags]",
        "tokenise text once, for data larger than memory",
        required=("trainFile", "output"), own=PrepareFlags,
        uses=READING_SETTINGS | TABLE_SETTINGS | _REPORTING
        | {"train_file", "compress_file", "num_gz_file", "lines", "thread"}),
    "dataset": Command("data", "NAME [-output DIR] [-archive FILE]",
        "download and convert ag_news, fb15k, lastfm or cooking", range(1, 2), own=DatasetFlags, uses={"debug"},
        reads=()),
    "convert": Command("data", "TABLE -text COLUMNS [flags]", "turn a CSV, JSON Lines or Parquet table into lines",
        range(1, 2), own=ConvertFlags, uses={"debug"}),
    "shims": Command("shims", "DIR [-for fasttext]", "write programs and a module named like StarSpace's or fastText's",
        range(1, 2), own=ShimsFlags, uses={"debug"}, reads=()),
    "demo": Command("demo", "[DIR] [flags]", "train and test on Python's own docstrings",
        range(2), uses=SETTING_NAMES - {"model", "init_model", "validation_file"} | _REPORTING, reads=(),
        writes=("checkpoint",)),
    "compile": Command("compiling", "[MODEL...]", "fill the caches for these models' queries, or else for all work",
        range(sys.maxsize), uses=QUERYING, reads=range(sys.maxsize)),
    "doctor": Command("doctor", "[-device D]", "check the GPU and the CPU, and fill the caches",
        uses=_REPORTING | {"device"}),
    "fasttext test": _query("FILE [K [THRESHOLD]]", "give a classifier's precision and recall", range(2, 5)),
    "fasttext test-label": _query("FILE [K [THRESHOLD]]", "give those for each label too", range(2, 5)),
    "fasttext predict": _query("FILE [K [THRESHOLD]]", "print each line's likeliest labels", range(2, 5)),
    "fasttext predict-prob": _query("FILE [K [THRESHOLD]]", "print them with their probabilities", range(2, 5)),
    "fasttext print-word-vectors": _query("", "print a vector for each word of standard input", range(1, 2)),
    "fasttext print-sentence-vectors": _query("", "print a vector for each line of standard input", range(1, 2)),
    "fasttext print-ngrams": _query("WORD", "print the vectors of a word's character n-grams", range(2, 3)),
    "fasttext nn": _query("[K]", "print the neighbours of each word of standard input", range(1, 3)),
    "fasttext analogies": _query("[K]", "print the words nearest to A - B + C, for each three", range(1, 3)),
    "fasttext dump": _query("args|dict|input|output", "print a part of the model", range(2, 3)),
}
for _name in "fasttext test", "fasttext test-label":
    COMMANDS[_name] = COMMANDS[_name]._replace(uses=QUERYING | TABLE_SETTINGS)
COMMANDS |= {f"fasttext {name}": COMMANDS[name] for name in ("supervised", "quantize", "skipgram", "cbow")}
# fmt: on
