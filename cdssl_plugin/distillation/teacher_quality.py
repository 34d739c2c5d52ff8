"""An estimate, without labels, of whether a teacher embeds some images better than a student.

In a better embedding, the neighbors of an image's neighbors are more often its own neighbors. An
embedding that sees only a few properties, such as color, also has that quality, so the teacher
must in addition confirm the pairs that the student finds most similar.
"""

from torch import Tensor

from cdssl_plugin.evaluation.knn import build_neighbor_mask

MAX_SAMPLE_COUNT = 500
_MIN_SAMPLE_COUNT = 50
_NEIGHBOR_COUNT = 10
_MIN_TRANSITIVITY_RATIO = 1.17
_CONFIRMING_FRACTION = 0.1
_MIN_CONFIRMED_FRACTION = 0.5


def compute_transitivity(embeddings: Tensor) -> float:
    """Return the fraction of two-step paths in the kNN graph of `embeddings` that are edges."""
    adjacency = build_neighbor_mask(embeddings, _NEIGHBOR_COUNT).float()
    path_counts = adjacency @ adjacency
    return ((path_counts * adjacency).sum() / path_counts.sum()).item()


def is_teacher_better(student_embeddings: Tensor, teacher_embeddings: Tensor) -> bool:
    """Return whether the teacher is clearly the better one, by embeddings of the same n images."""
    image_count = len(student_embeddings)
    if image_count < _MIN_SAMPLE_COUNT:
        return False
    student_nearest = build_neighbor_mask(student_embeddings, 1)
    teacher_neighbors = build_neighbor_mask(
        teacher_embeddings, int(_CONFIRMING_FRACTION * image_count)
    )
    confirmed_fraction = (student_nearest & teacher_neighbors).any(dim=1).float().mean().item()
    min_transitivity = _MIN_TRANSITIVITY_RATIO * compute_transitivity(student_embeddings)
    return (
        confirmed_fraction >= _MIN_CONFIRMED_FRACTION
        and compute_transitivity(teacher_embeddings) >= min_transitivity
    )
