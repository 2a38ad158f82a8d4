"""Tiny tokenizers and static models, made here as Hugging Face's libraries would make them."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

tokenizers = pytest.importorskip("tokenizers")

SENTENCES = [
    "The quick brown foxes were jumping over the lazy dogs, weren't they?",
    "Übermäßig große Straßen führen nach İstanbul; naïve cafés close at 10:30.",
    "Съешь же ещё этих мягких французских булок",
    "ΟΔΟΣ και οδός, η γρήγορη αλεπού",
    "敏捷的棕色狐狸跳过了懒狗。これは日本語です",
    "다람쥐 헌 쳇바퀴에 타고파",
    "नमस्ते दुनिया, यह एक परीक्षण है",
    "مَرْحَبًا بالعالم، هذا اختبار",
    "สวัสดีชาวโลก นี่คือการทดสอบ",
    "price: $5 (or 4€) <b> #tag @me a_b [1] 🙂 sep cls",
]
AWKWARD = [
    "",
    "  two  spaces\tand a tab\nand a line \n",
    "\ufeffthe mark",
    "the [SEP] fox[CLS]es [sep] [UNK]",
    "the \u2603 snowman, un\u2603known",
    "the\0fox \x0bdo\x0cgs",
    "__label__fox __weight__:2 </s> dogs",
    "fox" * 40 + " the " + "o" * 100 + " " + "o" * 101,
    "the \U00020000 fox \U000e0067\U0010ffff dogs",
    " \u2603 ".join(["the", *SENTENCES * 12]),
]
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]


def _bert(lowercase, texts):
    """Its vocabulary has every character, and the beginnings and ends of the words."""
    normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowercase)
    splitter = tokenizers.pre_tokenizers.BertPreTokenizer()
    words = [word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))]
    pieces = [piece for word in words for piece in (*word, *(f"##{each}" for each in word), word[:5], f"##{word[-3:]}")]
    vocabulary = {token: number for number, token in enumerate(dict.fromkeys(_SPECIAL + pieces))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.add_special_tokens(_SPECIAL)
    return tokenizer


def tiny_tokenizer(kind, texts=SENTENCES):
    """ "uncased" and "cased" are WordPiece. "bytes" is BPE as GPT-2 has it, and "unigram" is as SentencePiece's."""
    if kind in ("uncased", "cased"):
        return _bert(kind == "uncased", texts)
    if kind == "bytes":
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram())
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        special = ["<unk>", "</s>", "\n", "lazy dogs"]
        trainer = tokenizers.trainers.UnigramTrainer(
            vocab_size=400, special_tokens=special, unk_token="<unk>", show_progress=False
        )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def unknown_id(tokenizer):
    return tokenizer.get_vocab().get("[UNK]", tokenizer.get_vocab().get("<unk>"))


def random_rows(tokenizer, dim=12):
    return np.random.default_rng(0).standard_normal((tokenizer.get_vocab_size(), dim)).astype(np.float32)


def write_folder(path, tokenizer, tensors, files, subfolder=""):
    """`files` are those of JSON, by name."""
    Path(path, subfolder).mkdir(parents=True)
    save_file(tensors, Path(path, subfolder, "model.safetensors"))
    tokenizer.save(str(Path(path, subfolder, "tokenizer.json")))
    for name, content in files.items():
        Path(path, name).write_text(json.dumps(content))
    return path


def modules(*kinds, first_path=""):
    paths = [first_path, *(f"{place}_{kind}" for place, kind in enumerate(kinds[1:], 1))]
    return [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]


def means(rows, lists, normalize):
    vectors = np.array([rows[ids].astype(np.float64).sum(axis=0) / max(1, len(ids)) for ids in lists])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30) if normalize else vectors
