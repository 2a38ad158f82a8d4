"""The reading rules in plain Python."""

import re
from collections import Counter

import numpy as np

MARKER = b"__weight__"


def fnv(token):
    state = 2166136261
    for byte in token:
        state = (state ^ (byte if byte < 0x80 else byte + 0xFFFFFF00)) * 16777619 % 2**32
    return state - (state >> 31 << 32)


def number(text):
    found = re.match(rb"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text)
    return np.float32(float(found[0]) if found else 0)


def key_and_weight(token, settings):
    key, weight = token, np.float32(1)
    if settings.use_weight or MARKER in token:
        key, separator, text = token.partition(settings.weight_sep.encode())
        weight = number(text) if separator else weight
    if settings.normalize_text:
        key = key.lower() if re.search(rb"[A-Za-z\x80-\xff]", key) else re.sub(rb"\d", b"0", key)
    return key, weight


def ngram_features(tokens, settings, first_row):
    hashes = [fnv(token) for token in tokens if not token.startswith(settings.label.encode())]
    for start, state in enumerate(hashes):
        for following in hashes[start + 1 : start + settings.ngrams]:
            state = (state * 116049371 + following) % 2**64
            yield first_row + state % settings.bucket, 1.0


def read(data, settings):
    """The symbols, their counts, each usable line as bags, and the weights of those lines."""
    lines = [line.removeprefix(b"\xef\xbb\xbf") for line in data.split(b"\n" if b"\n" in data else b"\r")]
    fields = [
        [re.findall(rb"[^ \t\r\0]+", field) for field in (line.split(b"\t") if settings.label_doc else [line])]
        for line in lines
    ]
    counts = Counter(
        key_and_weight(token, settings)[0]
        for line in fields
        for field in line
        for token in field
        if MARKER not in token
    )
    prefix = settings.label.encode()
    words = [key for key, count in counts.most_common() if not key.startswith(prefix) and count >= settings.min_count]
    labels = [
        key for key, count in counts.most_common() if key.startswith(prefix) and count >= settings.min_count_label
    ]
    rows = {key: row for row, key in enumerate(words + labels)}

    def features(tokens, scale=1):
        pairs = (key_and_weight(token, settings) for token in tokens if MARKER not in token)
        return [(rows[key], float(weight * scale)) for key, weight in pairs if key in rows]

    usable, weights = [], []
    for line in fields:
        weight = 1.0
        if settings.label_doc:
            scales = [key_and_weight(field[0], settings)[1] if field and MARKER in field[0] else 1 for field in line]
            bags = [
                [*features(field, scale), *ngram_features(field, settings, len(rows))]
                for field, scale in zip(line, scales, strict=True)
            ]
            first = bags.pop(0) if settings.train_mode == 0 else []
            items = list(filter(None, bags))
        else:
            known = features(line[0])
            first = [each for each in known if each[0] < len(words)] + list(
                ngram_features(line[0], settings, len(rows))
            )
            items = [[each] for each in known if each[0] >= len(words)]
            weight = [1.0, *(float(key_and_weight(token, settings)[1]) for token in line[0] if MARKER in token)][-1]
        if {0: first and items, 5: items if settings.label_doc else first}.get(settings.train_mode, len(items) > 1):
            usable.append([first, *items])
            weights.append(weight)
    return list(rows), [counts[key] for key in rows], usable, weights
