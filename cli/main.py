"""Choosing the command, and turning every failure into one message and an exit code."""

import atexit
import gc
import importlib
import os
import re
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import embedgpu
from embedgpu.backends.choice import anticipate_gpu
from embedgpu.cli import flags, paths
from embedgpu.cli.commands import COMMANDS, OWN, QuantizeFlags
from embedgpu.config.distilling import DISTILL_KEYWORDS
from embedgpu.config.fasttext import GROUPS as FASTTEXT_GROUPS
from embedgpu.config.fasttext import OPTIONS, Options
from embedgpu.config.graphs import GRAPH_SETTINGS
from embedgpu.config.histories import RECOMMENDER_SETTINGS
from embedgpu.config.objectives import OBJECTIVES
from embedgpu.config.settings import SPECS, Flags
from embedgpu.config.specs import specs_of, suggestion
from embedgpu.console import streams
from embedgpu.errors import EmbedGPUError
from embedgpu.system import memory, signals

_BROKEN_PIPE_EXIT = 141
_QUERY_COST_PER_BYTE = 30  # The model is not known yet. With most, a gigabyte is worth a GPU.
_BORROWED_SETTINGS = {
    "distill": DISTILL_KEYWORDS,
    "recommend": RECOMMENDER_SETTINGS,
    "graph": ("validation_file", *GRAPH_SETTINGS),
}


def overview(group: str = "") -> str:
    """A `group` is the first word of some commands, with its space."""
    summaries = {name.removeprefix(group): each.summary for name, each in COMMANDS.items() if name.startswith(group)}
    summaries = {name: summary for name, summary in summaries.items() if " " not in name}
    if not group:
        summaries["fasttext"] = "all of fastText's commands, with its arguments and output"
    listing = "\n".join(f"  {name:{2 + max(map(len, summaries))}}{summary}" for name, summary in summaries.items())
    ending = f"`embedgpu {group}COMMAND -h` lists the flags."
    return f"usage: embedgpu {group}COMMAND [arguments]\n\nCommands:\n{listing}\n\n{ending}"


def usage(name: str) -> str:
    command = COMMANDS[name]
    text = f"usage: embedgpu {name} {command.arguments}\n\n{command.summary[0].upper()}{command.summary[1:]}."
    if command.objective:
        specs = ({} if command.own is QuantizeFlags else command.specs) | specs_of(command.own)
        groups = [group for group in (OWN, *FASTTEXT_GROUPS) if any(spec.group == group for spec in specs.values())]
        return f"{text} Defaults are in brackets.\n{flags.flag_help(specs.values(), groups)}"
    if own := specs_of(command.own):
        text += "\n" + flags.flag_help(own.values(), [OWN])
    if borrowed := _BORROWED_SETTINGS.get(name):
        text += f"\n\nIt also takes these of train's: {' '.join(f'-{SPECS[each].flag}' for each in borrowed)}"
    if name in ("train", "test", "prepare"):
        text += f"\n\nEvery flag takes one value; defaults are in brackets.\n{flags.flag_help()}"
    return text


def _set_up(name: str, arguments: flags.Arguments[Any]) -> None:
    """The log, and CUDA if it will be needed, before anything slow is imported."""
    command, own = COMMANDS[name], arguments.own
    chosen: Options | Flags
    if command.objective:
        chosen, text = OPTIONS[command.objective](**arguments.given), own.input
        streams.show_log(verbose=own.verbose > 2, debug=own.debug, quiet=own.verbose <= 0)
    else:
        chosen = Flags(**arguments.given)
        text = chosen.train_file
        streams.show_log(chosen.verbose, chosen.debug)
    if command.uses is not None:
        flags.warn_of_unused(arguments.given, command.uses, name)
    if command.own is QuantizeFlags:
        anticipate_gpu(own.device, f"{own.output}.bin", _QUERY_COST_PER_BYTE)
    elif (command.objective or name in ("train", "test", "tune")) and not chosen.distributed:
        cost = OBJECTIVES[command.objective or "starspace"].cost_per_byte
        anticipate_gpu(chosen.device, text, cost * chosen.epoch * chosen.dim)
    elif name in ("predict", "classify", "embed") and not chosen.distributed:
        anticipate_gpu(chosen.device, (*arguments.positional, None)[1], _QUERY_COST_PER_BYTE)


def _dispatch(name: str, words: Sequence[str]) -> int:
    command, debug, inputs = COMMANDS[name], False, ""
    try:
        arguments = flags.parse(words, command)
        flags.require(arguments, command)
        debug = "debug" in arguments.values
        inputs = paths.describe_inputs(name, arguments)
        paths.check_no_loss(name, arguments)
        _set_up(name, arguments)
        with streams.status_on_stderr(paths.writes_file_to_stdout(name, arguments)):
            module = importlib.import_module(f"embedgpu.cli.{command.module}")
            getattr(module, "run_" + re.sub("[ -]", "_", name.removeprefix("fasttext ")))(arguments)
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
        message = str(error)
        if isinstance(error, MemoryError) and not isinstance(error, EmbedGPUError):
            message = f"Out of memory{f' with {inputs}' if inputs else ''}. {error}"
        streams.remark(f"embedgpu: error: {message}")
        return 1


def _why_unknown(name: str, group: str) -> str:
    if f"fasttext {name}" in COMMANDS:
        return f"Unknown command {name!r}. fastText's is `embedgpu fasttext {name}`."
    known = [each.removeprefix(group) for each in COMMANDS if each.startswith(group)]
    return f"Unknown command {name!r}.{suggestion(name, known)}" if name else "No command was given."


def main(words: Sequence[str]) -> int:
    name = " ".join(words[:2])
    if name not in COMMANDS:
        name = " ".join(words[:1])
    if name in COMMANDS:
        try:
            with signals.as_interrupts():
                return _dispatch(name, words[len(name.split()) :])
        except KeyboardInterrupt as interrupt:
            return 128 + signals.cause_of(interrupt)
    if name in ("-version", "--version"):
        streams.say(f"embedgpu {embedgpu.__version__}")
        return 0
    group, name = ("fasttext ", " ".join(words[1:2])) if name == "fasttext" else ("", name)
    streams.say(overview(group))
    if name in ("help", *flags.HELP_FLAGS):
        if not group:
            streams.say("\nThe flags of train and test:", flags.flag_help())
        return 0
    streams.remark(f"embedgpu: error: {_why_unknown(name, group)}")
    return 1


class _WithoutPandas:
    """pyarrow imports pandas wherever it is installed, which takes as long as all our own imports."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("The commands do not use pandas.", name=name)


def run() -> NoReturn:
    """The process's entry point."""
    # Importing Numba and CuPy makes millions of lasting objects. Collecting among them at the usual rate,
    # and freeing them one by one at the end, would cost a short command a third of its time.
    gc.set_threshold(200_000, 50, 100)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Nothing here uses BLAS, which starts a thread per core.
    if sys.argv[1:2] not in (["plot"], ["distill"]):  # Their libraries need pandas.
        sys.meta_path.insert(0, _WithoutPandas())
    if sys.argv[1:2] in (["classify"], ["embed"]):
        memory.reuse_freed_memory()
    code = main(sys.argv[1:])
    if "mpi4py.MPI" in sys.modules:  # The launcher takes a rank that skips its shutdown for a crash.
        sys.exit(code)
    atexit._run_exitfuncs()  # noqa: SLF001
    for stream in (sys.stdout, sys.stderr):
        if stream:
            stream.flush()
    os._exit(code)
