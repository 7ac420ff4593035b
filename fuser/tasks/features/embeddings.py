"""An expert's hidden state, cut down to its few principal directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fuser.arrays import Floats

DIMENSIONS = 12
MAX_ROWS = 4000

Embedding = Sequence[float] | None


@dataclass(frozen=True)
class Projection:
    """Maps one expert's embeddings to a few numbers."""

    directions: Floats  # [size of the embedding, dimensions]
    centre: Floats  # [dimensions]

    @classmethod
    def fit(cls, embeddings: Sequence[Embedding]) -> Self:
        given = [embedding for embedding in embeddings if embedding][:MAX_ROWS]
        table = np.array([embedding for embedding in given if len(embedding) == len(given[0])])
        if len(table) <= DIMENSIONS or not table.std(0).any():
            return cls(np.zeros((0, 0)), np.zeros(0))
        _, strengths, directions = np.linalg.svd(table - table.mean(0), full_matrices=False)
        # One scale for all, so that the faint directions stay faint.
        scaled = directions[:DIMENSIONS].T * (1.5 * np.sqrt(len(table)) / strengths[0])
        return cls(scaled.astype(np.float32), table.mean(0) @ scaled)

    def __call__(self, embedding: Embedding) -> Floats:
        """Zeros for an embedding that is missing, or not of the size that training saw."""
        if not embedding or len(embedding) != len(self.directions):
            return np.zeros(len(self.centre))
        return (np.array(embedding) @ self.directions - self.centre).clip(-5, 5)
