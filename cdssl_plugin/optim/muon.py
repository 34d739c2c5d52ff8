"""timm's Muon, with the defaults of this package."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from timm.optim import muon as timm_muon

from cdssl_plugin.utils.device import has_bfloat16

ParamGroup = dict[str, Any]

_DEFAULTS: dict[str, Any] = {
    "momentum": 0.8,
    "ns_steps": 3,
    "nesterov": True,
    "normalize_spatial": False,
}


def split_groups_by_ndim(groups: Iterable[ParamGroup], **vector_options: Any) -> list[ParamGroup]:
    """Split each group into its matrices, and its biases and scales with `vector_options`."""
    split_groups = []
    for group in groups:
        parameters = list(group["params"])
        matrices = [parameter for parameter in parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
        split_groups.append({**group, "params": matrices})
        split_groups.append({**group, **vector_options, "params": vectors})
    return [group for group in split_groups if group["params"]]


@contextmanager
def _orthogonalize_in_float32() -> Iterator[None]:
    """Override the dtype of timm's Newton-Schulz iteration, which its optimizer does not expose."""
    original = timm_muon.zeropower_via_newtonschulz
    timm_muon.zeropower_via_newtonschulz = partial(original, dtype=torch.float32)
    try:
        yield
    finally:
        timm_muon.zeropower_via_newtonschulz = original


class Muon(timm_muon.Muon):
    """Muon for matrices, and Adam for vectors and for the group named "classifier"."""

    def __init__(self, groups: Iterable[ParamGroup], lr: float, **kwargs: Any) -> None:
        groups = [{**group, "use_fallback": group.get("name") == "classifier"} for group in groups]
        super().__init__(split_groups_by_ndim(groups, weight_decay=0), lr, **(_DEFAULTS | kwargs))

    def step(self, closure: Any = None) -> Any:
        if has_bfloat16(self.param_groups[0]["params"][0].device):
            return super().step(closure)
        with _orthogonalize_in_float32():
            return super().step(closure)
