"""`embedgpu prepare`."""

from embedgpu.cli.flags import Arguments
from embedgpu.config.settings import make_settings, only_settings
from embedgpu.console import transcript
from embedgpu.console.streams import say
from embedgpu.formats.prepared import PREPARED_SETTINGS, prepare
from embedgpu.text.source import Source

_USED_FLAGS = {
    *PREPARED_SETTINGS,
    "train_file",
    "spm_model",
    "compress_file",
    "num_gz_file",
    "thread",
    "verbose",
    "debug",
}


def run_prepare(arguments: Arguments) -> None:
    transcript.warn_of_unused(arguments.given, _USED_FLAGS, "prepare")
    settings, path = make_settings(only_settings(arguments.given)), arguments.options["output"]
    dictionary, examples = prepare(Source.examples(arguments.given["train_file"], settings), settings, path)
    say(f"Prepared {path}: {examples:,} examples, {dictionary.word_count:,} words, {dictionary.label_count:,} labels.")
