"""Holding examples out of training, so that equal ones are never on both sides."""

import numpy as np

_LARGE_GROUP = 0.1  # Of the lines to hold out. A larger group would decide the score alone.


def linked(*keys: np.ndarray) -> np.ndarray:
    """Group the lines that are equal in any of the keys, also by way of other lines.

    Each key has a value for every line. The result gives each line the number of its group's first line.
    """
    classes = [np.unique(key, return_inverse=True)[1] for key in keys]
    groups = np.arange(len(keys[0]))
    while True:
        leaders = groups.copy()
        for of_line in classes:
            lowest = np.full(len(groups), len(groups))
            np.minimum.at(lowest, of_line, groups)
            np.minimum.at(leaders, groups, lowest[of_line])
        while not np.array_equal(leaders[leaders], leaders):
            leaders = leaders[leaders]
        if np.array_equal(leaders, groups):
            return groups
        groups = leaders


def draw_groups(groups: np.ndarray, most: float, seed: int) -> np.ndarray:
    """Mark the lines of random whole groups, until there are `most` lines or no other group fits.

    Large groups are drawn last. If none fits, the smallest is taken.
    """
    _, firsts, of_line, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    # A group takes the turn of its first line, so that a slightly different grouping gives nearly the same lines.
    lines = np.random.default_rng(seed).permutation(len(groups))
    waiting = of_line[lines[firsts[of_line[lines]] == lines]]
    waiting = waiting[np.argsort(sizes[waiting] > _LARGE_GROUP * most, kind="stable")]
    is_drawn, room = np.zeros(len(sizes), bool), most
    while True:
        waiting = waiting[~is_drawn[waiting] & (sizes[waiting] <= room)]
        if not len(waiting):
            break
        fitting = waiting[np.cumsum(sizes[waiting]) <= room]
        is_drawn[fitting] = True
        room -= sizes[fitting].sum()
    if len(sizes) and not is_drawn.any():
        is_drawn[sizes.argmin()] = True
    return is_drawn[of_line]
