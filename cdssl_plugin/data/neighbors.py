"""Approximate nearest-neighbor search with an inverted index of overlapping cells."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_EXHAUSTIVE_COUNT = 4096
_CELLS_PER_VECTOR = 4
_SAMPLES_PER_CENTROID = 16
_KMEANS_STEP_COUNT = 2
_MAX_BLOCK_VALUES = 2**18


def _pop_top_columns(similarities: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (rows, count) largest values and their columns, and overwrite them with -inf.

    For a small `count`, repeating NumPy's vectorized argmax is faster than `torch.topk`.
    """
    rows = np.arange(len(similarities))
    values = np.empty((len(rows), count), dtype=similarities.dtype)
    columns = np.empty((len(rows), count), dtype=np.int64)
    for rank in range(count):
        columns[:, rank] = similarities.argmax(axis=1)
        values[:, rank] = similarities[rows, columns[:, rank]]
        similarities[rows, columns[:, rank]] = -np.inf
    return values, columns


def _find_nearest_centroids(vectors: Tensor, centroids: Tensor, count: int) -> np.ndarray:
    """Return the (n, count) indices of the centroids that are most similar to each vector."""
    blocks = vectors.split(max(1, _MAX_BLOCK_VALUES // len(centroids)))
    return np.concatenate(
        [_pop_top_columns(block.numpy() @ centroids.numpy().T, count)[1] for block in blocks]
    )


def _build_cells(vectors: Tensor) -> list[np.ndarray]:
    """Return the indices of the vectors in each cell."""
    if len(vectors) <= _MAX_EXHAUSTIVE_COUNT:
        return [np.arange(len(vectors))]
    # This count makes assigning the vectors as costly as searching within the cells.
    cell_count = _CELLS_PER_VECTOR * math.isqrt(len(vectors))
    order = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))
    sample = vectors[order[: _SAMPLES_PER_CENTROID * cell_count]]
    centroids = sample[:cell_count]
    for _ in range(_KMEANS_STEP_COUNT):
        nearest = torch.from_numpy(_find_nearest_centroids(sample, centroids, 1)[:, 0])
        centroids = F.normalize(torch.zeros_like(centroids).index_add_(0, nearest, sample))
    cell_indices = _find_nearest_centroids(vectors, centroids, _CELLS_PER_VECTOR).ravel()
    members = cell_indices.argsort(stable=True) // _CELLS_PER_VECTOR
    return np.split(members, np.bincount(cell_indices).cumsum()[:-1])


class NeighborIndex:
    """Find similar unit vectors with about 8 sqrt(n) dot products for each of n vectors.

    Args:
        vectors: A float32 tensor of shape (n, d) with rows of unit length.
    """

    def __init__(self, vectors: Tensor) -> None:
        self._vectors = vectors.numpy()
        self._cells = _build_cells(vectors)

    def find_pairs(
        self, is_query: np.ndarray, group_indices: np.ndarray, count: int, min_similarity: float
    ) -> np.ndarray:
        """Pair each query with its nearest vectors in other groups.

        Args:
            is_query: The (n,) mask of the vectors whose neighbors are searched.
            group_indices: The (n,) group of each vector.
            count: The number of neighbors to take from each cell that holds the query. With 1,
                only the nearest of all cells is returned.
            min_similarity: The smallest dot product of a pair.

        Returns:
            Index pairs of shape (p, 2), which may repeat.
        """
        if len(self._cells) == 1:
            count *= _CELLS_PER_VECTOR
        is_grouped = np.bincount(group_indices)[group_indices] > 1
        pairs = [np.zeros((0, 2), dtype=np.int64)]
        pair_similarities = [np.zeros(0, dtype=np.float32)]
        for members in self._cells:
            query_columns = np.flatnonzero(is_query[members])
            if not len(query_columns):
                continue
            member_vectors = self._vectors.take(members, axis=0)
            block_size = max(1, _MAX_BLOCK_VALUES // len(members))
            for start in range(0, len(query_columns), block_size):
                own_columns = query_columns[start : start + block_size]
                queries = members[own_columns]
                similarities = member_vectors[own_columns] @ member_vectors.T
                similarities[np.arange(len(queries)), own_columns] = -np.inf
                if is_grouped[queries].any():
                    similarities[group_indices[queries, None] == group_indices[members]] = -np.inf
                values, columns = _pop_top_columns(similarities, count)
                rows, ranks = np.nonzero(values >= min_similarity)
                pairs.append(np.stack([queries[rows], members[columns[rows, ranks]]], axis=1))
                pair_similarities.append(values[rows, ranks])
        all_pairs = np.concatenate(pairs)
        if count > 1:
            return all_pairs
        all_pairs = all_pairs[np.argsort(-np.concatenate(pair_similarities), stable=True)]
        return all_pairs[np.unique(all_pairs[:, 0], return_index=True)[1]]
