"""The paper's Algorithms 1 to 4, line by line. A vector is the ascending tuple of the positions of its ones."""

import numpy as np


class Pseudocode:
    """For the squared error. It is exact for probabilities and a μ that are multiples of a small power of two."""

    def __init__(self, probabilities, mu, q):
        order = np.argsort(-probabilities, kind="stable")
        self.p, self.mu, self.q, self.c = probabilities[order], np.triu(mu[np.ix_(order, order)]), q, len(order)
        self.generated = set()

    def penalty(self, y):
        return sum(self.mu[i, j] for i in y for j in y)

    def errors(self, y, end):
        """With the positions from `end` on in their likelier state."""
        return sum((p - (i in y if i < end else p > 0.5)) ** 2 for i, p in enumerate(self.p.tolist()))

    def ecp(self, y=(), anticipate=False):
        self.generated.add(y)
        last = y[-1] + 1 if y else 0
        bound = self.errors((*y, last), last + 1) if anticipate else self.errors(y, last)
        if bound + self.penalty(y) <= self.q:
            for position in range(last, self.c):
                self.ecp((*y, position), anticipate)

    def caecp(self, y=()):
        self.ecp(y, anticipate=True)

    def pbecp(self):
        l1 = max(k for k in range(sum(self.p > 0.5) + 1) if self.penalty(range(k)) == 0)
        prefixes = []

        def select(zeros):
            y = tuple(i for i in range(l1) if i not in zeros)
            self.generated.add(y)
            if self.errors(y, l1) > self.q:
                return False
            prefixes.append(y)
            first = min(zeros, default=l1)
            if first > 0 and (not zeros or select(zeros - {first} | {first - 1})):
                select(zeros | {first - 1})
            return True

        select(set())
        for y in prefixes:
            for position in range(l1, self.c):
                self.caecp((*y, position))
