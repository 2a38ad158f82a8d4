"""What every kind of examples can do: files, lines in memory, texts with labels, or a prepared corpus."""

import abc
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from embedgpu.config.settings import SPECS, TABLE_SETTINGS, Settings
from embedgpu.core.corpus import Corpus, Share
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.model_data import ModelData
from embedgpu.text import reader, sentencepiece
from embedgpu.text.collection import examples_at
from embedgpu.text.input_files import is_pipe
from embedgpu.text.reader import (
    Learner,
    Scan,
    examples_in_parts,
    new_spelling,
    read_training_data,
    require_symbols,
    scan_every_line,
    scan_examples,
)
from embedgpu.text.source import Excerpt, Source, in_groups, joined

log = logging.getLogger("embedgpu")


class Input(abc.ABC):
    """A new kind needs only `part` and `scan`."""

    name: str  # For messages.
    paths: tuple[str, ...] = ()  # The files that it reads.
    spelling = Spelling()  # What a dictionary that is made for it remembers.
    has_dictionary = False  # Each of its parts knows the symbols and counts of the whole.

    def source_for_gpu(self, settings: Settings) -> Source | None:
        """Its files, if a token is just its bytes. None is a pipe, since the host may have to read them again."""
        return None

    def table_settings_used(self) -> set[str]:
        return set()

    @abc.abstractmethod
    def part(self, share: Share) -> "Input":
        """What one of several processes reads."""

    @abc.abstractmethod
    def scan(self, settings: Settings, spelling: Spelling, learn: Learner = sentencepiece.learn) -> Scan: ...

    def scan_every_line(self, settings: Settings, spelling: Spelling) -> Scan:
        """Also the lines that are no examples, so that each keeps its number."""
        raise NotImplementedError

    def scan_anew(self, settings: Settings) -> tuple[Scan, Dictionary]:
        scan = self.scan(settings, new_spelling(settings, self.spelling))
        return scan, Dictionary.from_counts(scan.symbols, scan.counts, scan.is_label, settings, scan.spelling)[0]

    def read(self, settings: Settings) -> tuple[Dictionary, Corpus]:
        """The examples, and a dictionary made for them."""
        scan, dictionary = self.scan_anew(settings)
        require_symbols(dictionary, scan.counts, self.name)
        return dictionary, scan.build(dictionary)

    def examples_for(self, model: ModelData) -> Corpus:
        """Tokens that the model does not know vanish."""
        return self.scan(model.settings, model.dictionary.spelling).build(model.dictionary)

    def parts_for(
        self, model: ModelData, when_read: Callable[[int], object] = int, whole: bool = False
    ) -> Iterable[Corpus]:
        """The same examples, in parts unless they must be `whole`. `when_read` gets their number once it is known."""
        when_read((corpus := self.examples_for(model)).lines)
        return [corpus]

    def excerpts(self, spelling: Spelling) -> Iterator["Input"]:
        """The input in pieces of bounded size, each of which can be read more than once."""
        yield self


class TextInput(Input):
    """Lines in the format of -fileFormat."""

    def __init__(self, source: Source) -> None:
        self._source, self.name, self.paths = source, source.name, source.paths

    @classmethod
    def at(cls, data: Any, settings: Settings) -> "TextInput":
        return cls(examples_at(data, settings))

    def table_settings_used(self) -> set[str]:
        return self._source.table_settings_used()

    def source_for_gpu(self, settings: Settings) -> Source | None:
        source, has_plain_tokens = (
            self._source,
            not (settings.use_weight or settings.normalize_text or settings.log_counts or settings.intercept_weight),
        )
        is_whole = source.paths and source.share.parts == 1 and settings.tokenizer == "space"
        return source if has_plain_tokens and is_whole and not any(map(is_pipe, source.paths)) else None

    def part(self, share: Share) -> "TextInput":
        return TextInput(self._source.part(share))

    def scan(self, settings: Settings, spelling: Spelling, learn: Learner = sentencepiece.learn) -> Scan:
        return scan_examples(self._source, settings, spelling, learn)

    def scan_every_line(self, settings: Settings, spelling: Spelling) -> Scan:
        return scan_every_line(self._source, settings, spelling)

    def read(self, settings: Settings) -> tuple[Dictionary, Corpus]:
        """The same result in less memory, since the rare words are dropped before the corpus is made."""
        return read_training_data(self._source, settings)

    def parts_for(
        self, model: ModelData, when_read: Callable[[int], object] = int, whole: bool = False
    ) -> Iterable[Corpus]:
        if whole:
            return super().parts_for(model, when_read)
        return examples_in_parts(self._source, model.settings, model.dictionary, when_read)

    def excerpts(self, spelling: Spelling) -> Iterator["TextInput"]:
        source, lines_before = self._source, 0
        for blocks, _ in in_groups(source.blocks(cr_ends_line=not spelling.carriage_returns), reader.PART_BYTES):
            texts = list(map(joined, blocks))
            locate = functools.partial(lambda before, number: source.line_number(before + number), lines_before)
            yield TextInput(Excerpt(source.name, source.paths, [[text] for text in texts], locate))
            lines_before += sum(text.count(b"\n") for text in texts)


def warn_of_idle_table_settings(settings: Settings, inputs: Sequence[Input]) -> None:
    """They describe those of the inputs that are tables, and there may be none."""
    idle = {name for name in TABLE_SETTINGS if getattr(settings, name) != SPECS[name].default}
    for each in inputs:
        if idle:
            idle -= each.table_settings_used()
    for name in sorted(idle):
        needed = "a table whose labels are read from its columns" if name.startswith("label") else "a table"
        log.warning(f"-{SPECS[name].flag} has no effect without {needed}, which '{inputs[0].name}' is not")
