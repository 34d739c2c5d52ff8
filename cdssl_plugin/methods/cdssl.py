"""CDSSL (arXiv:2501.18875) as a method: its options, logged terms and search space."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, StrictFloat, model_validator
from torch import Tensor, nn

from cdssl_plugin.config.types import NonNegativeFloat, PositiveFloat
from cdssl_plugin.errors import format_unknown_name
from cdssl_plugin.loss.module import CDSSLLoss
from cdssl_plugin.loss.presets import TERMS, WEIGHTED_TERM_COLUMNS, convert_mean_to_sum_weights
from cdssl_plugin.methods.base import Method, Range, Views

# Auto-dependence is searched as a ratio to cross-dependence. At `_ALIGNMENT_RATIO` the two terms
# only align the kernels of the views, and above it they also reward clusters.
_RATIO_TERMS = {"ads/cds": ("ads", "cds"), "adf/cdf": ("adf", "cdf")}
_ALIGNMENT_RATIO = -0.5
_NON_LOSS_OPTIONS = {"proj_hidden_dim", "proj_output_dim", "weights", "mean_weights"}


def _drop_null_weights(weights: Mapping[str, float | None]) -> dict[str, float]:
    return {term: weight for term, weight in weights.items() if weight is not None}


class CDSSL(Method):
    """Trains with `CDSSLLoss`."""

    class Options(Method.Options):
        """The arguments of `CDSSLLoss`. None keeps the default of an argument."""

        preset: str | None = None
        weights: dict[str, StrictFloat | None] = Field(default_factory=dict)
        mean_weights: dict[str, StrictFloat | None] = Field(default_factory=dict)
        """Weights of each term as a mean, which hold for any batch size and width."""
        convention: Literal["paper", "authors"] | None = None
        eta: NonNegativeFloat | None = None
        kernel: Literal["rbf", "imq", "linear"] | None = None
        gamma: PositiveFloat | None = None
        random_permutation: bool | None = None
        form: Literal["auto", "paper"] | None = None

        @model_validator(mode="after")
        def _validate_loss_arguments(self) -> "CDSSL.Options":
            for key, weights in (("weights", self.weights), ("mean_weights", self.mean_weights)):
                for term in weights.keys() - TERMS:
                    valid_keys = [f"{key}.{valid_term}" for valid_term in TERMS]
                    raise ValueError(format_unknown_name("key", f"{key}.{term}", valid_keys))
            self.build_criterion(batch_size=2, width=2)
            return self

        def build_criterion(self, batch_size: int, width: int) -> CDSSLLoss:
            """Build the loss for projections of shape (batch_size, width)."""
            mean_weights = _drop_null_weights(self.mean_weights)
            sum_weights = convert_mean_to_sum_weights(mean_weights, batch_size, width)
            weights = {term: sum_weights[term] for term in mean_weights}
            weights.update(_drop_null_weights(self.weights))
            kwargs = self.model_dump(exclude=_NON_LOSS_OPTIONS, exclude_none=True)
            return CDSSLLoss(weights=weights, **kwargs)

    search = {  # The values are mean weights.
        "acs": Range(0.3, 100),
        "ccs": Range(0.02, 10),
        "acf": Range(0.3, 100),
        "ccf": Range(0.3, 30),
        "ads/cds": Range(_ALIGNMENT_RATIO, 0.05),
        "cds": Range(30, 3000),
        "adf/cdf": Range(_ALIGNMENT_RATIO, 0.1),
        "cdf": Range(0.1, 100),
    }
    is_capturable = True

    def setup(self, backbone: nn.Module, head: nn.Module, shape: tuple[int, int]) -> None:
        self.criterion = self.options.build_criterion(*shape)
        self.criterion.ranks_share_batch = True

    def compute_total_loss(self, views: Views) -> Tensor:
        return self.criterion(*views.projections, features=views.features)

    def backbone_loss(self, views: Views) -> Tensor:
        return self.criterion.on_features(*views.features)

    def metrics(self, views: Views, *, every: bool) -> dict[str, Tensor]:
        """Return each term, unweighted and weighted. `every` adds the terms with weight 0."""
        terms = self.criterion.last_terms
        missing_names = [name for name in TERMS if name not in terms]
        if every and views.projections and missing_names:
            projections = [view.detach() for view in views.projections]
            terms = terms | self.criterion.terms(*projections, names=missing_names)
        metrics = {name: terms[name] for name in TERMS if name in terms}
        for name, weighted_term in self.criterion.last_shares.items():
            metrics[WEIGHTED_TERM_COLUMNS[name]] = weighted_term
        return metrics

    def get_search_params(self, batch_size: int) -> dict[str, float]:
        shape = (batch_size, self.options.proj_output_dim)
        sum_weights = self.options.build_criterion(*shape).weights_for(*shape)
        unit_weights = convert_mean_to_sum_weights(dict.fromkeys(TERMS, 1.0), *shape)
        params = {term: sum_weights[term] / unit_weights[term] for term in TERMS}
        for name, (auto_term, cross_term) in _RATIO_TERMS.items():
            cross_weight = params[cross_term]
            params[name] = params[auto_term] / cross_weight if cross_weight else _ALIGNMENT_RATIO
        return {name: params[name] for name in self.search}

    def params_to_options(self, params: Mapping[str, float]) -> dict[str, Any]:
        mean_weights = dict(params)
        for name, (auto_term, cross_term) in _RATIO_TERMS.items():
            mean_weights[auto_term] = params[name] * params[cross_term]
        # An entry of `weights` would take precedence over the searched mean weight.
        cleared = {f"weights.{term}": None for term in _drop_null_weights(self.options.weights)}
        return cleared | {f"mean_weights.{term}": mean_weights[term] for term in TERMS}
