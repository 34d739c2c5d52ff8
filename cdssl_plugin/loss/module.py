"""The CDSSL loss, Eq. 25."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from cdssl_plugin.errors import UserError, format_unknown_name
from cdssl_plugin.loss import presets
from cdssl_plugin.loss.distributed import all_gather_with_grad, get_world_size
from cdssl_plugin.loss.kernels import KERNELS, LINEAR_KERNEL_GAMMA, Kernel
from cdssl_plugin.loss.presets import CONVENTIONS, TERMS
from cdssl_plugin.loss.statistics import PairwiseStatistics
from cdssl_plugin.loss.terms import AutoTerms, PaperTerms, ViewPair


class CDSSLLoss(nn.Module):
    """The loss of Correlation-Dependence Self-Supervised Learning (arXiv:2501.18875).

    It is a weighted sum of eight terms, named {auto, cross} {correlation, dependence} of
    {samples, features}: acs, ccs, acf, ccf, ads, cds, adf and cdf.

    Args:
        preset: A row of Table 6 ("mnist", "cifar10", "stl10", "cifar100"), or "auto", our
            extension for any dataset, batch size and width. None selects "auto", unless all eight
            `weights` are given, which selects Eq. 25.
        weights: Overrides individual weights of the preset. A term with weight 0 is not computed.
        convention: "paper", or "authors" to reproduce the authors' released code.
        gather_distributed: Whether to compute the loss on the batches of all ranks, which must
            have the same size.
        eta: The weight of the off-diagonal cross-correlations in Eq. 13 and Eq. 19.
        kernel: With d the squared distance between two unit vectors, "rbf" is exp(-gamma d),
            "imq" is 1 / sqrt(1 + gamma d), and "linear" is their inner product.
        gamma: Overrides the gamma of the preset or convention. The linear kernel ignores it.
        random_permutation: Whether Eq. 24 uses one random permutation instead of the mean over all.
        form: Overrides the preset's formula. "paper" is Eq. 25, and "auto" compresses the
            dependence of samples logarithmically.
        backbone_weight: The weight of the loss on `features`. The default is 1 for the preset
            "auto" with the form "auto", and otherwise 0, which skips that loss.

    Attributes:
        last_terms: The unweighted, detached terms of the latest call.
        last_shares: The weighted, detached terms of the latest call, which sum to the loss. The
            loss on `features` is under "backbone".

    Example:
        >>> criterion = CDSSLLoss()
        >>> criterion(head(f_a), head(f_b), features=(f_a, f_b)).backward()
    """

    def __init__(
        self,
        preset: str | None = None,
        weights: Mapping[str, float] | None = None,
        convention: str = "paper",
        gather_distributed: bool = False,
        *,
        eta: float = 0.05,
        kernel: str = "rbf",
        gamma: float | None = None,
        random_permutation: bool = False,
        form: str | None = None,
        backbone_weight: float | None = None,
    ) -> None:
        super().__init__()
        self.overrides = {term: float(weight) for term, weight in (weights or {}).items()}
        presets.check_weights(preset, self.overrides)
        if convention not in CONVENTIONS:
            raise UserError(format_unknown_name("convention", convention, CONVENTIONS))
        if kernel not in KERNELS:
            raise UserError(format_unknown_name("kernel", kernel, KERNELS))
        if not 0 <= eta < math.inf:
            raise UserError(f"eta must be finite and at least 0, got {eta}")
        if gamma is not None and not 0 < gamma < math.inf:
            raise UserError(f"gamma must be finite and greater than 0, got {gamma}")
        if backbone_weight is not None and not 0 <= backbone_weight < math.inf:
            raise UserError(f"backbone_weight must be finite and at least 0, got {backbone_weight}")

        self.preset = preset or "auto"
        self.form = presets.resolve_form(preset, self.overrides, form)
        if backbone_weight is None:
            backbone_weight = 1 if self.preset == self.form == "auto" else 0
        self.backbone_weight = float(backbone_weight)
        self.convention = convention
        self.gather_distributed = gather_distributed
        # A caller that gathers the batch itself sets this too, so that ranks share a permutation.
        self.ranks_share_batch = gather_distributed
        self.eta = eta
        self.kernel = kernel
        self.gamma = gamma
        self.random_permutation = random_permutation
        self.last_terms: dict[str, Tensor] = {}
        self.last_shares: dict[str, Tensor] = {}

    def forward(
        self,
        z_a: Tensor,
        z_b: Tensor,
        *more_views: Tensor,
        features: Sequence[Tensor] | None = None,
    ) -> Tensor:
        """Compute Eq. 25, averaged over the pairs of views from `presets.get_view_pairs`.

        Args:
            z_a: The projections of the first view, of shape (batch_size, width).
            z_b: The projections of the second view, of the same shape.
            *more_views: The projections of further views, of the same shape.
            features: The backbone's output for each view, of shape (batch_size, feature_width).
                If given, `backbone_weight * on_features(*features)` is added to the loss.

        Returns:
            The scalar loss.
        """
        views = self._prepare_views((z_a, z_b, *more_views))
        weights = self.weights_for(*views[0].shape)
        if features is None or not self.backbone_weight:
            return self._compute_weighted_sum(views, weights)
        has_other_batch_size = any(view.shape[:1] != z_a.shape[:1] for view in features)
        if len(features) != len(views) or has_other_batch_size:
            shapes = [tuple(view.shape) for view in features[: len(views) + 1]]
            raise UserError(
                f"features must hold one ({len(z_a)}, width) tensor for each of the {len(views)} "
                f"views, got shapes {shapes}"
            )
        backbone_loss = self.backbone_weight * self.on_features(*features, head_width=z_a.shape[1])
        loss = self._compute_weighted_sum(views, weights) + backbone_loss
        self.last_shares["backbone"] = backbone_loss.detach()
        return loss

    def on_features(self, *features: Tensor, head_width: int | None = None) -> Tensor:
        """Compute the loss on the backbone's features, after subtracting their batch mean.

        Args:
            *features: Two or more views, each of shape (batch_size, width).
            head_width: The width for which `weights` were chosen. By default, that of `features`.

        Returns:
            The scalar loss, without the factor `backbone_weight`.
        """
        views = self._prepare_views(features)
        batch_size, width = views[0].shape
        head_width = head_width or width
        weights = self.weights_for(batch_size, head_width)
        if self.preset == "auto":
            weights = presets.rescale_weights_to_width(weights, batch_size, head_width, width)
        # Subtracting the first row makes a constant feature exactly 0. The mean would leave noise.
        views = [view - view[0].detach() for view in views]
        return self._compute_weighted_sum([view - view.mean(dim=0) for view in views], weights)

    def terms(self, *views: Tensor, names: Collection[str] = TERMS) -> dict[str, Tensor]:
        """Compute the paper's terms as unweighted, differentiable scalars.

        Args:
            *views: Two or more views, each of shape (batch_size, width).
            names: The terms to compute. By default, all eight.
        """
        for name in names:
            if name not in TERMS:
                raise UserError(format_unknown_name("term", name, TERMS))
        pairs = self._create_view_pairs(self._prepare_views(views), names, "paper")
        return _average_terms([PaperTerms(pair, self.eta) for pair in pairs], names)

    def weights_for(self, batch: int, width: int) -> dict[str, float]:
        """Return the eight weights for a global batch of shape (`batch`, `width`)."""
        weights = presets.get_preset_weights(self.preset, self.convention, batch, width)
        return {**weights, **self.overrides}

    def extra_repr(self) -> str:
        return (
            f"preset={self.preset!r}, weights={self.overrides}, "
            f"convention={self.convention!r}, form={self.form!r}"
        )

    def _prepare_views(self, views: Sequence[Tensor]) -> list[Tensor]:
        """Validate `views`, cast them to at least float32, and gather them if configured."""
        for view in views:
            if not isinstance(view, Tensor):
                raise UserError(f"expected each view to be a tensor, got {type(view).__name__}")
        if len(views) < 2 or any(view.ndim != 2 or view.shape != views[0].shape for view in views):
            raise UserError(
                "expected two or more views of the same shape (batch, width), "
                f"got {[tuple(view.shape) for view in views]}"
            )
        has_float64 = any(view.dtype == torch.float64 for view in views)
        prepared = [view.to(torch.float64 if has_float64 else torch.float32) for view in views]
        if self.gather_distributed:
            prepared = [all_gather_with_grad(view) for view in prepared]
        batch_size, width = prepared[0].shape
        if batch_size < 2 or width < 2:
            raise UserError(
                "correlations need a batch of at least 2 and a width of at least 2, "
                f"got shape {(batch_size, width)}"
            )
        return prepared

    def _compute_weighted_sum(self, views: list[Tensor], weights: Mapping[str, float]) -> Tensor:
        """Compute Eq. 25 in `self.form`, and record `last_terms` and `last_shares`."""
        names = [name for name in TERMS if weights[name] != 0]
        pairs = self._create_view_pairs(views, names, self.form)
        paper_terms = _average_terms([PaperTerms(pair, self.eta) for pair in pairs], names)
        terms = paper_terms
        if self.form == "auto":
            terms = _average_terms([AutoTerms(pair, self.eta) for pair in pairs], names)
        weighted_terms = {name: weights[name] * terms[name] for name in names}
        self.last_terms = {name: value.detach() for name, value in paper_terms.items()}
        self.last_shares = {name: value.detach() for name, value in weighted_terms.items()}
        return torch.stack(list(weighted_terms.values())).sum()

    def _create_view_pairs(
        self, views: list[Tensor], names: Collection[str], form: str
    ) -> list[ViewPair]:
        return [
            self._create_view_pair(views[first], views[second], names, form)
            for first, second in presets.get_view_pairs(len(views))
        ]

    def _create_view_pair(
        self, z_a: Tensor, z_b: Tensor, names: Collection[str], form: str
    ) -> ViewPair:
        """Set up the statistics that the terms in `names` need for two views."""
        batch_size, width = z_a.shape
        stacked = torch.stack([z_a, z_b])
        is_auto = form == "auto"
        normalize_hsic = self.convention == "paper"
        # Without centering, clusters could form along the row mean, which correlation ignores.
        samples = PairwiseStatistics(
            stacked,
            self._create_kernel(width, with_uniformity=is_auto and "ads" in names),
            use_columns=False,
            center_items=is_auto,
            normalize_hsic=normalize_hsic,
        )
        feature_kernel = self._create_kernel(batch_size)
        features = PairwiseStatistics(
            stacked, feature_kernel, use_columns=True, normalize_hsic=normalize_hsic
        )
        if not (self.random_permutation and "cdf" in names):
            return ViewPair(samples, features, None)

        permutation = torch.randperm(width, device=z_a.device)
        if self.ranks_share_batch and get_world_size() > 1:
            torch.distributed.broadcast(permutation, src=0)
        permuted = torch.stack([z_a, z_b[:, permutation]])
        permuted_features = PairwiseStatistics(
            permuted, feature_kernel, use_columns=True, normalize_hsic=normalize_hsic
        )
        return ViewPair(samples, features, permuted_features)

    def _create_kernel(self, item_length: int, *, with_uniformity: bool = False) -> Kernel:
        if self.kernel == "linear":
            gamma = LINEAR_KERNEL_GAMMA
        elif self.gamma is not None:
            gamma = self.gamma
        elif self.convention == "authors":
            gamma = 1 / item_length
        else:
            gamma = presets.get_preset_gamma(self.preset)
        return Kernel(self.kernel, gamma, with_uniformity)


def _average_terms(pair_terms: Sequence[PaperTerms], names: Collection[str]) -> dict[str, Tensor]:
    """Compute each term in `names`, averaged over the pairs of views."""
    values = {name: [terms.compute_term(name) for terms in pair_terms] for name in names}
    if len(pair_terms) == 1:
        return {name: values[name][0] for name in names}
    return {name: torch.stack(values[name]).mean() for name in names}
