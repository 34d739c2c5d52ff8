"""Clustering of near-duplicate images by their fingerprints.

No single distance separates copies from distinct images: two handwritten ones can be closer than
two frames of a video. A cluster therefore counts as copies of one image if it is isolated, which
means that the nearest other image is several times as far away as the longest link within it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from cdssl_plugin.data.fingerprints import compute_descriptors, compute_distances, is_textured
from cdssl_plugin.data.neighbors import NeighborIndex

_MIN_DESCRIPTOR_SIMILARITY = 0.5
_MAX_SEARCH_ROUNDS = 8

# Each level is sqrt(2) times the next, so four levels are a factor of 4.
_DISTANCE_LEVELS = 0.28 / np.sqrt(2) ** np.arange(15)
_ISOLATION_LEVEL_COUNT = 4
# Textured images, such as photos, rarely look alike by chance. They are linked up to this
# distance without isolation, and an isolated sequence of them may have longer links.
_MAX_TEXTURED_DISTANCE = 0.025
_MAX_SEQUENCE_DISTANCE = 0.14
_MIN_SEQUENCE_LENGTH = 3

# A larger cluster is a class or a dataset of similar images, and not one image with its copies.
_MAX_CLASS_FRACTION = 0.9
_MAX_ISOLATED_FRACTION = 0.5
_MAX_CHAIN_FRACTION = 0.1
_MIN_SIZE_LIMIT = 20


class DuplicateGroups(NamedTuple):
    """The result of `find_near_duplicates` for n images.

    Attributes:
        indices: The (n,) group of each image. Near duplicates have the same index.
        is_oversized: The (n,) mask of images in a cluster that was too large to become a group.
    """

    indices: np.ndarray
    is_oversized: np.ndarray


def find_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the (node_count,) connected component of each node, given (e, 2) `edges`."""
    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def link_equal_values(values: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return (e, 2) edges that connect those of `nodes` whose entries in `values` are equal."""
    _, first_indices, inverse = np.unique(values[nodes], return_index=True, return_inverse=True)
    return np.stack([nodes, nodes[first_indices[inverse]]], axis=1)


def _get_component_sizes(components: np.ndarray) -> np.ndarray:
    """Return the size of each node's component."""
    return np.bincount(components)[components]


@dataclass
class _DistanceGraph:
    """The distances measured so far. A node is a distinct fingerprint."""

    fingerprints: Tensor
    edges: np.ndarray
    distances: np.ndarray

    @classmethod
    def from_fingerprints(cls, fingerprints: Tensor) -> "_DistanceGraph":
        no_edges = np.zeros((0, 2), dtype=np.int64)
        return cls(fingerprints, no_edges, np.zeros(0))

    def add_edges(self, pairs: np.ndarray) -> None:
        """Measure the (p, 2) `pairs` that are new, and keep those near enough to matter."""
        shape = (len(self.fingerprints), len(self.fingerprints))
        codes = np.ravel_multi_index(tuple(np.sort(pairs, axis=1).T), shape)
        codes = np.setdiff1d(codes, np.ravel_multi_index(tuple(self.edges.T), shape))
        edges = np.stack(np.unravel_index(np.sort(codes), shape), axis=1)
        distances = compute_distances(self.fingerprints, torch.from_numpy(edges)).numpy()
        is_near = distances <= _DISTANCE_LEVELS[0]
        self.edges = np.concatenate([self.edges, edges[is_near]])
        self.distances = np.concatenate([self.distances, distances[is_near]])

    def select(self, nodes: np.ndarray) -> "_DistanceGraph":
        """Return the graph of the ascending `nodes`, which include the ends of all edges."""
        edges = np.searchsorted(nodes, self.edges)
        return _DistanceGraph(self.fingerprints[nodes], edges, self.distances)

    def _find_clusters(self, max_distance: float, is_linkable: np.ndarray) -> np.ndarray:
        """Return each node's cluster under single linkage of the nodes that are `is_linkable`."""
        is_link = (self.distances <= max_distance) & is_linkable[self.edges].all(axis=1)
        return find_components(len(self.fingerprints), self.edges[is_link])

    def propose_clusters(self) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        """Yield each node's cluster, whether that is a group of copies, and its size limit."""
        all_nodes = np.ones(len(self.fingerprints), dtype=bool)
        textured_nodes = is_textured(self.fingerprints).numpy()
        # Images with equal fingerprints.
        yield np.arange(len(self.fingerprints)), all_nodes, _MAX_ISOLATED_FRACTION
        chains = self._find_clusters(_MAX_TEXTURED_DISTANCE, textured_nodes)
        yield chains, all_nodes, _MAX_CHAIN_FRACTION

        levels = [self._find_clusters(distance, all_nodes) for distance in _DISTANCE_LEVELS]
        sizes = [_get_component_sizes(clusters) for clusters in levels]
        for level in range(_ISOLATION_LEVEL_COUNT, len(levels)):
            is_isolated = sizes[level] == sizes[level - _ISOLATION_LEVEL_COUNT]
            yield levels[level], is_isolated, _MAX_ISOLATED_FRACTION

        sequences = self._find_clusters(_MAX_SEQUENCE_DISTANCE, textured_nodes)
        lengths = _get_component_sizes(sequences)
        is_sequence = (lengths == sizes[0]) & (lengths >= _MIN_SEQUENCE_LENGTH)
        yield sequences, is_sequence, _MAX_ISOLATED_FRACTION


def _find_whole_classes(
    clusters: np.ndarray, labels: np.ndarray, class_sizes: np.ndarray
) -> np.ndarray:
    """Return the mask of images whose cluster contains nearly all images of some class."""
    is_labeled = labels >= 0
    codes = clusters[is_labeled].astype(np.int64) * len(class_sizes) + labels[is_labeled]
    codes, counts = np.unique(codes, return_counts=True)
    code_clusters, code_classes = np.divmod(codes, len(class_sizes))
    is_whole_class = (counts > 1) & (counts > _MAX_CLASS_FRACTION * class_sizes[code_classes])
    return np.isin(clusters, code_clusters[is_whole_class])


def _select_groups(
    graph: _DistanceGraph, image_nodes: np.ndarray, labels: np.ndarray, is_blank: np.ndarray
) -> DuplicateGroups:
    """Merge all proposed clusters that are within their size limit."""
    image_count = len(image_nodes)
    class_sizes = np.bincount(labels[labels >= 0], minlength=1)
    has_neighbor = (_get_component_sizes(image_nodes) > 1) | np.isin(image_nodes, graph.edges)
    images = np.flatnonzero(has_neighbor & ~is_blank)
    nodes, node_indices = np.unique(image_nodes[images], return_inverse=True)

    edges = []
    is_oversized = np.zeros(image_count, dtype=bool)
    for node_clusters, is_proposed, max_fraction in graph.select(nodes).propose_clusters():
        clusters = node_clusters[node_indices]
        sizes = _get_component_sizes(clusters)
        is_candidate = is_proposed[node_indices] & (sizes > 1)
        is_too_large = sizes > max(_MIN_SIZE_LIMIT, max_fraction * image_count)
        is_too_large |= _find_whole_classes(clusters, labels[images], class_sizes)
        is_oversized[images[is_candidate & is_too_large]] = True
        accepted = np.flatnonzero(is_candidate & ~is_too_large)
        edges.append(images[link_equal_values(clusters, accepted)])
    groups = find_components(image_count, np.concatenate(edges))
    return DuplicateGroups(groups, is_oversized & (_get_component_sizes(groups) == 1))


def find_near_duplicates(
    fingerprints: Tensor, labels: Tensor, query_count: int | None = None
) -> DuplicateGroups:
    """Group images that are shifted, resized, recompressed or brightened copies of each other.

    The result does not depend on the order of the images.

    Args:
        fingerprints: A uint8 tensor of shape (n, 16, 16).
        labels: The (n,) class indices, or -1. They only prevent a class from becoming one group.
        query_count: If set, only the groups of the first `query_count` images are searched.
    """
    values = fingerprints.flatten(1).contiguous().numpy()
    _, node_images, image_nodes = np.unique(
        values.view(f"V{values.shape[1]}")[:, 0], return_index=True, return_inverse=True
    )
    graph = _DistanceGraph.from_fingerprints(fingerprints[node_images])
    index = NeighborIndex(compute_descriptors(graph.fingerprints))
    is_blank = ~values.any(axis=1)

    is_query = np.zeros(len(node_images), dtype=bool)
    is_query[image_nodes[:query_count]] = True
    node_groups = np.arange(len(node_images))
    # As in Boruvka's algorithm, the members of a new group search again outside of it. That joins
    # the parts of a long sequence, and shows whether the group is isolated.
    for search_round in range(_MAX_SEARCH_ROUNDS):
        neighbor_count = 1 if search_round == 0 else 2
        graph.add_edges(
            index.find_pairs(is_query, node_groups, neighbor_count, _MIN_DESCRIPTOR_SIMILARITY)
        )
        groups = _select_groups(graph, image_nodes, labels.numpy(), is_blank)
        previous_sizes = _get_component_sizes(node_groups)
        node_groups = groups.indices[node_images]
        sizes = _get_component_sizes(node_groups)
        is_query = (sizes > 1) & (sizes != previous_sizes)
        if not is_query.any():
            break
    return groups
