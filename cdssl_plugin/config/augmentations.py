"""The schema of `augmentations`: solo-learn's keys, plus `affine` and `vertical_flip`."""

from typing import Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from cdssl_plugin.config.types import (
    BaseConfig,
    ImageSize,
    NonNegativeFloat,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    Probability,
)


class RandomApplyConfig(BaseConfig):
    """An augmentation that is applied with probability `prob`."""

    enabled: bool = True
    prob: Probability = 0

    @field_validator("prob")
    @classmethod
    def _zero_if_disabled(cls, prob: float, info: ValidationInfo) -> float:
        """Fold `enabled` into `prob`, because solo-learn reads only `prob`."""
        return prob if info.data.get("enabled", True) else 0


class ColorJitterConfig(RandomApplyConfig):
    """The arguments of torchvision's `ColorJitter`."""

    brightness: NonNegativeFloat = 0
    contrast: NonNegativeFloat = 0
    saturation: NonNegativeFloat = 0
    hue: float = Field(default=0, ge=0, le=0.5)


class CropConfig(BaseConfig):
    """A random resized crop. The scales are fractions of the image's area."""

    enabled: bool = False
    crop_min_scale: PositiveFraction = 0.08
    crop_max_scale: PositiveFraction = 1.0

    @model_validator(mode="after")
    def _check_scale_order(self) -> Self:
        if self.crop_min_scale > self.crop_max_scale:
            raise ValueError(
                "expected crop_min_scale <= crop_max_scale, "
                f"got {self.crop_min_scale} and {self.crop_max_scale}"
            )
        return self


class AffineConfig(BaseConfig):
    """The maximum rotation in degrees, and the maximum translation as a fraction of the size."""

    degrees: NonNegativeFloat = 0
    translate: Probability = 0


class ViewConfig(BaseConfig):
    """One entry of `augmentations`, in order of application. Omitted augmentations are disabled."""

    rrc: CropConfig = CropConfig()
    affine: AffineConfig = AffineConfig()
    color_jitter: ColorJitterConfig = ColorJitterConfig()
    grayscale: RandomApplyConfig = RandomApplyConfig()
    gaussian_blur: RandomApplyConfig = RandomApplyConfig()
    solarization: RandomApplyConfig = RandomApplyConfig()
    equalization: RandomApplyConfig = RandomApplyConfig()
    horizontal_flip: RandomApplyConfig = RandomApplyConfig()
    vertical_flip: RandomApplyConfig = RandomApplyConfig()
    crop_size: ImageSize | PositiveFraction | None = None
    """The view's size in pixels, or as a fraction of the image size. None is the image size."""
    num_crops: PositiveInt = 2
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None

    def get_crop_size(self, image_size: int, patch_size: int = 1) -> int:
        """Return the view's size in pixels. A fraction is rounded to a multiple of `patch_size`."""
        if isinstance(self.crop_size, int):
            return self.crop_size
        patch_count = round((self.crop_size or 1) * image_size / patch_size)
        return patch_size * max(1, patch_count)
