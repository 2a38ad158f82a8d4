"""A model of sentence-transformers as the teacher."""

import functools
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from embedgpu.core.lists import Lists
from embedgpu.core.symbols import pack_strings
from embedgpu.errors import ModelFileError, SettingsError
from embedgpu.system import hub
from embedgpu.system.extras import imported
from embedgpu.text.huggingface import HuggingFace

_TOKENS_PER_BATCH = {"cpu": 1 << 12, "cuda": 1 << 17}
_LENGTH_STEP = 8  # Batches are padded to a multiple of it.
_CHECKED_TEXTS = 16
_SAME_COSINE = 0.999


def _loaded(name: str, device: str) -> Any:
    library = imported("sentence_transformers", "A teacher's name", extra="teacher")
    name, _, revision = name.removeprefix(hub.PREFIX).partition("@") if hub.is_on_hub(name) else (name, "", "")
    place = None if device == "auto" else device.replace("gpu", "cuda")
    try:
        return library.SentenceTransformer(name, device=place, revision=revision or None)
    except Exception as error:  # It passes on those of several other libraries.
        raise ModelFileError(f"The teacher '{name}' cannot be loaded: {error}") from error


class Teacher:
    def __init__(self, model: Any, device: str, *, shows_bar: bool) -> None:
        """`model` is a name on the hub, a folder, or a `SentenceTransformer`."""
        self._model = _loaded(os.fspath(model), device) if isinstance(model, str | os.PathLike) else model
        if not callable(getattr(self._model, "encode", None)):
            raise SettingsError(f"teacher must be a name or a SentenceTransformer, not {type(model).__name__}.")
        self._shows_bar = shows_bar

    @functools.cached_property
    def tokenizer(self) -> HuggingFace | None:
        """Its own, if that is one of the library `tokenizers`."""
        wrapper = getattr(self._model, "tokenizer", None)
        own: Any = getattr(wrapper, "backend_tokenizer", wrapper)
        return HuggingFace.of(json.loads(own.to_str())) if hasattr(own, "to_str") else None

    def embed(self, texts: list[bytes]) -> np.ndarray:
        if self._takes_our_batches(texts[:: 1 + len(texts) // _CHECKED_TEXTS]):
            return self._in_our_batches(texts, shows_bar=self._shows_bar)
        return self._by_library(texts, shows_bar=self._shows_bar)

    def _by_library(self, texts: list[bytes], *, shows_bar: bool) -> np.ndarray:
        strings = [text.decode(errors="replace") for text in texts]
        return np.asarray(self._model.encode(strings, show_progress_bar=shows_bar), np.float32)

    # On a GPU, `encode` spends most of its time making batches in Python. Ours come from our own tokenizer, as arrays.

    def _takes_our_batches(self, some: list[bytes]) -> bool:
        """Whether they give what `encode` does. A teacher that adds a prompt, say, needs its own."""
        if not hasattr(getattr(self._model, "tokenizer", None), "backend_tokenizer"):
            return False
        if self._model.device.type not in _TOKENS_PER_BATCH or type(self._model[0]).__name__ != "Transformer":
            return False
        ours, theirs = self._in_our_batches(some, shows_bar=False), self._by_library(some, shows_bar=False)
        lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
        return ours.shape == theirs.shape and bool(((ours * theirs).sum(axis=1) >= _SAME_COSINE * lengths).all())

    @functools.cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before a text, and those after it."""
        encoded = self._model.tokenizer("a", return_special_tokens_mask=True)
        ids, are_special = encoded["input_ids"], encoded["special_tokens_mask"]
        return ids[: are_special.index(0)], ids[len(ids) - are_special[::-1].index(0) :]

    def _batches(self, pieces: Lists) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The places of some texts of like length, their padded ids, and their lengths with the special tokens."""
        before, after = self._frame
        special, longest = len(before) + len(after), self._model.max_seq_length
        lengths = np.minimum(np.diff(pieces.starts), longest - special)
        widths = np.minimum(-(-(lengths + special) // _LENGTH_STEP) * _LENGTH_STEP, longest)
        items, padding = np.append(pieces.items, 0), self._model.tokenizer.pad_token_id or 0
        for width in np.unique(widths).tolist():
            alike, size = np.flatnonzero(widths == width), max(1, _TOKENS_PER_BATCH[self._model.device.type] // width)
            for places in np.array_split(alike, -(-len(alike) // size)):
                columns = np.arange(width) - len(before)
                ids = items.take(pieces.starts[places, None] + columns, mode="clip").astype(np.int64)
                ids[columns >= lengths[places, None]] = padding
                ids[:, : len(before)] = before
                for number, token in enumerate(after):
                    ids[np.arange(len(places)), len(before) + lengths[places] + number] = token
                yield places, ids, lengths[places] + special

    def _in_our_batches(self, texts: list[bytes], *, shows_bar: bool) -> np.ndarray:
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel

        assert self.tokenizer
        pieces = self.tokenizer.ids(pack_strings(texts))
        device, out = self._model.device, np.empty((len(texts), 0), np.float32)
        # cuDNN's attention would make a plan for each shape, which takes longer than the batch.
        attention = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
        halves = torch.autocast(device.type, torch.float16, enabled=device.type == "cuda")
        bar = tqdm(desc="the teacher", total=len(texts), unit=" texts", unit_scale=True, disable=not shows_bar)
        self._model.eval()
        with torch.inference_mode(), attention, halves, bar:
            for places, ids, lengths in self._batches(pieces):
                inputs = {"input_ids": ids, "attention_mask": (np.arange(ids.shape[1]) < lengths[:, None]).astype(int)}
                features = {name: torch.from_numpy(each).to(device) for name, each in inputs.items()}
                vectors = self._model(features)["sentence_embedding"].float().cpu().numpy()
                if not out.shape[1]:
                    out = np.empty((len(texts), vectors.shape[1]), np.float32)
                out[places] = vectors
                bar.update(len(places))
        return out
