"""The reference implementation of the loss: the paper's equations, without any optimization."""

import torch


def compute_correlations(x, y):
    """Compute the Pearson correlation of each row of `x` with each row of `y`."""
    x = x - x.mean(1, keepdim=True)
    y = y - y.mean(1, keepdim=True)
    return (x / x.norm(dim=1, keepdim=True)) @ (y / y.norm(dim=1, keepdim=True)).T


def sum_off_diagonal_squares(matrix):
    return matrix.square().sum() - matrix.diagonal().square().sum()


def compute_auto_correlation(x, y):
    """Compute Eq. 9 or Eq. 15."""
    return sum(sum_off_diagonal_squares(compute_correlations(view, view)) for view in (x, y))


def compute_cross_correlation(x, y, eta):
    """Compute Eq. 13 or Eq. 19."""
    matrix = compute_correlations(x, y)
    return (1 - matrix.diagonal()).square().sum() + eta * sum_off_diagonal_squares(matrix)


def compute_kernel_matrix(x, kernel, gamma):
    x = x / x.norm(dim=1, keepdim=True)
    gram = x @ x.T
    if kernel == "linear":
        return gram
    distances = 2 - 2 * gram
    return (-gamma * distances).exp() if kernel == "rbf" else (1 + gamma * distances).rsqrt()


def create_centering_matrix(x):
    return torch.eye(len(x), dtype=x.dtype, device=x.device) - 1 / len(x)


def compute_hsic(x, y, kernel, gamma):
    """Compute Eq. 4."""
    centering = create_centering_matrix(x)
    x_kernel = compute_kernel_matrix(x, kernel, gamma)
    y_kernel = compute_kernel_matrix(y, kernel, gamma)
    return (x_kernel @ centering @ y_kernel @ centering).trace() / (len(x) - 1) ** 2


def compute_mean_permuted_hsic(x, y, kernel, gamma):
    """Compute the mean of Eq. 4 over all permutations of the rows of `y`."""
    centering = create_centering_matrix(x)
    x_trace = (centering @ compute_kernel_matrix(x, kernel, gamma) @ centering).trace()
    y_trace = (centering @ compute_kernel_matrix(y, kernel, gamma) @ centering).trace()
    return x_trace * y_trace / (len(x) - 1) ** 3


def terms(z_a, z_b, eta=0.05, kernel="rbf", gamma=0.5, order=None):
    """Compute the eight terms. `order` is the permutation of Eq. 24, or None for their mean."""

    def hsic(x, y):
        return compute_hsic(x, y, kernel, gamma)

    f_a = z_a.T
    f_b = z_b.T
    if order is None:
        permuted_hsic = compute_mean_permuted_hsic(f_a, f_b, kernel, gamma)
    else:
        permuted_hsic = hsic(f_a, f_b[order])
    return {
        "acs": compute_auto_correlation(z_a, z_b),
        "ccs": compute_cross_correlation(z_a, z_b, eta),
        "acf": compute_auto_correlation(f_a, f_b),
        "ccf": compute_cross_correlation(f_a, f_b, eta),
        "ads": -hsic(z_a, z_a) - hsic(z_b, z_b),
        "cds": -hsic(z_a, z_b),
        "adf": -hsic(f_a, f_a) - hsic(f_b, f_b),
        "cdf": -hsic(f_a, f_b) + permuted_hsic,
    }


def loss(z_a, z_b, weights, **options):
    """Compute Eq. 25."""
    return sum(weights[name] * value for name, value in terms(z_a, z_b, **options).items())


def auto_loss(z_a, z_b, kernel="rbf", gamma=1.0, eta=0.05):
    """Compute the preset `auto` as docs/loss.md defines it."""

    def average_off_diagonal(matrix):
        return sum_off_diagonal_squares(matrix) / (len(matrix) * (len(matrix) - 1))

    def compute_correlation_terms(x, y, auto_weight, cross_weight):
        auto = sum(average_off_diagonal(compute_correlations(view, view)) for view in (x, y))
        matrix = compute_correlations(x, y)
        cross = (1 - matrix.diagonal()).square().mean() + eta * average_off_diagonal(matrix)
        return auto_weight * auto + cross_weight * cross

    def compute_debiased_hsic(x, y):
        return compute_hsic(x, y, kernel, gamma) - compute_mean_permuted_hsic(x, y, kernel, gamma)

    x = z_a - z_a.mean(1, keepdim=True)
    y = z_b - z_b.mean(1, keepdim=True)
    cross_hsic = compute_debiased_hsic(x, y).clamp(min=0)
    self_hsic = (compute_debiased_hsic(x, x) + compute_debiased_hsic(y, y)) / 2
    narrow_kernels = [compute_kernel_matrix(view, kernel, 3 * gamma) for view in (x, y)]
    crowding = sum(map(average_off_diagonal, narrow_kernels)) / 2
    return (
        compute_correlation_terms(z_a, z_b, auto_weight=8, cross_weight=2)
        + compute_correlation_terms(z_a.T, z_b.T, auto_weight=16, cross_weight=5)
        - 3.5 * (1 + cross_hsic / 0.005).log()
        + 1.75 * (1 + self_hsic / 0.005).log()
        + 0.35 * (crowding + 1e-10).log()
    )
