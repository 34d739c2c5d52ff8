"""Image fingerprints: small grayscale thumbnails, and how much two of them differ."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FINGERPRINT_SIZE = 16
NO_FINGERPRINTS = torch.zeros(0, FINGERPRINT_SIZE, FINGERPRINT_SIZE, dtype=torch.uint8)

# Standard deviations and shifts are in thumbnail pixels.
_DOWNSAMPLING_SIGMA = 0.65
_INTERPOLATION_SIGMA = 0.65
_MAX_SHIFT = 3.0
_SHIFT_STEP = 0.5
_MARGIN = 0.9
_ALIGNED_SIZE = 14
_MAX_FREQUENCY = 6.5  # cycles per image
_MIN_CORRELATION_PEAK = 0.55
_MIN_SUBSAMPLED_EDGE = 256
_MAX_FLAT_FRACTION = 0.3
_ODD_PART_FREQUENCY = 1.5
_ODD_PART_WEIGHT = 0.25
# These chunks fit the CPU cache.
_CHUNK_SIZE = 512
_VALUES_PER_CHUNK = 2**17


def _compute_gaussian_weights(positions: Tensor, length: int, sigma: float) -> Tensor:
    """Return the (..., length) weights that sample a row of `length` pixels at `positions`."""
    distances = (positions[..., None] - torch.arange(length)) / sigma
    # The clamp avoids denormal weights, which slow down matrix products.
    return (-0.5 * distances.square()).clamp(min=-30).softmax(dim=-1)


@lru_cache(maxsize=1024)
def _get_downsampling_matrix(length: int, channels: int = 1) -> Tensor:
    """Return the (16, length * channels) matrix that resizes one axis and sums its channels."""
    scale = length / FINGERPRINT_SIZE
    centers = (torch.arange(FINGERPRINT_SIZE) + 0.5) * scale - 0.5
    weights = _compute_gaussian_weights(centers, length, _DOWNSAMPLING_SIGMA * scale)
    return weights.repeat_interleave(channels, dim=1)


def _fill_non_finite(pixels: np.ndarray) -> np.ndarray:
    """Replace NaN and infinite values with the mean of the others."""
    is_finite = np.isfinite(pixels)
    if is_finite.all():
        return pixels
    mean = pixels[is_finite].mean(dtype=np.float64) if is_finite.any() else 0
    return np.where(is_finite, pixels, mean)


def _downsample(images: Sequence[np.ndarray]) -> Tensor:
    """Resize HWC `images` of one shape to (n, 16, 16) float32 thumbnails."""
    step = max(1, min(images[0].shape[:2]) // _MIN_SUBSAMPLED_EDGE)
    if step > 1:
        images = [pixels[step // 2 :: step, step // 2 :: step] for pixels in images]
    images = [_fill_non_finite(pixels) if pixels.dtype.kind == "f" else pixels for pixels in images]
    batch = torch.from_numpy(np.stack(images).astype(np.float32, copy=False))
    _, height, width, channels = batch.shape
    columns = batch.flatten(2) @ _get_downsampling_matrix(width, channels).T
    return _get_downsampling_matrix(height) @ columns


def compute_fingerprints(images: Sequence[np.ndarray]) -> Tensor:
    """Compute the fingerprint of each image.

    Args:
        images: Arrays of shape (height, width, channels), of any size, dtype and value scale.

    Returns:
        A uint8 tensor of shape (n, 16, 16). Each thumbnail is stretched to [0, 255], and that
        of a constant image is zero.
    """
    indices_by_shape = defaultdict(list)
    for index, pixels in enumerate(images):
        indices_by_shape[pixels.shape].append(index)
    thumbnails = torch.empty(len(images), FINGERPRINT_SIZE, FINGERPRINT_SIZE)
    for shape, indices in indices_by_shape.items():
        chunk_size = max(1, _VALUES_PER_CHUNK // math.prod(shape))
        for start in range(0, len(indices), chunk_size):
            chunk = indices[start : start + chunk_size]
            thumbnails[chunk] = _downsample([images[index] for index in chunk])
    minimum = thumbnails.amin(dim=(1, 2), keepdim=True)
    span = thumbnails.amax(dim=(1, 2), keepdim=True) - minimum
    # Stretching a constant image would amplify rounding errors into a pattern.
    scale = torch.where(span > 1e-4 * minimum.abs(), 255 / span, 0)
    return ((thumbnails - minimum) * scale).round().to(torch.uint8)


def is_textured(fingerprints: Tensor) -> Tensor:
    """Return the (n,) mask of images with detail in most of their area, unlike a digit."""
    flat_fractions = [
        (chunk.short().diff(dim=2).abs() <= 1).float().mean(dim=(1, 2))
        for chunk in fingerprints.split(_CHUNK_SIZE)
    ]
    return torch.cat(flat_fractions) < _MAX_FLAT_FRACTION


@cache
def _get_frequencies() -> Tensor:
    """Return the (f, 2) spatial frequencies of one half-plane, up to `_MAX_FREQUENCY`."""
    limit = math.floor(_MAX_FREQUENCY)
    axis = torch.arange(-limit, limit + 1.0)
    frequencies = torch.cartesian_prod(axis, axis)
    half_plane = frequencies[len(frequencies) // 2 + 1 :]
    return half_plane[half_plane.norm(dim=1) <= _MAX_FREQUENCY]


def _compute_waves(positions: Tensor) -> Tensor:
    """Return the (p, f, 2) cosine and sine of each frequency at (p, 2) pixel `positions`."""
    phases = 2 * math.pi / FINGERPRINT_SIZE * positions @ _get_frequencies().T
    return torch.stack([phases.cos(), phases.sin()], dim=2)


@cache
def _get_fourier_basis() -> Tensor:
    """Return the (256, 2 f) matrix that subtracts the mean, windows, transforms and whitens."""
    centers = torch.arange(FINGERPRINT_SIZE) + 0.5
    sine_window = torch.sin(math.pi * centers / FINGERPRINT_SIZE)
    window = torch.outer(sine_window, sine_window).view(-1, 1)
    gain = _get_frequencies().norm(dim=1, keepdim=True) ** 2
    basis = window * (_compute_waves(torch.cartesian_prod(centers, centers)) * gain).flatten(1)
    return basis - window * basis.sum(dim=0) / window.sum()


@cache
def _get_shift_basis() -> tuple[Tensor, Tensor]:
    """Return the (s, 2) shifts to try, and the (2 f, s) inverse Fourier transform at them."""
    axis = torch.arange(-_MAX_SHIFT, _MAX_SHIFT + _SHIFT_STEP, _SHIFT_STEP)
    shifts = torch.cartesian_prod(axis, axis)
    return shifts, _compute_waves(shifts).flatten(1).T.contiguous()


def _compute_spectra(fingerprints: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (n, f) complex spectra and their magnitudes."""
    coefficients = fingerprints.flatten(1).float() @ _get_fourier_basis()
    spectra = torch.view_as_complex(coefficients.unflatten(1, (-1, 2)))
    return spectra, (spectra.real.square() + spectra.imag.square()).sqrt()


