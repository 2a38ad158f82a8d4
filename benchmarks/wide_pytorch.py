"""The dense step in PyTorch, as fast as we can make it: cosine, a softmax over all labels, and Adagrad by row.

Products are bfloat16 and of padded sizes, gradients are written by hand, `torch.compile` fuses what lies between the
products, and a step is replayed as one CUDA graph. It neither caps nor damps rows, and only its speed is measured.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.harness import seconds_of

_BATCH = 4224  # As many examples as in one of our waves.
_RATE, _INVERSE_TEMPERATURE, _EPSILON = 0.05, 10.0, 1e-6
_WIDEST_ATTENTION = 256
_HEADS = 4  # Attention shares out only its queries, so the keys are cut into so many heads to fill the card.
Products = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # The gradients of both, as if there were no answers.


@torch.compile(dynamic=False)
def _chances(scores: Tensor) -> Tensor:
    return (_INVERSE_TEMPERATURE * scores.float()).softmax(1).bfloat16()


def _by_stored_scores(inputs: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    chances = _chances(inputs @ keys.T)
    return chances @ keys, chances.T @ inputs


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For each head, the queries' means of the values and the logarithms of their masses."""
    heads = [each.view(1, _HEADS, -1, each.shape[1]) for each in (keys, values)]
    means, log_masses, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(  # noqa: SLF001
        queries.expand(1, _HEADS, -1, -1).contiguous(), *heads, None, True, scale=_INVERSE_TEMPERATURE
    )
    return means[0], log_masses.view(_HEADS, -1, 1)


@torch.compile(dynamic=False)
def _join_heads(means: Tensor, log_masses: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs' gradients, and the inputs over their masses."""
    return (means * log_masses.softmax(0)).sum(0), (inputs * (-log_masses.logsumexp(0)).exp()).bfloat16()


@torch.compile(dynamic=False)
def _add_heads(means: Tensor, log_masses: Tensor) -> Tensor:
    return (means * log_masses.exp()).sum(0)


def _by_attention(inputs: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """As our fused kernel does it, with cuDNN's: no score reaches memory, and each is computed twice."""
    gradients, scaled = _join_heads(*_attend(inputs, keys, keys), inputs)
    return gradients, _add_heads(*_attend(keys, inputs, scaled))


def _turning(gradients: Tensor, units: Tensor) -> Tensor:
    return gradients - (gradients * units).sum(1, keepdim=True) * units


@torch.compile(dynamic=False)
def _encode(words: Tensor, features: Tensor) -> Tensor:
    return normalize(words[features].sum(1)).bfloat16()


@torch.compile(dynamic=False)
def _update_words(
    words: Tensor, squares: Tensor, features: Tensor, inputs: Tensor, expected: Tensor, answers: Tensor
) -> None:
    gradients = _turning(expected.float() - answers, inputs.float())
    squares.index_put_((features,), gradients.square().mean(1, keepdim=True), accumulate=True)
    steps = -_RATE * (squares[features] + _EPSILON).rsqrt()
    words.index_put_((features,), steps[:, :, None] * gradients[:, None], accumulate=True)


@torch.compile(dynamic=False)
def _update_labels(labels: Tensor, squares: Tensor, keys: Tensor, gradients: Tensor) -> None:
    turning = _turning(gradients.float(), keys.float())
    squares += turning.square().mean(1, keepdim=True)
    labels -= _RATE * (squares + _EPSILON).rsqrt() * turning
    keys.copy_(normalize(labels))


def _speed(data: Tensor, word_count: int, label_count: int, dim: int, products: Products) -> float:
    padded = -(-label_count // 512) * 512
    words, labels = (torch.randn(count, dim, device="cuda") / dim**0.5 for count in (word_count, padded))
    word_squares, label_squares = torch.zeros(word_count, device="cuda"), torch.zeros(padded, 1, device="cuda")
    keys = normalize(labels).bfloat16()

    def step() -> None:
        drawn = data[torch.randint(len(data), (_BATCH,), device="cuda")]
        features, answers = drawn[:, :-1], drawn[:, -1] - word_count
        inputs = _encode(words, features)
        expected, key_gradients = products(inputs, keys)
        _update_words(words, word_squares, features, inputs, expected, keys[answers])
        key_gradients.index_add_(0, answers, inputs.to(key_gradients.dtype), alpha=-1)
        _update_labels(labels, label_squares, keys, key_gradients)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    steps = max(3, int(1e14 / (6 * dim * padded * _BATCH)))

    def replay() -> None:
        for _ in range(steps):
            graph.replay()
        torch.cuda.synchronize()

    return steps * _BATCH / seconds_of(replay)


def examples_per_second(lines: np.ndarray, word_count: int, label_count: int, dim: int) -> dict[str, int]:
    """For each way of multiplying. A line has its words, and then its label."""
    torch.compiler.reset()  # It would stop compiling after a few shapes.
    ways: dict[str, Products] = {"stored": _by_stored_scores}
    if dim <= _WIDEST_ATTENTION:
        ways["attention"] = _by_attention
    data = torch.from_numpy(lines).cuda().long()
    speeds = {name: round(_speed(data, word_count, label_count, dim, products)) for name, products in ways.items()}
    torch.cuda.empty_cache()
    return speeds
