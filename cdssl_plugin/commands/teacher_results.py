"""The results of a distillation that compare its students with the teacher."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cdssl_plugin.commands.distill import DistillationSpec
from cdssl_plugin.commands.run_spec import RunSpec
from cdssl_plugin.distillation.agreement import (
    compute_neighbor_overlap,
    count_parameters,
    measure_images_per_second,
)
from cdssl_plugin.evaluation.metrics import Metrics, compute_feature_metrics
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.report.neighbor_gallery import QUERY_COUNT, GalleryEntry, build_gallery
from cdssl_plugin.report.tables import TEACHER_ROW


def add_teacher_results(
    results: Mapping[str, Any],
    students: Mapping[str, Encoder],
    spec: RunSpec,
    distillation: DistillationSpec,
) -> dict[str, Any]:
    """Return `results` with the teacher's metrics, and each encoder's cost and agreement.

    Args:
        results: The metrics of each of `students`, under the same key.
        students: The trained and the initial student.
        spec: The run.
        distillation: Its teacher.
    """
    teacher = distillation.teacher
    device = teacher.device
    teacher_metrics = compute_feature_metrics(
        teacher.extract_features, spec.splits, spec.config, device
    )
    results = {**results, TEACHER_ROW: teacher_metrics}
    search = distillation.neighbor_search
    teacher_neighbors = search.find_neighbors(teacher.extract_features) if search else None
    neighbor_indices = {}
    for key, encoder in {**students, TEACHER_ROW: teacher.encoder}.items():
        metrics: Metrics = {
            "parameter_millions": count_parameters(encoder) / 1e6,
            "images_per_second": measure_images_per_second(encoder, device),
        }
        if search and teacher_neighbors is not None and key != TEACHER_ROW:
            neighbors = search.find_encoder_neighbors(encoder, device)
            overlap = compute_neighbor_overlap(neighbors, teacher_neighbors)
            metrics["teacher_neighbor_overlap"] = 100 * overlap.mean().item()
            neighbor_indices[key] = neighbors[:QUERY_COUNT].tolist()
        results[key] = {**results[key], **metrics}
    return {**results, "neighbor_indices": neighbor_indices}


def build_student_gallery(
    distillation: DistillationSpec, neighbor_indices: Mapping[str, Tensor]
) -> list[GalleryEntry]:
    """Return held-out images beside the neighbors that `add_teacher_results` recorded."""
    search = distillation.neighbor_search
    if search is None:
        return []
    queries = search.queries.select(torch.arange(min(QUERY_COUNT, len(search.queries))))
    return build_gallery(queries, search.bank, neighbor_indices)
