"""`-tokenizer PATH`: a `tokenizer.json` of Hugging Face. Its library defines the pieces, and cuts all but WordPiece."""

import functools
import itertools
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embedgpu.core.lists import Lists, offsets_of
from embedgpu.core.symbols import END_TOKEN, Strings, pack_strings
from embedgpu.core.texts import Texts, new_bytes
from embedgpu.core.tokenizer import NO_MARKUP, NOT_A_LABEL, Cutter, Markup
from embedgpu.errors import DataError, ModelFileError, SettingsError
from embedgpu.system import hub
from embedgpu.system.extras import imported
from embedgpu.system.paths import FilePath
from embedgpu.system.threads import chunks
from embedgpu.text.cutting import TextByText, WordByWord
from embedgpu.text.wordpiece import WordPieceCutter, ids_of
from embedgpu.text.wordpiece_tables import WordPieceTables, has_tables

FILE_NAME = "tokenizer.json"
_TEXTS_PER_BATCH = 1 << 13
_COMPILED_FROM = 1 << 17  # Bytes of words. The library has cut fewer before our tables are made.
_SPACE_OR_CONTROL = re.compile("[\0- ]")
_CONTROL_PICTURES = 0x2400


class Rules(NamedTuple):
    """What another library does around the tokenizer. Our own models drop unknown pieces, and read whole texts."""

    keeps_unknown: bool = False
    max_characters: int = 0  # A text ends after so many characters. 0 is no limit.
    max_pieces: int = 0  # It then ends after so many pieces, known or not.


def imported_library() -> Any:
    """Its version 1 has another interface, which cannot show how a word is normalised. Our tables need that."""
    library = imported("tokenizers", "A tokenizer.json", extra="static")
    if not library.__version__.startswith("0."):
        raise SettingsError(
            f"A tokenizer.json needs tokenizers below version 1, and {library.__version__} is installed: "
            "install embedgpu with the extra `static`."
        )
    return library


def _name_of(token: str) -> bytes:
    """A token as a word of our dictionary. Those hold no spaces, and nothing that the readers take for markup."""
    name = _SPACE_OR_CONTROL.sub(lambda found: "\u2060" + chr(_CONTROL_PICTURES + ord(found[0])), token).encode()
    if name in (b"", END_TOKEN) or token.startswith("\ufeff"):
        return NOT_A_LABEL + name
    return name


