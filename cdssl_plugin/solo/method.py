"""CDSSL as one of solo-learn's methods. Needs solo-learn, which is not a declared dependency."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import timm
from omegaconf import DictConfig, OmegaConf
from solo.methods import METHODS
from solo.methods.base import BaseMethod
from torch import Tensor, nn
from torch.optim import Optimizer

from cdssl_plugin.config.loading import to_container
from cdssl_plugin.config.validation import validate_model
from cdssl_plugin.loss.rank import compute_rankme
from cdssl_plugin.methods import cdssl
from cdssl_plugin.methods.base import Views
from cdssl_plugin.models.backbones import build_backbone
from cdssl_plugin.models.data_init import whiten_on_first_batch
from cdssl_plugin.models.networks import NETWORKS, FastCNN
from cdssl_plugin.optim.guard import NonFiniteGuard
from cdssl_plugin.optim.muon import Muon
from cdssl_plugin.solo import translate


class CDSSL(BaseMethod):
    """Correlation-Dependence Self-Supervised Learning (arXiv:2501.18875).

    Extra cfg settings:
        method_kwargs:
            proj_hidden_dim (int): width of the expander's hidden layers.
            proj_output_dim (int): width of its output.
            The arguments of `CDSSLLoss`, all optional.
    """

    def __init__(self, cfg: DictConfig) -> None:
        super().__init__(cfg)
        options = validate_model(
            cdssl.CDSSL.Options, to_container(cfg.method_kwargs), "method_kwargs."
        )
        self.method = cdssl.CDSSL(options)
        self.projector = self.method.head(self.features_dim)

    @property
    def learnable_params(self) -> list[dict[str, Any]]:
        projector_group = {"name": "projector", "params": self.projector.parameters()}
        return [*super().learnable_params, projector_group]

    def on_train_start(self) -> None:
        shape = (self.batch_size * self.trainer.world_size, self.method.options.proj_output_dim)
        self.method.setup(self.backbone, self.projector, shape)
        self.guard = NonFiniteGuard(self)

    def forward(self, X: Tensor) -> dict[str, Any]:
        outputs = super().forward(X)
        return {**outputs, "z": self.projector(outputs["feats"])}

    def multicrop_forward(self, X: Tensor) -> dict[str, Any]:
        outputs = super().multicrop_forward(X)
        return {**outputs, "z": self.projector(outputs["feats"])}

    def training_step(self, batch: Sequence[Any], batch_idx: int) -> Tensor:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.guard.save_buffers()
        outputs = super().training_step(batch, batch_idx)
        views = Views.gather(batch[1], outputs["feats"], outputs["z"])
        loss, self.last_metrics = self.method(views)
        self.last_loss = loss.detach()
        if loss.isfinite():
            self._log_metrics(
                views, is_epoch_end=batch_idx + 1 == self.trainer.num_training_batches
            )
        # The online probe's loss is 0/0 in a batch without labels.
        return loss + outputs["loss"].nan_to_num()

    def _log_metrics(self, views: Views, *, is_epoch_end: bool) -> None:
        metrics: dict[str, Any] = {"cdssl_loss": self.last_loss, **self.last_metrics}
        if is_epoch_end:
            metrics.update(self.method.metrics(views, every=True))
            metrics["rankme"] = compute_rankme(views.features[0])
        self.log_dict(
            {f"train_{name}": value for name, value in metrics.items()},
            on_step=False,
            on_epoch=True,
            sync_dist=True,
            batch_size=self.batch_size,
        )

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Skip a step whose loss or gradients are not finite, and stop after repeated failures."""
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        grad_norm = nn.utils.get_total_norm(gradients)
        if not self.guard.update(self.last_loss, grad_norm, self.last_metrics):
            if getattr(self.trainer.precision_plugin, "scaler", None) is None:
                optimizer.zero_grad()  # A gradient scaler skips the step by itself.
            step = self.global_step + 1
            is_last_step = step == self.trainer.estimated_stepping_batches
            self.guard.raise_if_diverged(step, is_last_step=is_last_step)


def _create_backbone(name: str, method: str | None = None, **kwargs: Any) -> nn.Module:
    """Build a backbone with the attributes that solo-learn reads. It passes `method` to each."""
    model: Any = build_backbone(name, **kwargs)
    if name.startswith("resnet"):
        model.inplanes = model.num_features
    if isinstance(model, FastCNN):  # solo-learn trains and probes the same features.
        model.forward = model.forward_pooled  # type: ignore[method-assign]
        model.num_features = model.num_pooled
        whiten_on_first_batch(model)
    return model


def register() -> None:
    """Add CDSSL, Muon and the backbones to solo-learn's registries, replacing no entry."""
    METHODS.setdefault("cdssl", CDSSL)
    BaseMethod._OPTIMIZERS.setdefault("muon", Muon)
    backbones = BaseMethod._BACKBONES
    native_names = [name for name, factory in backbones.items() if not isinstance(factory, partial)]
    timm_names = [*timm.list_models(), *timm.list_pretrained()]
    for name in (*NETWORKS, *timm_names, *(f"timm/{name}" for name in timm_names)):
        backbones.setdefault(name, partial(_create_backbone, name))
    translators: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
        "cdssl.pretrain": partial(translate.translate_pretrain, native_backbones=native_names),
        "cdssl.linear": translate.translate_linear,
    }
    for name, translator in translators.items():
        OmegaConf.register_new_resolver(
            name, translate.create_translating_resolver(translator), replace=True
        )
