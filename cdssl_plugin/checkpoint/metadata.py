"""The metadata that is stored under `checkpoint["cdssl"]`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from torch import Tensor

from cdssl_plugin.data.splits import NO_IMAGE_HASHES
from cdssl_plugin.utils.io import FORMAT_VERSION

# The fields whose key on disk differs from their name.
_STORED_KEYS = {
    "schedule": "length",
    "inherited_image_hashes": "known",
    "trained_image_hashes": "seen",
    "initial_state_dict": "start",
    "trained_state_dict": "end",
}


@dataclass(frozen=True, eq=False)
class CheckpointMetadata:
    """A run's description. Fields that earlier formats lack have defaults.

    Attributes:
        encoder: The result of `EncoderSpec.to_dict`.
        config: The run's config, with the keys of `format_version`.
        identity: The training settings, and digests of the images and the initial weights.
        schedule: The fields of the `StepSchedule`.
        pretrained: Whether the initial weights had been trained before.
        inherited_image_hashes: The images that the initial weights were trained on.
        trained_image_hashes: All images that the weights were trained on or selected with.
        history: The rows of metrics.csv.
        finished: Whether the last step has been taken.
        initial_state_dict: The backbone's initial tensors, except frozen parameters. None if the
            seed reproduces them.
        trained_state_dict: The same tensors after the last step of an adaptation, before
            interpolation.
        adaptation: The result of `InterpolationResult.to_dict`, once weights have been selected.
        projection: The state dict of the layer that `distillation.keep_projection` appends.
    """

    encoder: dict[str, Any]
    config: dict[str, Any]
    format_version: int = FORMAT_VERSION
    identity: dict[str, Any] = field(default_factory=dict)
    schedule: dict[str, Any] | None = None
    pretrained: bool = False
    inherited_image_hashes: Tensor = NO_IMAGE_HASHES
    trained_image_hashes: Tensor = NO_IMAGE_HASHES
    history: list[dict[str, float]] = field(default_factory=list)
    finished: bool = False
    initial_state_dict: dict[str, Tensor] | None = None
    trained_state_dict: dict[str, Tensor] | None = None
    adaptation: dict[str, Any] | None = None
    projection: dict[str, Tensor] | None = None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Read the stored form of any format version. Unknown keys are ignored."""
        keys = {item.name: _STORED_KEYS.get(item.name, item.name) for item in fields(cls)}
        return cls(**{name: values[key] for name, key in keys.items() if key in values})

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which omits fields that are None."""
        return {
            _STORED_KEYS.get(name, name): value
            for name, value in vars(self).items()
            if value is not None
        }

    @property
    def awaits_selection(self) -> bool:
        """Whether this is an adaptation whose weights have not been validated yet."""
        return bool(self.config.get("adapt", {}).get("enabled")) and self.adaptation is None
