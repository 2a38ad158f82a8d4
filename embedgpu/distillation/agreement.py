"""How well a student agrees with its teacher, on texts that it has not learned from."""

import numpy as np

from embedgpu.core.history import Agreement

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 2000
_NEIGHBOURS = 10
_TEXTS_PER_NEIGHBOUR = 10  # Among few texts, fewer count as neighbours.


def held_out_places(texts: int, seed: int) -> np.ndarray:
    """None, if there would be too few to have neighbours."""
    count = min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * texts))
    return np.sort(np.random.default_rng(seed).choice(texts, count if count > 2 else 0, replace=False))


def _neighbours(vectors: np.ndarray, count: int) -> np.ndarray:
    cosines = vectors @ vectors.T
    np.fill_diagonal(cosines, -np.inf)
    return np.argpartition(-cosines, count - 1, axis=1)[:, :count]


def agreement_of(student: np.ndarray, teacher: np.ndarray, targets: np.ndarray, *, is_centred: bool) -> Agreement:
    """All are unit vectors of the same texts. The `targets` are the teacher's, as the student was given them."""
    count = int(np.clip(len(student) // _TEXTS_PER_NEIGHBOUR, 1, _NEIGHBOURS))
    are_shared = _neighbours(student, count)[:, :, None] == _neighbours(teacher, count)[:, None, :]
    return Agreement(
        texts=len(student),
        cosine=float((student * targets).sum(axis=1).mean()),
        neighbours=float(are_shared.any(axis=2).mean()),
        is_centred=is_centred,
    )
