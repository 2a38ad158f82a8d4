"""Character n-grams, hashed as fastText hashes them."""

import functools
import re

import numpy as np

from embedgpu.compiled.jit import compiled, inlined
from embedgpu.config.settings import Settings
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.lists import Lists, offsets_of
from embedgpu.core.symbols import END_TOKEN, Strings
from embedgpu.system.threads import chunks, for_each, usable_threads

_OPENING, _CLOSING = b"<>"
_FNV_START, _FNV_PRIME = 2166136261, 16777619
_WORDS_PER_TASK = 1 << 15


@inlined
def _bracketed(data: np.ndarray, start: int, size: int, place: int) -> int:
    """A byte of <word>, which has `size` bytes, as a signed number."""
    return _OPENING if place == 0 else _CLOSING if place == size - 1 else int(np.int8(data[start + place - 1]))


@inlined
def place_of(bucket: int, places: np.ndarray) -> int:
    """Its row among the buckets' rows, or -1 if it was pruned. `places` are the dictionary's."""
    return int(np.int64(places[np.uint64(bucket)])) - 1 if len(places) else bucket


@inlined
def list_ngrams(
    data: np.ndarray, start: int, stop: int, first: int, shortest: int, longest: int, bucket: int, places: np.ndarray,
    out: np.ndarray, count: int,
) -> int:  # fmt: skip
    """Put the places of the n-grams that start at byte `first` of <word> at out[count:], and return the new count.

    With an empty `out`, it only counts. A negative `longest` is no limit.
    """
    size, state, characters = stop - start + 2, _FNV_START, 0
    if _bracketed(data, start, size, first) & 0xC0 == 0x80:  # Inside a UTF-8 character.
        return count
    for place in range(first, size):
        state = (state ^ _bracketed(data, start, size, place)) * _FNV_PRIME & 0xFFFFFFFF
        if place + 1 < size and _bracketed(data, start, size, place + 1) & 0xC0 == 0x80:
            continue
        characters += 1
        if characters >= shortest and (characters > 1 or 0 < first <= place < size - 1):
            row = place_of(int(np.int64(np.uint32(state) % np.uint32(bucket))), places) if len(out) + len(places) else 0
            if len(out) and row >= 0:
                out[count] = row
            count += int(row >= 0)
        if characters == longest:
            break
    return count


@compiled
def _hash_ngrams(
    words: Strings, wanted: np.ndarray, shortest: int, longest: int, bucket: int, places: np.ndarray,
    starts: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """With an empty `out`, only count each word's n-grams, into `starts`."""
    for word in range(len(wanted)):
        start, stop, count = words.starts[word], words.starts[word + 1], starts[word]
        for first in range(stop - start + 2 if wanted[word] else 0):
            count = list_ngrams(words.data, start, stop, first, shortest, longest, bucket, places, out, count)
        if not len(out):
            starts[word] = count


def ngram_rows(strings: Strings, is_word: np.ndarray, settings: Settings, dictionary: Dictionary) -> Lists:
    """The rows of each word's character n-grams."""
    hashing = settings.minn, settings.maxn, settings.bucket, dictionary.bucket_places
    wanted = is_word & (settings.maxn != 0) & ~(strings.equal(END_TOKEN) & settings.traits.ends_lines)

    def fill(starts: np.ndarray, out: np.ndarray) -> None:
        def fill_part(part: slice) -> None:
            words = Strings(strings.data, strings.starts[part.start : part.stop + 1])
            _hash_ngrams(words, wanted[part], *hashing, starts[part], out)

        parts = list(chunks(strings.size if wanted.any() else 0, _WORDS_PER_TASK))
        for_each(fill_part, parts, max(1, min(len(parts), usable_threads(settings.thread))))

    counts = np.zeros(strings.size, np.int64)
    fill(counts, np.empty(0, np.int32))
    lists = Lists(offsets_of(counts), np.empty(counts.sum(), np.int32))
    if len(lists.items):
        fill(*lists)
        np.add(lists.items, len(dictionary), out=lists.items)
    return lists


def hash_of(text: bytes) -> int:
    """What `list_ngrams` takes the bucket from."""
    return functools.reduce(
        lambda state, byte: (state ^ byte - 2 * (byte & 128)) * _FNV_PRIME % 2**32, text, _FNV_START
    )


def named_ngrams(word: bytes, settings: Settings, dictionary: Dictionary) -> list[tuple[bytes, int]]:
    """A word's character n-grams and their rows, in the order of `ngram_rows`."""
    if not settings.maxn or (word == END_TOKEN and settings.traits.ends_lines):
        return []
    characters, places = re.findall(rb"(?s).[\x80-\xbf]*", b"<%b>" % word), dictionary.bucket_places
    longest = settings.maxn if settings.maxn > 0 else len(characters)
    ngrams = [
        b"".join(characters[first:stop])
        for first in range(len(characters))
        for stop in range(first + max(1, settings.minn), min(first + longest, len(characters)) + 1)
        if stop - first > 1 or 0 < first < len(characters) - 1
    ]
    buckets = [hash_of(ngram) % settings.bucket for ngram in ngrams]
    kept = (places[buckets] - 1).tolist() if len(places) else buckets
    return [(ngram, len(dictionary) + place) for ngram, place in zip(ngrams, kept, strict=True) if place >= 0]
