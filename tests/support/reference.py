"""StarSpace's mathematics in plain float64 NumPy. A bag is a list of (row, weight)."""

import numpy as np


def project(table, bag, settings):
    total = sum((weight * table[row].astype(float) for row, weight in bag), np.zeros(table.shape[1]))
    if settings.similarity == "cosine":
        return total / max(np.linalg.norm(total), 2**-23)
    return total / max(len(bag), 1) ** settings.p


class Trainer:
    def __init__(self, tables, settings, sum_negatives=False, counts=None):
        """`counts` are the dictionary's, for -popularity."""
        self.settings, self.sum_negatives, self.counts = settings, sum_negatives, counts
        self.storage = tables.values.astype(float)
        self.tables = self.storage[0], self.storage[-1]
        self.squares = np.zeros((2, tables.rows))

    def _step(self, side, bag, direction, square, rate):
        for row, weight in bag:
            step = rate * weight
            if self.settings.adagrad:
                self.squares[side, row] += square / self.settings.dim
                step /= np.sqrt(self.squares[side, row] + 1e-6)
            self.tables[side][row] -= step * direction

    def _correction(self, bag, copies=1):
        """Labels are drawn in proportion to the roots of their counts."""
        if not self.settings.popularity:
            return 0
        return np.log(np.sqrt(self.counts[bag[0][0]]) / copies) * self.settings.temperature

    def _score_grads(self, answer, scores, drawn):
        """The loss, and the score gradients of the answer and of the negatives."""
        if self.settings.loss == "softmax":
            logits = np.array([answer, *scores.values()]) / (self.settings.temperature or 1)
            logs = logits - np.logaddexp.reduce(logits)
            return -logs[0], np.exp(logs[0]) - 1, dict(zip(scores, np.exp(logs[1:]), strict=True))
        excesses = {j: self.settings.margin - answer + score for j, score in scores.items()}
        violators = [j for j, excess in excesses.items() if excess > 0][: self.settings.max_neg_samples or None]
        return sum(excesses[j] for j in violators) / drawn, -1, {j: 1 / len(violators) for j in violators}

    def batch(self, pairs, negatives, rate, weights=None):
        """Apply one batch, and return its summed loss."""
        rivals = [project(self.tables[1], bag, self.settings) for bag in negatives]
        total, updates = 0.0, []
        for (left, right), weight in zip(pairs, [1] * len(pairs) if weights is None else weights, strict=True):
            if not (left and right and weight):
                continue
            u, v = project(self.tables[0], left, self.settings), project(self.tables[1], right, self.settings)
            scores = {j: u @ z for j, z in enumerate(rivals) if negatives[j] and negatives[j] != right}
            scores = {j: score - self._correction(negatives[j]) for j, score in scores.items()}
            answer = u @ v - self._correction(right, 1 + negatives.count(right))
            loss, answer_grad, score_grads = self._score_grads(answer, scores, len(negatives))
            if score_grads:
                total += weight * loss
                gradient = answer_grad * v + sum(score_grad * rivals[j] for j, score_grad in score_grads.items())
                updates.append((left, right, weight, u, gradient, answer_grad, score_grads))
        for left, right, weight, u, gradient, answer_grad, _ in updates:
            self._step(0, left, gradient, gradient @ gradient, rate * weight)
            self._step(1, right, u, u @ u, rate * weight * answer_grad)
        for j, bag in enumerate(negatives):
            terms = [
                (weight * score_grads[j] * u, u @ u)
                for _, _, weight, u, _, _, score_grads in updates
                if rate * score_grads.get(j, 0) > 1e-8
            ]
            if self.sum_negatives and terms:
                terms = [(sum(term for term, _ in terms), sum(square for _, square in terms))]
            for term, square in terms:
                self._step(1, bag, term, square, rate)
        return total


