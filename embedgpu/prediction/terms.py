"""From a text to the terms that BM25 counts: stems of words, or pairs of characters where there are no spaces."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from embedgpu.config.specs import suggestion
from embedgpu.errors import SettingsError
from embedgpu.system.extras import hidden
from embedgpu.text.cells import spelled
from embedgpu.text.folding import pieces_of

try:
    import snowballstemmer

    with hidden("jax"), hidden("jax.lax"):  # bm25s would start JAX, which takes most of a GPU's memory.
        from bm25s import stopwords
except ModuleNotFoundError as error:
    raise SettingsError(
        "BM25 needs bm25s and snowballstemmer: install embedgpu with the extra `search`, or give a lexical weight of 0."
    ) from error

NO_LANGUAGE = "none"
_OTHERS = "danish", "dutch", "french", "german", "italian", "norwegian", "portuguese", "russian", "spanish", "swedish"
_STOP_WORDS = {name: frozenset(getattr(stopwords, f"STOPWORDS_{name.upper()}")) for name in (*_OTHERS, "turkish")}
_STOP_WORDS["english"] = frozenset(stopwords.STOPWORDS_EN_PLUS)
_TELLING_SHARE = 0.25  # Of stop words. Prose has about 0.4 of its own language's, and rarely 0.2 of another's.
_FEWEST_STOP_WORDS = 4  # Different ones. A list of hats is not German.
_SAMPLED_TEXTS, _SAMPLED_BYTES = 500, 1000

_HAN = "\u3005-\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Thai and Lao, Burmese, Khmer, kana, and Korean, which joins its particles to its words.
_UNSPACED = re.compile(f"([{_HAN}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\uac00-\ud7a3]+)")
_HAN_CHARACTER = re.compile(f"[{_HAN}]")


def _is_word(piece: str) -> bool:
    """Folding makes a piece of each punctuation mark and symbol. Of those, only the likes of emoji are searched for."""
    category = unicodedata.category(piece[0])
    return category[0] not in "PS" or category == "So"


def _words(text: bytes) -> list[str]:
    return list(filter(_is_word, pieces_of(text)))


def _character_terms(run: str) -> list[str]:
    """Overlapping pairs find a word without knowing where it starts. A Chinese character is often a word itself."""
    if len(run) == 1:
        return [run]
    return [first + second for first, second in itertools.pairwise(run)] + _HAN_CHARACTER.findall(run)


def language_of(texts: Sequence[Any]) -> str:
    """The language whose stop words fill the texts, or else English, whose rules change little in other languages."""
    sample = texts[:: 1 + len(texts) // _SAMPLED_TEXTS]
    words = [word for text in sample for word in _words(spelled(text)[:_SAMPLED_BYTES])]
    found = {name: [word for word in words if word in stop_words] for name, stop_words in _STOP_WORDS.items()}
    best = max(found, key=lambda name: (len(found[name]), name == "english"))
    is_telling = len(found[best]) >= _TELLING_SHARE * len(words) and len(set(found[best])) >= _FEWEST_STOP_WORDS
    return best if is_telling else "english"


@functools.cache
def _languages() -> list[str]:
    return [*snowballstemmer.algorithms(), NO_LANGUAGE]


def check_language(language: str) -> str:
    if language not in _languages():
        raise SettingsError(
            f"language must be auto or one of {', '.join(_languages())}, not {language!r}."
            + suggestion(str(language), _languages())
        )
    return language


class Analyzer:
    """It serves one thread, as a stemmer does."""

    def __init__(self, language: str) -> None:
        self._stop_words = _STOP_WORDS.get(language, frozenset())
        self._stem = str if language == NO_LANGUAGE else snowballstemmer.stemmer(language).stemWord

    def _terms_of(self, words: list[str]) -> list[str]:
        terms = []
        for word in words:
            for run in filter(None, _UNSPACED.split(word)):
                if _UNSPACED.match(run):
                    terms += _character_terms(run)
                elif run.isprintable():
                    terms.append(self._stem(run))
                else:  # A stemmer refuses what stands for a byte that is not UTF-8.
                    terms.append(run)
        return terms

    def document_terms(self, text: bytes) -> list[str]:
        return self._terms_of(_words(text))

    def query_terms(self, text: bytes) -> list[str]:
        """Each once. Stop words count only in a query that has nothing else, such as "the who"."""
        words = _words(text)
        telling = [word for word in words if word not in self._stop_words]
        return list(dict.fromkeys(self._terms_of(telling or words)))
