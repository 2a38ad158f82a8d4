"""StarSpace's mathematics in plain float64 NumPy. A bag is a list of (row, weight)."""

import numpy as np


def project(table, bag, settings):
    total = sum((weight * table[row].astype(float) for row, weight in bag), np.zeros(table.shape[1]))
    if settings.similarity == "cosine":
        return total / max(np.linalg.norm(total), 2**-23)
    return total / max(len(bag), 1) ** settings.p


class Trainer:
    def __init__(self, tables, settings, merge_pushes=False):
        self.settings, self.merge_pushes = settings, merge_pushes
        self.storage = tables.storage[:, :, : settings.dim].astype(float)
        self.tables = self.storage[0], self.storage[-1]
        self.squares = np.zeros((2, tables.rows))

    def _step(self, side, bag, direction, energy, rate):
        for row, weight in bag:
            step = rate * weight
            if self.settings.adagrad:
                self.squares[side, row] += energy / self.settings.dim
                step /= np.sqrt(self.squares[side, row] + 1e-6)
            self.tables[side][row] -= step * direction

    def _coefficients(self, answer, scores, drawn):
        """The loss, the answer's coefficient and the negatives' coefficients."""
        if self.settings.loss == "softmax":
            logits = np.array([answer, *scores.values()])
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
            loss, answer_pull, pulls = self._coefficients(u @ v, scores, len(negatives))
            if pulls:
                total += weight * loss
                gradient = answer_pull * v + sum(pull * rivals[j] for j, pull in pulls.items())
                updates.append((left, right, weight, u, gradient, answer_pull, pulls))
        for left, right, weight, u, gradient, answer_pull, _ in updates:
            self._step(0, left, gradient, gradient @ gradient, rate * weight)
            self._step(1, right, u, u @ u, rate * weight * answer_pull)
        for j, bag in enumerate(negatives):
            pushes = [
                (weight * pulls[j] * u, u @ u)
                for _, _, weight, u, _, _, pulls in updates
                if rate * pulls.get(j, 0) > 1e-8
            ]
            if self.merge_pushes and pushes:
                pushes = [(sum(push for push, _ in pushes), sum(energy for _, energy in pushes))]
            for push, energy in pushes:
                self._step(1, bag, push, energy, rate)
        return total


def survives_dropout(key, place, chance):
    state = (key + place * 0x9E3779B9) % 2**32
    state = (state ^ state >> 16) * 0x7FEB352D % 2**32
    return (state ^ state >> 15) * 0x846CA68B % 2**32 >= int(chance * 2**32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class FastTextTrainer:
    """fastText's losses and plain SGD, for examples that all read the table before any writes it. Bags are rows."""

    def __init__(self, tables, settings):
        self.settings, self.table = settings, tables.rows_of_both[:, : settings.dim].astype(float)

    def _pulls(self, hidden, answers, negatives):
        """The loss, and its derivative by the score of each (row, coefficient)."""
        scores, own = self.table[negatives] @ hidden, self.table[answers] @ hidden
        if self.settings.loss == "softmax":
            log_mass = np.logaddexp.reduce(scores)
            pulls = [*zip(negatives, len(answers) * np.exp(scores - log_mass), strict=True)]
            return (log_mass - own).sum(), pulls + [(row, -1) for row in answers]
        if self.settings.loss == "ova":
            truth = np.isin(negatives, answers)
            return np.logaddexp(0, np.where(truth, -scores, scores)).sum(), [
                *zip(negatives, sigmoid(scores) - truth, strict=True)
            ]
        rivals = [(row, score) for row, score in zip(negatives, scores, strict=True) if [row] != answers]
        weight = self.settings.neg_search_limit * len(answers) / max(1, len(rivals))
        loss = np.logaddexp(0, -own).sum() + weight * sum(np.logaddexp(0, score) for _, score in rivals)
        return loss, [
            *zip(answers, sigmoid(own) - 1, strict=True),
            *((row, weight * sigmoid(score)) for row, score in rivals),
        ]

    def batch(self, pairs, negatives, rate):
        total, change = 0.0, np.zeros_like(self.table)
        for inputs, answers in pairs:
            if inputs and answers:
                hidden = self.table[inputs].mean(axis=0)
                loss, pulls = self._pulls(hidden, answers, negatives)
                total += loss
                gradient = sum(pull * self.table[row] for row, pull in pulls)
                np.add.at(change, inputs, gradient / (len(inputs) if self.settings.objective == "supervised" else 1))
                for row, pull in pulls:
                    change[row] += pull * hidden
        self.table -= rate * change
        return total
