"""A graph's triples as a corpus, and drawing examples from it. `cuda_kernels/triples.cu` has the twin.

The tokens are the numbers of a head, a relation and a tail, in turn. Each triple is two examples: one asks for its
tail, and the other, through the reciprocal relation, for its head. In a plain network, the end of a random walk from
the head takes the place of the tail.
"""

import numpy as np

from embedgpu.compiled.jit import inlined
from embedgpu.compiled.random import below, draw, shuffled
from embedgpu.core.corpus import Corpus
from embedgpu.core.lists import evenly
from embedgpu.planning.lexicon import Network
from embedgpu.planning.profile import Profile
from embedgpu.planning.sampling import Sampler

_TRIPLES_IN_A_LINE = 256  # Lines only serve to cut a corpus into shards.
_PROFILED_TRIPLES = 1 << 15


def corpus_of_triples(triples: np.ndarray) -> Corpus:
    """From int32 (triples, 3), which is not copied if it is contiguous."""
    starts = 3 * np.append(np.arange(0, len(triples), _TRIPLES_IN_A_LINE), len(triples))
    unweighted = np.empty(0, np.float32)
    return Corpus(np.ascontiguousarray(triples).reshape(-1), unweighted, starts, np.arange(len(starts)), unweighted)


@inlined
def _end_of_walk(network: Network, node: np.int64, key: np.uint64) -> np.int64:
    for step in range(below(draw(key, -1), network.longest_walk), -1, -1):
        edge, end, bits = network.starts[node], network.starts[node + 1], draw(key, step)
        share = np.float32(bits >> np.uint64(40)) * np.float32(2**-24)
        while len(network.shares) and end - edge > 1:
            middle = (edge + end) >> 1
            edge, end = (middle, end) if network.shares[middle] <= share else (edge, middle)
        node = np.int64(network.neighbours[edge + below(bits, end - edge)])
    return node


@inlined
def draw_triple(sampler: Sampler, tile: int, example: int) -> tuple[int, int, int]:
    """The rows of an example's entity, relation and answer. They are -1 past the end of the tile or the epoch."""
    epoch, place = divmod(tile, sampler.pair_tiles)
    index = place * sampler.tile_size + example
    if example >= sampler.tile_size or index >= sampler.pairs:
        return -1, -1, -1
    key, tokens, lexicon = draw(sampler.seed, epoch), sampler.corpus.tokens, sampler.lexicon
    triple, is_reversed = divmod(shuffled(index, sampler.pairs, key), 2)
    head, relation, tail = np.int64(tokens[3 * triple]), tokens[3 * triple + 1], np.int64(tokens[3 * triple + 2])
    if lexicon.network.longest_walk:
        tail = _end_of_walk(lexicon.network, head, draw(key, index))
    if is_reversed:
        head, tail = tail, head
    return int(lexicon.first_output + head), 2 * relation + is_reversed, int(lexicon.first_output + tail)


def profile_of_triples(corpus: Corpus, first_entity: int) -> Profile:
    heads, relations, tails = evenly(corpus.tokens.reshape(-1, 3), _PROFILED_TRIPLES).T.astype(np.int64)
    entities = first_entity + np.append(heads, tails)
    rows, counts = np.unique([entities, entities, np.append(2 * relations, 2 * relations + 1)], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    frequency = counts[order] / len(entities)
    return Profile(rows[order], frequency, np.zeros(len(rows)), frequency, lhs_size=2, rhs_size=1, negative_size=1)
