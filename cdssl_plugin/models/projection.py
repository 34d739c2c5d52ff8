"""A final linear layer that maps a backbone's features into a teacher's embedding space."""

from typing import Any

from torch import Tensor, nn

PROJECTION_NAME = "teacher_projection"


def _apply_projection(backbone: nn.Module, inputs: object, features: Tensor) -> Tensor:
    return backbone.get_submodule(PROJECTION_NAME)(features)


def attach_projection_(backbone: Any, in_features: int, out_features: int) -> None:
    """Append a linear layer to any `backbone`, without changing the names of its parameters."""
    projection = nn.Linear(in_features, out_features)
    backbone.add_module(PROJECTION_NAME, projection)
    backbone.num_features = out_features
    if not isinstance(backbone, nn.Sequential):  # A Sequential calls each of its modules.
        backbone.register_forward_hook(_apply_projection)
