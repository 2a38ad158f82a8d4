"""Choosing the command, and turning every failure into one message and an exit code."""

import atexit
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import embedgpu
from embedgpu.backends.choice import anticipate_gpu
from embedgpu.cli import flags
from embedgpu.config.fasttext import GROUPS as FASTTEXT_GROUPS
from embedgpu.config.fasttext import CommandOptions, command_specs, refuse_left_out
from embedgpu.config.settings import SPECS, Flags
from embedgpu.config.specs import suggestion
from embedgpu.console import streams
from embedgpu.errors import EmbedGPUError
from embedgpu.system import atomic, signals


class Command(NamedTuple):
    module: str  # Has a function `run_<command>`. It is imported only after the command line has proved sound.
    arguments: str
    summary: str
    positional: range = range(1)
    required: tuple[str, ...] = ()
    options: tuple[tuple[str, str], ...] = ()  # Flags of this command alone, with their help.


COMMANDS = {
    "train": Command(
        "starspace", "-trainFile FILE -model MODEL [flags]", "train a model", required=("trainFile", "model")
    ),
    "test": Command(
        "starspace",
        "-testFile FILE -model MODEL [flags], or MODEL FILE [K]",
        "rank a test set's answers",
        range(4),
        required=("testFile", "model"),
    ),
    **{
        name: Command("fasttext", "-input FILE -output NAME [flags]", summary, required=("input", "output"))
        for name, summary in (
            ("supervised", "train fastText's classifier"),
            ("skipgram", "train fastText's word vectors, predicting neighbours from a word"),
            ("cbow", "train fastText's word vectors, predicting a word from its neighbours"),
        )
    },
    "predict": Command(
        "inference",
        "MODEL [FILE] [-K 5] [-basedoc FILE] [-excludeInput 1]",
        "give each line its best labels or documents",
        range(1, 3),
        options=(("format", "tsv or jsonl [tsv]"), ("output", "the file to write [standard output]")),
    ),
    "embed": Command(
        "inference",
        "MODEL [FILE] -output FILE.npy",
        "give each line a vector",
        range(1, 3),
        required=("output",),
        options=(
            ("output", "the NumPy file to write"),
            ("side", "lhs for inputs, rhs for candidates, word for a word a line [lhs]"),
        ),
    ),
    "export": Command(
        "model_files",
        "MODEL OUTPUT [-format F]",
        "convert a model to another format",
        range(2, 3),
        options=(("format", "starspace, fasttext, safetensors, tsv, vec, or projector for a folder [auto]"),),
    ),
    "info": Command(
        "model_files", "FILE", "describe a model or a prepared corpus, and verify its checksums", range(1, 2)
    ),
    "plot": Command(
        "model_files",
        "MODEL -output FILE.png",
        "draw the training curves and a map of the vectors",
        range(1, 2),
        required=("output",),
        options=(
            ("output", "the picture to write: .png, .svg or .pdf"),
            ("among", "labels or words [labels, if there are any]"),
            ("points", "how many of the most frequent to draw [200]"),
        ),
    ),
    "embed_doc": Command("tools", "MODEL [FILE]", "print a vector for each line", range(1, 3)),
    "query_nn": Command("tools", "MODEL [K]", "print the symbols nearest to each line", range(1, 3)),
    "query_predict": Command("tools", "MODEL K [BASEDOC]", "print the best candidates for each line", range(2, 4)),
    "print_ngrams": Command("tools", "MODEL", "print the row of the n-gram on each line", range(1, 3)),
    "prepare": Command(
        "prepare",
        "-trainFile FILE -output CORPUS [flags]",
        "tokenise text once, for data larger than memory",
        required=("trainFile", "output"),
        options=(("output", "the corpus to write; give it to train as -trainFile"),),
    ),
    "dataset": Command(
        "data",
        "NAME [-output DIR] [-archive FILE]",
        "download and convert ag_news, fb15k, lastfm or cooking",
        range(1, 2),
        options=(
            ("output", "the folder for the converted files [./NAME]"),
            ("archive", "convert this archive instead of downloading one"),
        ),
    ),
    "convert": Command(
        "data",
        "TABLE -text COLUMNS [flags]",
        "turn a CSV, TSV or JSON Lines table into training lines",
        range(1, 2),
        required=("text",),
        options=(
            ("text", "the columns that hold the text, separated by commas"),
            ("labels", "the columns that hold labels"),
            ("labelSep", "what separates several labels in one cell [none]"),
            ("weight", "the column that holds each example's weight"),
            ("separator", "the table's field separator, or tab [detected]"),
            ("encoding", "the table's encoding [detected]"),
            ("output", "the file to write [standard output]"),
            ("fileFormat", "labelDoc makes each text column a document [fastText]"),
            ("label", "the prefix to give labels [__label__]"),
        ),
    ),
    "shims": Command("shims", "DIR", "write executables named like StarSpace's into a folder", range(1, 2)),
    "demo": Command("demo", "[DIR] [flags]", "train and test on Python's own docstrings", range(2)),
    "doctor": Command("doctor", "[-device D]", "check the GPU and the CPU, and fill the caches"),
}
_FASTTEXT_QUERIES = {
    "predict-prob": "predict MODEL FILE -K K",
    "test-label": "test MODEL FILE -allMetrics 1",
    "print-word-vectors": "embed MODEL FILE -side word -output FILE.npy",
    "print-sentence-vectors": "embed MODEL FILE -output FILE.npy",
    "nn": "query_nn MODEL K",
    "dump": "info MODEL",
}
_BROKEN_PIPE_EXIT = 141


