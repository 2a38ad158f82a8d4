"""SentencePiece. It sees each distinct word once, so labels, weights and tabs never reach it."""

import functools
import io
import itertools
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.lists import Lists, offsets_of
from embedgpu.core.symbols import END_TOKEN, Strings, SymbolTable, pack_strings
from embedgpu.errors import DataError, ModelFileError, SettingsError
from embedgpu.system.paths import FilePath
from embedgpu.system.threads import chunks, interruptibly, usable_threads
from embedgpu.system.timing import phase
from embedgpu.text.scan import NOT_IN_NGRAMS, Splitting, Stream, hash_strings
from embedgpu.text.tokens import Kept, Part, Tokenized, Vocabulary
from embedgpu.text.words import WORDS, split_words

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
_NOT_A_LABEL = "\u2060".encode()  # Goes before a piece that happens to start like a label.


@functools.lru_cache(8)
def processor_of(tokenizer: bytes) -> Any:
    """Raises ValueError for bytes that are no SentencePiece model."""
    import sentencepiece

    try:
        processor = sentencepiece.SentencePieceProcessor()
        processor.LoadFromSerializedProto(tokenizer)
    except (RuntimeError, OSError, UnicodeError) as error:
        raise ValueError("it is not a SentencePiece model") from error
    return processor


def read_tokenizer(path: FilePath) -> bytes:
    try:
        processor_of(tokenizer := Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise ModelFileError(f"-spmModel '{path}' cannot be loaded: {getattr(error, 'strerror', error)}.") from error
    return tokenizer


def are_words(strings: Strings, splitting: Splitting) -> np.ndarray:
    labels = strings.start_with(splitting.label_prefix.tobytes()) & (not splitting.literal)
    return ~(labels | strings.equal(END_TOKEN) & splitting.end_token)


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
        if word := strings.at(place)[:_LONGEST_LEARNED_WORD].decode(errors="ignore"):
            lines.append(f"{word}\t{counts[place]}")
        if (characters := characters - len(word)) <= 0:
            break
    return lines


@phase("learning the pieces")
def learn(strings: Strings, counts: np.ndarray, settings: Settings) -> bytes:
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
    return model.getvalue()


def _encode(words: Strings, processor: Any, threads: int) -> tuple[Lists, list[bytes]]:
    """Each word's pieces, as places in a list of their names."""
    lengths, items = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
    for part in chunks(words.size, _WORDS_PER_BATCH):
        batch = [word.decode(errors="replace") for word in words.take(np.arange(part.start, part.stop)).as_list()]
        encoded = processor.Encode(batch, num_threads=threads if len(batch) > 1000 else 1)
        lengths.append(np.fromiter(map(len, encoded), np.int64))
        items.append(np.fromiter(itertools.chain.from_iterable(encoded), np.int32))
    used, places = np.unique(np.concatenate(items), return_inverse=True)
    names = [processor.IdToPiece(piece).encode() for piece in used.tolist()]
    return Lists(offsets_of(np.concatenate(lengths)), places.astype(np.int32)), names


class _CutWhenRead:
    """A block's stream with each word replaced by its pieces, which share the word's weight."""

    def __init__(self, kept: Kept, places: np.ndarray, pieces: Lists, hashes: np.ndarray) -> None:
        self._kept, self._places, self._pieces, self._hashes = kept, places, pieces, hashes

    def stream(self) -> Stream:
        old = self._kept.stream()
        tokens, repeats = old.ids >= 0, np.ones(len(old.ids), np.int64)
        pieces, repeats[tokens] = self._pieces.joined(self._places[old.ids[tokens]])
        new = Stream(*(np.repeat(array, repeats) if len(array) else array for array in old))
        new.ids[new.ids >= 0] = pieces
        if len(new.hashes):
            new.hashes[new.ids >= 0] = self._hashes[pieces]
        return new


def cut_into_pieces(text: Tokenized, tokenizer: bytes, splitting: Splitting, settings: Settings) -> Tokenized:
    """The same text, as if it had been written in pieces."""
    seen, prefix, threads = text.seen, os.fsencode(settings.label), usable_threads(settings.thread)
    is_word = are_words(seen.strings, splitting)
    words = seen.strings.take(np.flatnonzero(is_word))
    encoded, names = split_words(words) if tokenizer == WORDS else _encode(words, processor_of(tokenizer), threads)
    spelled = pack_strings(_NOT_A_LABEL * name.startswith(prefix) + name for name in names)
    symbols = spelled.followed_by(seen.strings.take(np.flatnonzero(~is_word)))
    lengths = np.zeros(seen.size, np.int64)
    lengths[is_word] = np.diff(encoded.starts)
    whole = np.where(is_word, -1, len(names) + np.cumsum(~is_word) - 1)
    pieces = Lists(offsets_of(lengths), encoded.items).led_by(whole)
    table = SymbolTable()
    counts = np.bincount(pieces.items, np.repeat(seen.counts, np.diff(pieces.starts)), symbols.size).astype(np.int64)
    pieces = pieces._replace(items=table.add(symbols.keyed(), counts)[pieces.items])
    hashes = np.where(table.strings.start_with(prefix), NOT_IN_NGRAMS, hash_strings(table.strings))
    parts = {
        number: Part(_CutWhenRead(part.kept, text.numberings[part.numbering], pieces, hashes), part.lines, 0)
        for number, part in text.parts.items()
    }
    vocabulary = Vocabulary(table.strings, table.keys, table.counts)
    return replace(text, seen=vocabulary, parts=parts, numberings={0: np.arange(len(table), dtype=np.int32)})