@dataclass(frozen=True)
class HuggingFace:
    """A `Tokenizer`. Its definition is JSON, with the content of a `tokenizer.json` and the `Rules`."""

    definition: bytes = field(repr=False)
    word_start = b""

    @classmethod
    def of(cls, description: dict[str, Any], rules: Rules = Rules()) -> "HuggingFace":  # noqa: B008
        """Raises ValueError if the library refuses it. A transformer's padding and truncation do not apply to a sum."""
        whole = {"tokenizer": description | {"padding": None, "truncation": None}, "rules": rules._asdict()}
        return cls.checked(json.dumps(whole, ensure_ascii=False, separators=(",", ":")).encode())

    @classmethod
    def checked(cls, definition: bytes) -> "HuggingFace":
        tokenizer = cls(definition)
        _ = tokenizer.library, tokenizer.rules
        return tokenizer

    @classmethod
    def read(cls, path: FilePath) -> "HuggingFace":
        """From the file, from the folder of a model, or from the hub."""
        imported_library()  # Its absence is no fault of the file.
        local = hub.downloaded(path, [FILE_NAME])
        try:
            return cls.of(read_description(local / FILE_NAME if local.is_dir() else local))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ModelFileError(f"-tokenizer '{path}' gives no {FILE_NAME} that can be loaded: {cause}.") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return HuggingFace, (self.definition,)

    def stored(self) -> bytes:
        return self.definition

    @functools.cached_property
    def _parsed(self) -> dict[str, Any]:
        return json.loads(self.definition)

    @property
    def description(self) -> dict[str, Any]:
        return self._parsed["tokenizer"]

    @functools.cached_property
    def rules(self) -> Rules:
        return Rules(**self._parsed["rules"])

    @functools.cached_property
    def library(self) -> Any:
        tokenizers, text = imported_library(), json.dumps(self.description)
        try:
            return tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # It raises no narrower kind.
            raise ValueError(str(error)) from error

    @functools.cached_property
    def tokens(self) -> list[str]:
        """By id. An id that no token has gets a name that no text gives."""
        by_id = {number: token for token, number in self.library.get_vocab().items()}
        return [by_id.get(number, f"\u2060{number}") for number in range(max(by_id, default=-1) + 1)]

    @functools.cached_property
    def names(self) -> list[bytes]:
        """The `tokens`, as a dictionary spells them."""
        return list(map(_name_of, self.tokens))

    @functools.cached_property
    def unknown_id(self) -> int:
        """That of the token for what has no pieces, or -1."""
        model = self.description["model"]
        number = self.library.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        return -1 if number is None else number

    @property
    def _dropped_id(self) -> int:
        return -1 if self.rules.keeps_unknown else self.unknown_id

    @functools.cached_property
    def _is_wordpiece(self) -> bool:
        return has_tables(self.description)

    @functools.cached_property
    def _tables(self) -> WordPieceTables:
        return WordPieceTables(self.library, self.description)

    @property
    def cuts_word_by_word(self) -> bool:
        return self._is_wordpiece and not self.rules.max_pieces

    def for_training(self) -> "HuggingFace":
        return self if self.rules == Rules() else HuggingFace.of(self.description)

    def token_texts(self) -> list[bytes]:
        """By id: what a token is in a text, without the marks that say where in a word it stands.

        A special token, such as [CLS], is nothing.
        """
        prefix = self.description["model"].get("continuing_subword_prefix") or ""
        texts = self.library.decode_batch([[number] for number in range(len(self.tokens))])
        return [text.removeprefix(prefix).strip().encode() for text in texts]

    def ids_by_library(self, texts: list[bytes]) -> Lists:
        rules, lists = self.rules, []
        for part in chunks(len(texts), _TEXTS_PER_BATCH):
            batch = [text.decode(errors="replace")[: rules.max_characters or None] for text in texts[part]]
            try:
                encodings = self.library.encode_batch_fast(batch, add_special_tokens=False)
            except Exception as error:  # As when it lacks its own unknown token.
                raise DataError(f"The model's tokenizer.json cannot cut a text: {error}.") from error
            lists += [np.array(each.ids[: rules.max_pieces or None], np.int32) for each in encodings]
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        return Lists(offsets_of(lengths), np.concatenate([np.empty(0, np.int32), *lists]))

    def ids(self, texts: Strings) -> Lists:
        """Each text's pieces, as the library numbers them. The unknown ones are still among them."""
        if not self.cuts_word_by_word or len(texts.data) < _COMPILED_FROM:
            return self.ids_by_library(texts.as_list())
        cutting = self._tables.cutting(NO_MARKUP, names=pack_strings([]))
        ids, left_out = ids_of(cutting, Texts.between(texts.data, texts.starts, new_bytes))
        others = self.ids_by_library(texts.take(left_out).as_list())
        lengths = np.diff(ids.starts)
        lengths[left_out] = np.diff(others.starts)
        places = np.repeat(ids.starts[left_out], lengths[left_out])
        return Lists(offsets_of(lengths), np.insert(ids.items, places, others.items))

    def pieces(self, words: Strings, threads: int) -> tuple[Lists, list[bytes]]:
        starts, ids = self.ids(words)
        is_kept = ids != self._dropped_id
        starts, ids = offsets_of(is_kept)[starts], ids[is_kept]
        is_used = np.zeros(len(self.names), bool)
        is_used[ids] = True
        places = np.cumsum(is_used, dtype=np.int32) - 1
        return Lists(starts, places[ids]), list(itertools.compress(self.names, is_used))

    def plain_cutter(self, markup: Markup) -> TextByText:
        """It needs no compiler."""
        names = [b"" if number == self._dropped_id else name for number, name in enumerate(self.names)]
        return TextByText(self.ids_by_library, names, markup)

    def cutter(self, markup: Markup, threads: int) -> Cutter:
        if markup.drops_labels:  # Such a model embeds each word on its own.
            return WordByWord(self, markup, threads)
        plain, (_, max_characters, max_pieces) = self.plain_cutter(markup), self.rules
        if not self._is_wordpiece or (max_pieces and markup.has_labels):
            return plain
        return WordPieceCutter(self._tables.cutting(markup, plain.names), plain, max_characters, max_pieces)


def read_description(path: Path) -> dict[str, Any]:
    description = json.loads(path.read_bytes())
    if not (isinstance(description, dict) and "model" in description):
        raise ValueError(f"{path.name} describes no tokenizer")
    return description
