"""A full-batch solver for multinomial logistic regression, in float32 on any device.

scikit-learn's solvers run on the CPU and, like `torch.optim.LBFGS`, take no preconditioner, so
they need hundreds of passes over correlated features where this solver needs about ten.
"""

import torch
from torch import Tensor

_COVARIANCE_ROWS_PER_FEATURE = 3
_MIN_COVARIANCE_ROWS = 8192
_MIN_RELATIVE_RIDGE = 1e-6
_MAX_LINE_SEARCH_STEPS = 8
_LINE_SEARCH_TOLERANCE = 0.2
_RELATIVE_TOLERANCE = 1e-3


def _dot(first: Tensor, second: Tensor) -> float:
    return torch.dot(first.flatten(), second.flatten()).item()


class LogisticRegression:
    """Minimizes the summed cross-entropy plus `weight_decay` / 2 times the squared weight norm.

    The method is nonlinear conjugate gradients, preconditioned by the feature covariance. With
    fewer rows than features it works in the dual, where the weight is a combination of the rows
    and the (n, n) Gram matrix replaces the covariance. Logits are stored as (classes, n), which
    vectorizes the softmax for few classes.

    Args:
        features: Shape (n, d), including a nonzero constant column that provides the bias.
        labels: Class indices of shape (n,).
        num_classes: The number of classes.
        covariance: The attribute `covariance` of a solver for similar rows, to be reused.
    """

    def __init__(
        self, features: Tensor, labels: Tensor, num_classes: int, covariance: Tensor | None = None
    ) -> None:
        row_count, feature_count = features.shape
        self.features = features
        self.labels = labels.to(features.device)[None]
        self.is_dual = row_count <= feature_count
        self.covariance = covariance
        if self.is_dual:
            self.gram = features @ features.T
        else:
            self.covariance = self._estimate_covariance() if covariance is None else covariance
            self.gram = row_count * self.covariance
        self.coefficients = features.new_zeros(num_classes, len(self.gram))
        self.logits = features.new_zeros(num_classes, row_count)

    def get_weight(self) -> Tensor:
        """Return the weight, of shape (classes, d)."""
        return self.coefficients @ self.features if self.is_dual else self.coefficients

    def set_weight(self, weight: Tensor) -> None:
        """Start the next `fit` from `weight`, of shape (classes, d)."""
        self.logits = weight @ self.features.T
        self.coefficients = weight
        if self.is_dual:
            factor, ridge = self._factorize(0)
            self.coefficients = self._solve(factor, self.logits)
            self.logits -= ridge * self.coefficients

    def fit(self, weight_decay: float, max_iterations: int) -> None:
        """Continue from the current weight, for at most `max_iterations` passes over the rows."""
        probabilities = self.logits.softmax(dim=0)
        mean_curvature = (probabilities * (1 - probabilities)).mean().item()
        factor, ridge = self._factorize(weight_decay / max(mean_curvature, 1e-12))
        direction = torch.zeros_like(self.coefficients)
        logit_direction = torch.zeros_like(self.logits)
        previous_gradient = None
        previous_norm = 0.0
        total_decrease = 0.0
        for _ in range(max_iterations):
            residuals = self._subtract_targets(probabilities)
            gradient = residuals if self.is_dual else residuals @ self.features
            gradient = gradient.add(self.coefficients, alpha=weight_decay)
            update = self._solve(factor, gradient)
            if self.is_dual:  # update @ (gram + ridge * I) == gradient
                logit_update = gradient.sub(update, alpha=ridge)
            else:
                logit_update = update @ self.features.T

            # Inner products of dual coefficients go through the Gram matrix, as logits do.
            metric_update = logit_update if self.is_dual else update
            norm = _dot(metric_update, gradient)
            if not norm > 0:
                break
            momentum = 0.0
            if previous_gradient is not None:  # Polak-Ribiere, with restarts
                momentum = max(0, (norm - _dot(metric_update, previous_gradient)) / previous_norm)
            direction.mul_(momentum).sub_(update)
            logit_direction.mul_(momentum).sub_(logit_update)
            previous_gradient = gradient
            previous_norm = norm

            step, probabilities = self._search_line(
                direction, logit_direction, probabilities, weight_decay
            )
            self.coefficients = self.coefficients.add(direction, alpha=step)
            self.logits.add_(logit_direction, alpha=step)
            decrease = step * norm / 2
            total_decrease += decrease
            if step > 0 and decrease < _RELATIVE_TOLERANCE * total_decrease:
                break

    def _estimate_covariance(self) -> Tensor:
        row_count, feature_count = self.features.shape
        max_rows = max(_MIN_COVARIANCE_ROWS, _COVARIANCE_ROWS_PER_FEATURE * feature_count)
        order = torch.randperm(row_count, generator=torch.Generator().manual_seed(0))
        rows = self.features[order[:max_rows]]
        return rows.T @ rows / len(rows)

    def _subtract_targets(self, probabilities: Tensor) -> Tensor:
        return probabilities.scatter(0, self.labels, probabilities.gather(0, self.labels) - 1)

    def _factorize(self, ridge: float) -> tuple[Tensor, float]:
        """Return the Cholesky factor of gram + ridge * I, and the ridge as float32 allowed it."""
        trace = self.gram.diagonal().sum().item()
        ridge = min(max(ridge, _MIN_RELATIVE_RIDGE * trace), trace)
        while True:
            matrix = self.gram.clone()
            matrix.diagonal().add_(ridge)
            factor, status = torch.linalg.cholesky_ex(matrix, check_errors=not ridge < trace)
            if status.item() == 0:
                return factor, ridge
            ridge *= 10

    @staticmethod
    def _solve(factor: Tensor, rows: Tensor) -> Tensor:
        """Multiply `rows` by the inverse of factor @ factor.T. MPS has no `cholesky_solve`."""
        columns = torch.linalg.solve_triangular(factor, rows.T, upper=False)
        return torch.linalg.solve_triangular(factor.T, columns, upper=True).T.contiguous()

    def _search_line(
        self, direction: Tensor, logit_direction: Tensor, probabilities: Tensor, weight_decay: float
    ) -> tuple[float, Tensor]:
        """Return the best step along `direction`, and the class probabilities after it.

        The logits are linear in the step, so this bracketed Newton search never reads the features.
        """
        metric_direction = logit_direction if self.is_dual else direction
        penalty_slope = weight_decay * _dot(metric_direction, self.coefficients)
        penalty_curvature = weight_decay * max(_dot(metric_direction, direction), 1e-30)
        # Relative to the true class, confident rows add no rounding error to the slope.
        margins = logit_direction - logit_direction.gather(0, self.labels)
        step = 0.0
        lower = 0.0
        upper = float("inf")
        initial_slope = None
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            weighted = probabilities * margins
            means = weighted.sum(dim=0)
            slope = means.sum().item() + penalty_slope + step * penalty_curvature
            if initial_slope is None:
                initial_slope = slope
            if initial_slope >= 0 or abs(slope) <= -_LINE_SEARCH_TOLERANCE * initial_slope:
                return step, probabilities
            if slope < 0:
                lower = step
            else:
                upper = step
            curvature = max(_dot(weighted, margins) - _dot(means, means), 0) + penalty_curvature
            step -= slope / curvature
            if not lower < step < upper:
                step = (lower + upper) / 2
            probabilities = self.logits.add(logit_direction, alpha=step).softmax(dim=0)
        return lower, self.logits.add(logit_direction, alpha=lower).softmax(dim=0)
