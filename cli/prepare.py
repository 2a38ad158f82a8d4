"""`embedgpu prepare`."""

from embedgpu.cli.commands import PrepareFlags
from embedgpu.cli.flags import Arguments
from embedgpu.config.settings import make_settings
from embedgpu.console.streams import say
from embedgpu.formats.prepared import prepare
from embedgpu.text.source import Source


def run_prepare(arguments: Arguments[PrepareFlags]) -> None:
    settings, path = make_settings(arguments.settings), arguments.own.output
    dictionary, examples = prepare(Source.examples(arguments.given["train_file"], settings), settings, path)
    say(f"Prepared {path}: {examples:,} examples, {dictionary.word_count:,} words, {dictionary.label_count:,} labels.")
