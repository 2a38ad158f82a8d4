"""Graphs whose missing links follow from the others."""

import numpy as np

QUICK = {"dim": 32, "epoch": 30, "lr": 0.15, "regularization": 0.01, "relation_weight": 0.25}


def families(count=40):
    """Each has two parents and three children. `parent_of` is not symmetric, and `child_of` is its inverse."""
    for family in range(count):
        parents, children = [f"p{family}.{i}" for i in range(2)], [f"c{family}.{i}" for i in range(3)]
        yield from ((one, "married_to", other) for one, other in (parents, parents[::-1]))
        yield from ((parent, "parent_of", child) for parent in parents for child in children)
        yield from ((child, "child_of", parent) for parent in parents for child in children)
        yield from ((one, "sibling_of", other) for one in children for other in children if one != other)


def split(rows, held=40):
    rows = list(rows)
    rows = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]
    return rows[held:], rows[:held]


def communities(count=4, size=30):
    """Node i belongs to the community i // size, and has five edges within it for one beyond."""
    generator, nodes = np.random.default_rng(0), np.arange(count * size)
    within = [(node, node // size * size + generator.integers(size)) for node in nodes for _ in range(5)]
    edges = [*within, *zip(nodes, generator.permutation(nodes), strict=True)]
    return sorted({(int(min(edge)), int(max(edge))) for edge in edges if edge[0] != edge[1]})


def as_text(rows, separator="\t"):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)
