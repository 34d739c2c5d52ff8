"""An encoder and a config in the form that solo-learn's scripts read."""

from typing import Any

from cdssl_plugin.config.schema import Config
from cdssl_plugin.models.backbones import EncoderSpec
from cdssl_plugin.models.networks import NETWORKS

LARGE_CROP_COUNT = 2
"""The number of views that solo-learn's methods expect to be of the first view's size."""


def get_solo_backbone_config(spec: EncoderSpec, dataset: str) -> dict[str, Any]:
    """Return the `backbone` section from which solo-learn builds this encoder for `dataset`.

    solo-learn's own ResNets are used where they are the same network. Otherwise the prefix `timm/`
    selects `build_backbone`, and keeps solo-learn from replacing the stem.
    """
    has_same_stem = spec.small_stem == (dataset in ("cifar10", "cifar100"))
    has_default_kwargs = spec.kwargs in ({}, {"in_chans": 3})
    if spec.name in ("resnet18", "resnet50") and has_same_stem and has_default_kwargs:
        return {"name": spec.name, "kwargs": {}}
    if spec.name in NETWORKS:
        return {"name": spec.name, "kwargs": spec.kwargs}
    return {"name": f"timm/{spec.name}", "kwargs": {**spec.kwargs, "small_stem": spec.small_stem}}


def build_solo_args(config: Config, spec: EncoderSpec, num_classes: int) -> dict[str, Any]:
    """Return the contents of args.json, from which solo-learn's scripts rebuild the model."""
    values = config.model_dump()
    values["data"].update(
        num_large_crops=LARGE_CROP_COUNT,
        num_small_crops=len(config.views) - LARGE_CROP_COUNT,
        num_classes=max(1, num_classes),
    )
    values["backbone"].update(get_solo_backbone_config(spec, config.data.dataset))
    values["encoder"] = spec.to_dict()
    return values