def compute_descriptors(fingerprints: Tensor) -> Tensor:
    """Compute (n, d) unit vectors whose dot product is high for shifted copies of an image.

    They are mostly Fourier magnitudes, which a shift does not change, less their mean over all
    images. A rotation by 180 degrees does not change those either, so the sine coefficients of
    the lowest frequencies, which it negates, are appended.
    """
    is_low_frequency = _get_frequencies().norm(dim=1) <= _ODD_PART_FREQUENCY
    magnitude_chunks = []
    odd_chunks = []
    for chunk in fingerprints.split(_CHUNK_SIZE):
        spectra, magnitudes = _compute_spectra(chunk)
        magnitude_chunks.append(F.normalize(magnitudes.sqrt()))
        odd_chunks.append(_ODD_PART_WEIGHT * F.normalize(spectra.imag[:, is_low_frequency]))
    mean = sum(chunk.sum(dim=0) for chunk in magnitude_chunks) / len(fingerprints)
    descriptors = [
        F.normalize(torch.cat([F.normalize(magnitudes - mean), odd_part], dim=1))
        for magnitudes, odd_part in zip(magnitude_chunks, odd_chunks, strict=True)
    ]
    return torch.cat(descriptors)


def _estimate_shifts(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (n, 2) shifts from `first` to `second`, and the (n,) correlation peaks."""
    first_spectra, first_magnitudes = _compute_spectra(first)
    second_spectra, second_magnitudes = _compute_spectra(second)
    # This is halfway between cross-correlation and phase correlation, and peaks at 1.
    norms = first_magnitudes.sum(dim=1, keepdim=True) * second_magnitudes.sum(dim=1, keepdim=True)
    weights = (first_magnitudes * second_magnitudes * norms).clamp(min=1e-12).rsqrt()
    cross_power = torch.view_as_real(second_spectra * first_spectra.conj() * weights)
    shifts, inverse_basis = _get_shift_basis()
    correlations = cross_power.flatten(1) @ inverse_basis
    best = torch.from_numpy(correlations.numpy().argmax(axis=1))
    return shifts[best], correlations.gather(1, best[:, None])[:, 0]


def _sample_overlap(fingerprints: Tensor, shifts: Tensor) -> Tensor:
    """Resample, moved by half of `shifts`, the region that both images of a pair show."""
    radius = (FINGERPRINT_SIZE - 1 - shifts.abs()) / 2 - _MARGIN
    center = (FINGERPRINT_SIZE - 1 + shifts) / 2
    positions = center[..., None] + radius[..., None] * torch.linspace(-1, 1, _ALIGNED_SIZE)
    weights = _compute_gaussian_weights(positions, FINGERPRINT_SIZE, _INTERPOLATION_SIGMA)
    overlap = weights[:, 0] @ fingerprints.float() @ weights[:, 1].mT
    return F.layer_norm(overlap, overlap.shape[1:])


def _refine_shifts(first: Tensor, second: Tensor, shifts: Tensor) -> Tensor:
    """Improve `shifts` by one Lucas-Kanade step."""
    first = _sample_overlap(first, -shifts)
    second = _sample_overlap(second, shifts)
    mean = (first + second) / 2
    vertical = mean[:, 2:, 1:-1] - mean[:, :-2, 1:-1]
    horizontal = mean[:, 1:-1, 2:] - mean[:, 1:-1, :-2]
    gradients = torch.stack([vertical, horizontal], dim=1).flatten(2) / 2
    residuals = (first - second)[:, 1:-1, 1:-1].flatten(1)
    hessians = gradients @ gradients.mT + 1e-2 * torch.eye(2)
    steps = torch.linalg.solve(hessians, gradients @ residuals[..., None])[..., 0]
    return shifts + steps.clamp(-_SHIFT_STEP, _SHIFT_STEP)


def _compute_laplacian(images: Tensor) -> Tensor:
    """Return the flattened discrete Laplacian of the interior of (n, h, w) `images`."""
    return (images[:, :, 1:-1].diff(n=2, dim=1) + images[:, 1:-1].diff(n=2, dim=2)).flatten(1)


def _compute_aligned_distances(first: Tensor, second: Tensor) -> Tensor:
    """Return the distance of each of the (n, 16, 16) fingerprints `first` to that in `second`."""
    shifts, peaks = _estimate_shifts(first, second)
    distances = torch.ones(len(first))
    is_plausible = peaks >= _MIN_CORRELATION_PEAK
    first = first[is_plausible]
    second = second[is_plausible]
    shifts = _refine_shifts(first, second, shifts[is_plausible])
    first_detail = _compute_laplacian(_sample_overlap(first, -shifts))
    second_detail = _compute_laplacian(_sample_overlap(second, shifts))
    distances[is_plausible] = 1 - F.cosine_similarity(first_detail, second_detail)
    return distances


def compute_distances(fingerprints: Tensor, pairs: Tensor) -> Tensor:
    """Measure how much the detail of two images differs after they have been aligned.

    Args:
        fingerprints: A uint8 tensor of shape (n, 16, 16).
        pairs: Indices into `fingerprints`, of shape (p, 2).

    Returns:
        For each pair, the cosine distance of the Laplacians: about 0 for copies, and about 1
        for unrelated images.
    """
    distances = [
        _compute_aligned_distances(fingerprints[chunk[:, 0]], fingerprints[chunk[:, 1]])
        for chunk in pairs.split(_CHUNK_SIZE)
    ]
    return torch.cat(distances)