def survives_dropout(key, place, chance):
    state = (key + place * 0x9E3779B9) % 2**32
    state = (state ^ state >> 16) * 0x7FEB352D % 2**32
    return (state ^ state >> 15) * 0x846CA68B % 2**32 >= int(chance * 2**32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def clipped(gradient, score_grads, answers):
    return gradient / max(1, np.abs(score_grads).sum() / (8 * max(1, answers)))


def in_turn(total, size, steps, rate):
    """A sum of steps, shortened for having been taken one after another."""
    excess = max(1, rate * (total @ total) / size / 2)
    return total * max((1 + np.log(excess)) / excess, 1 / steps)


def huffman_paths(counts, first_row):
    """fastText takes the lighter of the two first; an inner node before an equal leaf, and a later leaf first."""
    waiting = [(count, 1, -leaf, [first_row + leaf]) for leaf, count in enumerate(counts)]
    paths = {first_row + leaf: [] for leaf in range(len(counts))}
    for inner in range(len(counts) - 1):
        left, right, *waiting = sorted(waiting)
        for turn, (*_, leaves) in ((-1, left), (1, right)):
            for leaf in leaves:
                paths[leaf].append((first_row + inner, turn))
        waiting.append((left[0] + right[0], 0, inner, left[3] + right[3]))
    return paths


class FastTextTrainer:
    """fastText's losses and plain SGD, for examples that all read the table before any writes it. Bags are rows."""

    def __init__(self, tables, settings, repeats, serial, paths=None):
        """Under hs, `paths` maps each answer to the (row, turn) of the nodes above it."""
        self.settings, self.table = settings, tables.rows_of_both[:, : settings.dim].astype(float)
        self.repeats, self.serial, self.paths = repeats, serial, paths

    def _score_grads(self, hidden, answers, negatives, rate):
        """The loss, and its derivatives by the scores of the answers and of the negatives, which may include them."""
        scores, own = self.table[negatives] @ hidden, self.table[answers] @ hidden
        truth = np.equal.outer(negatives, answers).sum(axis=1)
        if self.settings.loss == "softmax":
            log_mass = np.logaddexp.reduce(scores)
            return (log_mass - own).sum(), 0 * own, len(answers) * np.exp(scores - log_mass) - truth
        if self.settings.loss == "ova":
            return np.logaddexp(0, np.where(truth, -scores, scores)).sum(), 0 * own, sigmoid(scores) - (truth > 0)
        is_rival = np.array([[row] != answers for row in negatives])
        weights = is_rival * self.settings.neg_search_limit * len(answers) / max(1, is_rival.sum())
        loss = np.logaddexp(0, -own).sum() + weights @ np.logaddexp(0, scores)
        relief = self.repeats / 2 * rate * hidden @ hidden
        return loss, sigmoid(own) - 1, weights / (1 / sigmoid(scores) + relief)

    def batch(self, pairs, negatives, rate):
        total, change = 0.0, np.zeros_like(self.table)
        is_sampled, terms = self.settings.loss == "ns", [[] for _ in negatives]
        for inputs, answers in pairs:
            if inputs and (answers or self.settings.learns_from_no_label):
                hidden = self.table[inputs].mean(axis=0)
                if self.paths:
                    answers, turns = map(list, zip(*(node for row in answers for node in self.paths[row]), strict=True))
                    right = sigmoid(turns * (self.table[answers] @ hidden))
                    loss, on_answers, on_negatives = -np.log(right).sum(), turns * (right - 1), np.empty(0)
                else:
                    loss, on_answers, on_negatives = self._score_grads(hidden, answers, negatives, rate)
                total += loss
                gradient = on_answers @ self.table[answers] + on_negatives @ self.table[negatives]
                if self.settings.objective == "skipgram":
                    gradient = in_turn(gradient, np.abs(on_negatives).sum() + len(answers), len(answers), rate)
                if self.settings.loss == "ova":
                    gradient = clipped(gradient, on_negatives, len(answers))
                np.add.at(change, inputs, gradient / (len(inputs) if self.settings.objective == "supervised" else 1))
                np.add.at(change, answers, np.outer(on_answers, hidden))
                for place in np.flatnonzero(rate * np.abs(on_negatives) > 1e-8):
                    terms[place].append((on_negatives[place], hidden))
        for row, own in zip(negatives, terms, strict=True):
            gradient = sum(size * hidden for size, hidden in own)
            if own and is_sampled and not self.serial:
                gradient = in_turn(gradient, sum(size for size, _ in own), len(own), rate)
            change[row] += gradient
        self.table -= rate * change
        return total


class DenseTrainer:
    """A wave of examples against every output. A bag is a list of (row, weight), numbered through both tables."""

    def __init__(self, tables, settings, outputs):
        self.settings, self.outputs, self.capped = settings, np.array(outputs), tables.rows * settings.traits.caps_rows
        self.table = tables.rows_of_both[:, : settings.dim].astype(float)
        self.states = np.zeros((2, len(self.table)))

    def _turning(self, gradient, unit):
        return gradient - (gradient @ unit) * unit if self.settings.cosine else gradient

    def _score_grads(self, scores, answers):
        truth = np.equal.outer(self.outputs, answers).sum(axis=1)
        if self.settings.loss == "ova":
            losses = np.minimum(np.logaddexp(0, np.where(truth, -scores, scores)), np.log(1e6))
            return losses.sum(), sigmoid(scores) - (truth > 0)
        logs = scores - np.logaddexp.reduce(scores)
        return -truth @ logs, len(answers) * np.exp(logs) - truth

    def _step(self, side, row, gradient, rate):
        if self.settings.adagrad:
            self.states[side, row] += gradient @ gradient / self.settings.dim
            rate /= np.sqrt(self.states[side, row] + 1e-6)
        self.table[row] -= rate * gradient

    def wave(self, pairs, weights, rate):
        """Returns the summed loss."""
        settings, total, updates = self.settings, 0.0, []
        inverse_temperature = 1 / (settings.temperature or (0.1 if settings.cosine else 1))
        outputs = np.array([project(self.table, [(row, 1)], settings) for row in self.outputs])
        output_grads, loads = np.zeros_like(outputs), np.zeros(len(outputs))
        for (left, right), weight in zip(pairs, weights, strict=True):
            weight *= np.prod([max(0, each) for _, each in right])
            if left and (right or settings.learns_from_no_label) and weight:
                hidden = project(self.table, left, settings)
                loss, score_grads = self._score_grads(inverse_temperature * outputs @ hidden, [row for row, _ in right])
                total += weight * loss
                output_grads += weight * np.outer(score_grads, hidden)
                loads += weight * np.abs(score_grads) * (hidden @ hidden)
                gradient = self._turning(score_grads @ outputs, hidden)
                if settings.objective == "skipgram":
                    gradient = in_turn(gradient, np.abs(score_grads).sum() + len(right), len(right), rate)
                if settings.loss == "ova":
                    gradient = clipped(gradient, score_grads, len(right))
                updates.append((left, gradient, weight / (len(left) if settings.objective == "supervised" else 1)))
        for left, gradient, share in updates:
            for row, weight in left:
                self._step(0, row, gradient, rate * share * weight)
        for row, unit, gradient, load in zip(self.outputs, outputs, output_grads, loads, strict=True):
            damping = 1
            if not settings.adagrad:
                self.states[1, row] += (rate * inverse_temperature * load - self.states[1, row]) / 4
                damping = max(1, self.states[1, row] / 4, rate * inverse_temperature * load / 4)
            self._step(1, row, self._turning(gradient, unit), rate / damping)
        return total


class BagKeysTrainer(DenseTrainer):
    """A wave of examples against its own right sides, and against any labels that are drawn."""

    def __init__(self, tables, settings, counts):
        super().__init__(tables, settings, outputs=[])
        roots = np.sqrt(counts[tables.regions.span("labels")])
        self.chances = dict(enumerate(roots / roots.sum(), tables.rhs_offset + tables.regions.words))

    def wave(self, pairs, weights, rate, whole_answers, drawn):
        """`whole_answers` are the right sides before dropout, and `drawn` are rows."""
        settings, total, updates = self.settings, 0.0, []
        names, keys = [tuple(sorted(bag)) for bag in whole_answers], {}
        for name, (_, right) in zip(names, pairs, strict=True):
            if right:
                keys.setdefault(name, right)
        drawn = [row for row in drawn if ((row, 1),) not in keys]
        bags = [*keys.values(), *([(row, 1)] for row in drawn)]
        biases = np.array([0] * len(keys) + [-np.log(settings.neg_search_limit * self.chances[row]) for row in drawn])
        vectors = np.array([project(self.table, bag, settings) for bag in bags])
        key_grads = np.zeros_like(vectors)
        for name, (left, right), weight in zip(names, pairs, weights, strict=True):
            if left and right and weight:
                hidden, truth = project(self.table, left, settings), np.arange(len(bags)) == list(keys).index(name)
                scores = vectors @ hidden / (settings.temperature or (0.1 if settings.cosine else 1)) + biases
                logs = scores - np.logaddexp.reduce(scores)
                total -= weight * logs @ truth
                key_grads += weight * np.outer(np.exp(logs) - truth, hidden)
                updates.append((0, left, self._turning((np.exp(logs) - truth) @ vectors, hidden), weight))
        updates += [(1, *each, 1) for each in zip(bags, map(self._turning, key_grads, vectors), strict=True)]
        for side, bag, gradient, share in updates:
            for row, weight in bag:
                self._step(side, row, gradient, rate * share * weight)
        return total
