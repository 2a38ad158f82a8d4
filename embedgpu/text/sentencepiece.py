"""`-tokenizer sentencepiece`: learning a model of pieces, and cutting words with it."""

import functools
import io
import itertools
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.lists import Lists, offsets_of
from embedgpu.core.symbols import Strings
from embedgpu.core.tokenizer import Cutter, Markup, Tokenizer
from embedgpu.errors import DataError, ModelFileError, SettingsError
from embedgpu.system.paths import FilePath
from embedgpu.system.threads import chunks, interruptibly
from embedgpu.system.timing import phase
from embedgpu.text.cutting import WordByWord
from embedgpu.text.sentencepiece_paths import without_paths

log = logging.getLogger("embedgpu")
# Learning takes time in step with the characters, the candidates and the rounds. Raising them gains very little.
_LEARNED_CHARACTERS, _CHARACTERS_PER_PIECE = 600_000, 50
_FEWEST_CANDIDATES, _CANDIDATES_PER_PIECE, _MOST_CANDIDATES = 32_000, 8, 1_000_000
_LONGEST_LEARNED_WORD = 4096
_LARGEST_VOCAB_SIZE = 10**9
# SentencePiece chooses among the candidates and the characters, but takes time in step with what it is asked for.
_MOST_PIECES = 2_500_000
_LEARNING_THREADS = 16  # Always: the count decides the order of sums, and so the pieces.
_WORDS_PER_BATCH = 1 << 17


@functools.lru_cache(8)
def _processor_of(tokenizer: bytes) -> Any:
    """Raises ValueError for bytes that are no SentencePiece model."""
    import sentencepiece

    try:
        processor = sentencepiece.SentencePieceProcessor()
        processor.LoadFromSerializedProto(tokenizer)
    except (RuntimeError, OSError, UnicodeError) as error:
        raise ValueError("it is not a SentencePiece model") from error
    return processor


@dataclass(frozen=True)
class SentencePiece:
    """A `Tokenizer`. Raises ValueError for a definition that is no SentencePiece model."""

    definition: bytes = field(repr=False)
    word_start = "\u2581".encode()
    cuts_word_by_word = True

    def __post_init__(self) -> None:
        _processor_of(self.definition)

    @classmethod
    def read(cls, path: FilePath) -> "SentencePiece":
        try:
            return cls(Path(path).read_bytes())
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ModelFileError(f"-spmModel '{path}' cannot be loaded: {cause}.") from error

    def stored(self) -> bytes:
        return without_paths(self.definition)

    def pieces(self, words: Strings, threads: int) -> tuple[Lists, list[bytes]]:
        processor = _processor_of(self.definition)
        lengths, items = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for part in chunks(words.size, _WORDS_PER_BATCH):
            some = Strings(words.data, words.starts[part.start : part.stop + 1])
            batch = [word.decode(errors="replace") for word in some.as_list()]
            encoded = processor.Encode(batch, num_threads=threads if len(batch) > 1000 else 1)
            lengths.append(np.fromiter(map(len, encoded), np.int64))
            items.append(np.fromiter(itertools.chain.from_iterable(encoded), np.int32))
        used, places = np.unique(np.concatenate(items), return_inverse=True)
        names = [processor.IdToPiece(piece).encode() for piece in used.tolist()]
        return Lists(offsets_of(np.concatenate(lengths)), places.astype(np.int32)), names

    def cutter(self, markup: Markup, threads: int) -> Cutter:
        return WordByWord(self, markup, threads)


def check_vocab_size(settings: Settings) -> None:
    if settings.vocab_size > _LARGEST_VOCAB_SIZE:
        raise SettingsError(
            f"-vocabSize must be at most {_LARGEST_VOCAB_SIZE}, not {settings.vocab_size}. 8000 to 64000 are usual."
        )


def _frequent_words(strings: Strings, counts: np.ndarray, characters: int) -> list[str]:
    """Lines of a word and its count, up to so many characters. Chance breaks ties, since a file may be sorted."""
    shuffled = np.random.default_rng(0).permutation(len(counts))
    lines = []
    for place in shuffled[np.argsort(-counts[shuffled], kind="stable")][:characters].tolist():
        word = strings.at(place)[:_LONGEST_LEARNED_WORD].decode(errors="ignore")
        if word:
            lines.append(f"{word}\t{counts[place]}")
        characters -= len(word)
        if characters <= 0:
            break
    return lines


@phase("learning the pieces")
def learn(strings: Strings, counts: np.ndarray, settings: Settings) -> Tokenizer:
    """A unigram model of words with their counts."""
    import sentencepiece

    size = min(settings.vocab_size, _MOST_PIECES)
    if not (lines := _frequent_words(strings, counts, max(_LEARNED_CHARACTERS, _CHARACTERS_PER_PIECE * size))):
        raise DataError("-tokenizer sentencepiece needs words to learn from, and the text has none.")
    model = io.BytesIO()
    train = functools.partial(
        sentencepiece.SentencePieceTrainer.Train,
        sentence_iterator=iter(lines), model_writer=model, input_format="tsv", hard_vocab_limit=False,
        vocab_size=size, bos_id=-1, eos_id=-1, num_threads=_LEARNING_THREADS, minloglevel=2,
        shrinking_factor=0.5, num_sub_iterations=1,
        seed_sentencepiece_size=min(_MOST_CANDIDATES, max(_FEWEST_CANDIDATES, _CANDIDATES_PER_PIECE * size)),
    )  # fmt: skip
    try:
        interruptibly(train, lambda seconds: log.info(f"learning pieces from {len(lines):,} words: {seconds} s so far"))
    except (RuntimeError, ValueError) as error:
        cause = str(error).rpartition("] ")[2].partition(" Increase")[0].strip(" .") or "the text has too few letters"
        raise DataError(f"SentencePiece cannot learn -vocabSize {settings.vocab_size} pieces: {cause}.") from error
    return SentencePiece(model.getvalue())