def overview() -> str:
    listing = "\n".join(f"  {name:15}{command.summary}" for name, command in COMMANDS.items())
    return f"usage: embedgpu COMMAND [arguments]\n\nCommands:\n{listing}\n\n`embedgpu COMMAND -h` lists the flags."


def usage(name: str) -> str:
    command = COMMANDS[name]
    text = f"usage: embedgpu {name} {command.arguments}\n\n{command.summary[0].upper()}{command.summary[1:]}."
    if command.options:
        text += "\n\n" + "\n".join(f"  -{flag:21}{description}" for flag, description in command.options)
    if command.module in ("starspace", "prepare"):
        return f"{text} Every flag takes one value; defaults are in brackets.\n{flags.flag_help()}"
    if command.module == "fasttext":
        return f"{text} Defaults are in brackets.\n{flags.flag_help(command_specs(name).values(), FASTTEXT_GROUPS)}"
    return text


def _parse(name: str, words: Sequence[str]) -> flags.Arguments:
    command = COMMANDS[name]
    specs = command_specs(name) if command.module == "fasttext" else SPECS
    arguments = flags.parse(words, command.positional, [flag for flag, _ in command.options], specs)
    if name == "test":  # As fastText's test is called.
        for setting, word in zip(("model", "test_file", "k"), arguments.positional, strict=False):
            if setting in arguments.given:
                raise flags.UsageError(
                    f"Unexpected argument {word!r}. Flags start with a dash, and each takes one value."
                )
            arguments.given[setting] = flags.parse_value(SPECS[setting], word)
    flags.require(arguments, command.required, specs)
    return arguments


def _writes_file_to_stdout(name: str, arguments: flags.Arguments) -> bool:
    """As with `-predictionFile /dev/stdout`. Status lines must then stay out of it."""
    named = {"train": ["model"], "test": ["prediction_file", "json"]}.get(name, ["output"])
    paths = [(arguments.given | arguments.options).get(each) for each in named]
    paths += arguments.positional[1:] if name == "export" else []
    return any(path and atomic.leads_to(atomic.STDOUT, path) for path in paths)


def _dispatch(name: str, words: Sequence[str]) -> int:
    command, debug = COMMANDS[name], False
    try:
        arguments = _parse(name, words)
        debug = arguments.given.get("debug", False)
        if command.module == "fasttext":
            options = CommandOptions(**arguments.given)
            streams.show_log(options.verbose > 2, debug, quiet=options.verbose == 0)
            shared = {name: getattr(options, name) for name in ("device", "epoch", "dim", "distributed")}
            anticipate_gpu(Flags(train_file=options.input, **shared), passes=10 if name != "supervised" else 1)
        else:
            chosen = Flags(**arguments.given)
            streams.show_log(chosen.verbose, debug)
            if name in ("train", "test"):
                anticipate_gpu(chosen)
        with streams.status_on_stderr(_writes_file_to_stdout(name, arguments)):
            getattr(importlib.import_module(f"embedgpu.cli.{command.module}"), f"run_{name}")(arguments)
        return 0
    except flags.HelpWanted:
        streams.say(usage(name))
        return 0
    except BrokenPipeError:
        streams.discard_stdout()
        return _BROKEN_PIPE_EXIT
    except (EmbedGPUError, MemoryError, OSError) as error:
        if debug:
            traceback.print_exc()
        if isinstance(error, flags.UsageError):
            streams.say(usage(name))
        cause = "Out of memory. " if isinstance(error, MemoryError) and not isinstance(error, EmbedGPUError) else ""
        streams.remark(f"embedgpu: error: {cause}{error}")
        return 1


def _why_unknown(name: str) -> str:
    try:
        refuse_left_out(name)
    except EmbedGPUError as error:
        return str(error)
    if name in _FASTTEXT_QUERIES:
        return f"Unknown command {name!r}. The nearest to fastText's is `embedgpu {_FASTTEXT_QUERIES[name]}`."
    return f"Unknown command {name!r}.{suggestion(name, COMMANDS)}" if name else "No command was given."


def main(words: Sequence[str]) -> int:
    name = words[0] if words else ""
    if name in COMMANDS:
        try:
            with signals.as_interrupts():
                return _dispatch(name, words[1:])
        except KeyboardInterrupt as interrupt:
            return 128 + signals.cause_of(interrupt)
    if name in ("-version", "--version"):
        streams.say(f"embedgpu {embedgpu.__version__}")
        return 0
    streams.say(overview())
    if name in ("help", *flags.HELP_FLAGS):
        streams.say("\nThe flags of train and test:", flags.flag_help())
        return 0
    streams.remark(f"embedgpu: error: {_why_unknown(name)}")
    return 1


def run() -> NoReturn:
    """The process's entry point."""
    # Importing Numba and CuPy makes millions of lasting objects. Collecting among them at the usual rate,
    # and freeing them one by one at the end, would cost a short command a third of its time.
    gc.set_threshold(200_000, 50, 100)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Nothing here uses BLAS, which starts a thread per core.
    code = main(sys.argv[1:])
    if "mpi4py.MPI" in sys.modules:  # The launcher takes a rank that skips its shutdown for a crash.
        sys.exit(code)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        if stream:
            stream.flush()
    os._exit(code)
