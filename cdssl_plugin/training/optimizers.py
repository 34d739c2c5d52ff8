"""Optimizers from solo-learn's `optimizer` keys, with the classes of torch and timm."""

from collections.abc import Callable
from typing import Any

import torch
from timm.optim import Lars
from torch import Tensor, nn, optim

from cdssl_plugin.config.schema import Config
from cdssl_plugin.errors import UserError
from cdssl_plugin.optim.muon import Muon, ParamGroup, split_groups_by_ndim

_MIN_PARAMETER_RMS = 0.01


def _create_lars(
    groups: list[ParamGroup],
    lr: float,
    eta: float = 1e-3,
    clip_lr: bool = False,
    exclude_bias_n_norm: bool = False,
    **kwargs: Any,
) -> optim.Optimizer:
    """Create timm's LARS from solo-learn's arguments."""
    probe_groups = [group for group in groups if group.get("name") == "classifier"]
    # Without `always_adapt`, timm treats a group with no weight decay as plain SGD.
    adapted_groups = [
        {**group, "always_adapt": True} for group in groups if group.get("name") != "classifier"
    ]
    if exclude_bias_n_norm:
        adapted_groups = split_groups_by_ndim(adapted_groups, weight_decay=0, always_adapt=False)
    return Lars(adapted_groups + probe_groups, lr, trust_coeff=eta, trust_clip=clip_lr, **kwargs)


_OPTIMIZER_FACTORIES: dict[str, Callable[..., optim.Optimizer]] = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "sgd": optim.SGD,
    "lars": _create_lars,
    "muon": Muon,
}
_DEFAULT_KWARGS: dict[str, dict[str, Any]] = {
    "adam": {"fused": True},
    "adamw": {"fused": True},
    "sgd": {"momentum": 0.9},
    "lars": {"momentum": 0.9},
    "muon": {},
}
# With these arguments, a step with tensor learning rates reads nothing back from the device.
_CAPTURABLE_KWARGS: dict[str, dict[str, Any]] = {
    "adam": {"capturable": True},
    "adamw": {"capturable": True},
    "sgd": {"fused": True},
    "lars": {"foreach": True},
    "muon": {"capturable": True},
}


def build_optimizer(
    config: Config,
    backbone_parameters: list[nn.Parameter],
    head_parameters: list[nn.Parameter],
    probe_parameters: list[nn.Parameter],
    *,
    capturable: bool = False,
) -> optim.Optimizer:
    """Build the optimizer that `config.optimizer` describes.

    Args:
        config: The run's config.
        backbone_parameters: The trained parameters of the backbone.
        head_parameters: Those of the head and of the method.
        probe_parameters: Those of the online probe.
        capturable: Whether to keep all state on the device, as a CUDA graph requires.
    """
    options = config.optimizer
    groups: list[ParamGroup] = []
    if config.adapt.enabled and config.adapt.relative_lr:
        for parameter in backbone_parameters:
            rms = parameter.detach().square().mean().sqrt().item()
            groups.append({"params": [parameter], "lr": options.lr * max(rms, _MIN_PARAMETER_RMS)})
        if head_parameters:
            groups.append({"params": head_parameters, "lr": options.classifier_lr})
    else:
        groups.append({"params": backbone_parameters + head_parameters})
    if probe_parameters:
        probe_options = {"name": "classifier", "lr": options.classifier_lr, "weight_decay": 0}
        groups.append({"params": probe_parameters, **probe_options})
    kwargs = {
        **_DEFAULT_KWARGS[options.name],
        **(_CAPTURABLE_KWARGS[options.name] if capturable else {}),
        **options.kwargs,
    }
    try:
        return _OPTIMIZER_FACTORIES[options.name](
            groups, options.lr, weight_decay=options.weight_decay, **kwargs
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"optimizer.kwargs do not fit {options.name}: {error}") from None


class ScheduledOptimizer:
    """Applies an optimizer with scheduled learning rates, and skips the updates of failed steps.

    Args:
        optimizer: The optimizer, whose groups hold their peak learning rates.
        capturable: Whether `step` takes tensors and reads nothing back from the device.
    """

    def __init__(self, optimizer: optim.Optimizer, *, capturable: bool) -> None:
        self.optimizer = optimizer
        self.capturable = capturable
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        if capturable:
            device = self.parameters[0].device
            self._peak_rate_tensor = torch.tensor(self._peak_rates, device=device)
            self._rate_tensor = self._peak_rate_tensor.clone()

    def get_gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def step(self, lr_factor: float | Tensor, is_finite: Tensor) -> None:
        """Update the parameters at `lr_factor` times the peak rates, if `is_finite` is true."""
        if not self.capturable:
            if is_finite:
                self._step_with_rates([rate * lr_factor for rate in self._peak_rates])
            return
        # A graph cannot branch. Zero gradients at a zero rate leave the parameters unchanged.
        is_failed = ~is_finite
        for gradient in self.get_gradients():
            gradient.masked_fill_(is_failed, 0)
        torch.mul(self._peak_rate_tensor, is_finite * lr_factor, out=self._rate_tensor)
        self._step_with_rates(list(self._rate_tensor.unbind()))

    def _step_with_rates(self, learning_rates: list[float | Tensor]) -> None:
        for group, learning_rate in zip(self.optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate
        self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state dict, with each group's peak rate as `initial_lr`."""
        state_dict = self.optimizer.state_dict()
        for group, peak_rate in zip(state_dict["param_groups"], self._peak_rates, strict=True):
            group.update(lr=float(group["lr"]), initial_lr=peak_rate)
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the moments. The hyperparameters stay, since they depend on the current device."""
        param_groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({"state": state_dict["state"], "param_groups": param_groups})
