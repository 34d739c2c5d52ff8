"""Constrained field types, and the base class of all config models."""

import os
from typing import Annotated, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

__all__ = [
    "Accelerator",
    "ArrayLayout",
    "BaseConfig",
    "CropMode",
    "ImageSize",
    "LayerWidth",
    "NonNegativeFloat",
    "NonNegativeInt",
    "PathString",
    "PositiveFloat",
    "PositiveFraction",
    "PositiveInt",
    "Probability",
    "Seed",
    "SizeRange",
    "ValueRange",
]


def _validate_interval(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError(f"expected [low,high] with low < high, got {bounds}")
    return bounds


Probability = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
LayerWidth = Annotated[int, Field(ge=2, le=32768)]
ImageSize = Annotated[int, Field(ge=4, le=2048)]
SizeRange = Annotated[list[ImageSize], AfterValidator(_validate_interval)]
ValueRange = Annotated[list[float], AfterValidator(_validate_interval)]
PathString = Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
ArrayLayout = Literal["channels_first", "channels_last"]
CropMode = Literal["center", "squash", "border"]
Accelerator = Literal["auto", "cpu", "gpu", "cuda", "mps"]


class BaseConfig(BaseModel):
    """An immutable config section that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _reject_unexpected_boolean(cls, value: object, info: ValidationInfo) -> object:
        """Reject a boolean for a field of another type, which pydantic would read as 0 or 1."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError(f"expected a non-boolean value, got {str(value).lower()}")
        return value
