"""Support for runs of format 2, which hashed the raw bytes of images and grouped no duplicates."""

from collections.abc import Mapping
from typing import Any

from cdssl_plugin.checkpoint.io import Checkpoint
from cdssl_plugin.config.layers import ConfigLayers

_IDENTITY_KEYS_ADDED_IN_FORMAT3 = ("module", "module_weights")


def to_format2_identity(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the digests that format 2 did not hash into the names of default directories."""
    return {
        key: value for key, value in identity.items() if key not in _IDENTITY_KEYS_ADDED_IN_FORMAT3
    }


def inherit_split_mode(request: ConfigLayers, checkpoint: Checkpoint | None) -> ConfigLayers:
    """Default to the split mode of `checkpoint` if no other mode recognizes its training images.

    The hashes of 8-bit images are equal in all modes. Those of other dtypes are not.
    """
    if checkpoint is None or not checkpoint.is_native:
        return request
    is_high_bit_depth = checkpoint.metadata.encoder["preprocessing"].get("value_range") is not None
    if is_high_bit_depth and checkpoint.config.data.holdout_by == "content":
        return request.with_defaults({"data.holdout_by": "content"})
    return request
