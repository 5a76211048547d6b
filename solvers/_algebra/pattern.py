"""A Jacobian's pattern: its colours, and an order of the state that makes it a narrow band."""

import dataclasses
import functools

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """Compared by identity, so each that is derived from another is made once."""

    matrix: scipy.sparse.csr_array

    @property
    def size(self) -> int:
        return self.matrix.shape[0]

    @functools.cached_property
    def transposed(self) -> "Pattern":
        return Pattern(self.matrix.T.tocsr())

    @functools.cached_property
    def colours(self) -> np.ndarray:
        """Columns of one colour share no row, so one product with the Jacobian finds them all."""
        clashes, colours = (self.matrix.T @ self.matrix).tocsr(), np.full(self.size, -1)
        for column in self.order:
            start, end = clashes.indptr[column : column + 2]
            taken = set(colours[clashes.indices[start:end]].tolist())
            colours[column] = next(c for c in range(len(taken) + 1) if c not in taken)
        return colours

    @functools.cached_property
    def order(self) -> np.ndarray:
        found = reverse_cuthill_mckee((self.matrix + self.matrix.T).tocsr(), symmetric_mode=True)
        return min(np.arange(self.size), found, key=self._width_in)

    @functools.cached_property
    def width(self) -> int:
        """How many diagonals lie to either side of the main one, in that order."""
        return max(self._width_in(self.order), 1)

    def _width_in(self, order: np.ndarray) -> int:
        places, (rows, columns) = np.argsort(order), self.matrix.nonzero()
        return int(np.abs(places[rows] - places[columns]).max())

    @functools.cached_property
    def borders(self) -> np.ndarray:
        """For each diagonal entry in that order, the `width` entries to its left, itself, and those
        above it. Each is a place among the colours' products, or is past them all for a zero."""
        back = np.arange(self.size)[:, None] + np.arange(-self.width, 1)[None]
        own, earlier = np.broadcast_arrays(self.order[:, None], self.order[back.clip(0)])
        rows, columns = np.hstack([own, earlier[:, :-1]]), np.hstack([earlier, own[:, :-1]])
        return self._places(rows, columns, np.hstack([back, back[:, :-1]]) >= 0)

    @functools.cached_property
    def band(self) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the places of its entries within the band, and their columns."""
        near = np.argsort(self.order)[:, None] + np.arange(-self.width, self.width + 1)[None]
        columns = self.order[near.clip(0, self.size - 1)]
        rows = np.broadcast_to(np.arange(self.size)[:, None], near.shape)
        return self._places(rows, columns, (near >= 0) & (near < self.size)), columns

    def _places(self, rows: np.ndarray, columns: np.ndarray, inside: np.ndarray) -> np.ndarray:
        is_entry = inside & self.matrix[rows.ravel(), columns.ravel()].reshape(rows.shape)
        blank = (self.colours.max() + 1) * self.size
        return np.where(is_entry, self.colours[columns] * self.size + rows, blank).astype(np.int32)


@functools.lru_cache(maxsize=16)
def with_tangent(pattern: Pattern, more: int) -> Pattern:
    doubled = scipy.sparse.kron(np.tri(2, dtype=bool), pattern.matrix, "csr")
    whole = scipy.sparse.block_diag([doubled, np.eye(more, dtype=bool)], "csr", bool)
    return Pattern(scipy.sparse.csr_array(whole))
