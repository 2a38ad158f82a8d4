"""`embedgpu prepare`."""

from embedgpu.cli.commands import PrepareFlags
from embedgpu.cli.flags import Arguments
from embedgpu.config.settings import make_settings
from embedgpu.console.streams import say
from embedgpu.formats.prepared import prepare
from embedgpu.text.collection import examples_at
from embedgpu.text.inputs import TextInput, warn_of_idle_table_settings


def run_prepare(arguments: Arguments[PrepareFlags]) -> None:
    settings, path = make_settings(arguments.settings), arguments.own.output
    source = examples_at(arguments.given["train_file"], settings)
    warn_of_idle_table_settings(settings, [TextInput(source)])
    dictionary, examples = prepare(source, settings, path)
    say(f"Prepared {path}: {examples:,} examples, {dictionary.word_count:,} words, {dictionary.label_count:,} labels.")
