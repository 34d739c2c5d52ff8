"""Small networks for CPU training.

Each class depends on torch alone and on no module-level name, because exports copy its source.
"""

import torch
from torch import Tensor, nn


class SmallCNN(nn.Sequential):
    """Four 3x3 convolutions with BatchNorm, then average pooling to `grid` x `grid` cells."""

    def __init__(self, in_chans: int = 3, width: int = 16, grid: int = 1) -> None:
        layers: list[nn.Module] = []
        for out_channels, stride in ((width, 2), (2 * width, 2), (4 * width, 1), (16 * width, 2)):
            convolution = nn.Conv2d(in_chans, out_channels, 3, stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
            in_chans = out_channels
        super().__init__(*layers, nn.AdaptiveAvgPool2d(grid), nn.Flatten())
        self.num_features = in_chans * grid**2


class MnistCNN(nn.Sequential):
    """The paper's "simple CNN": two stride-2 convolutions and a linear layer to 512 features."""

    def __init__(self, in_chans: int = 3, img_size: int = 28) -> None:
        layers: list[nn.Module] = []
        for out_channels in (16, 32):
            convolution = nn.Conv2d(in_chans, out_channels, 3, stride=2, padding=1)
            layers += [convolution, nn.ReLU(inplace=True)]
            in_chans = out_channels
            img_size = (img_size + 1) // 2
        super().__init__(*layers, nn.Flatten(), nn.Linear(in_chans * img_size**2, 512))
        self.num_features = 512


class FastCNN(nn.Module):
    """A frozen whitening stem followed by four convolutional blocks.

    Training uses `forward_pooled`, the global average of the last block. `forward` appends the
    earlier blocks, the first two pooled to 3 x 3 cells to keep spatial layout, and subtracts the
    mean embedding of the training images.
    """

    # At this scale the earlier blocks inform a standardized probe, but barely affect cosines.
    EARLY_FEATURE_SCALE = 0.15

    centre: Tensor  # the mean embedding; checkpoints and exports store this key

    def __init__(self, in_chans: int = 3, width: int = 64) -> None:
        super().__init__()
        in_channels = 32
        self.stem = nn.Conv2d(in_chans, in_channels, 4, stride=2, padding=1).requires_grad_(False)
        self.blocks = nn.ModuleList()
        for out_channels, kernel_size, downsample in (
            (width, 3, True),
            (2 * width, 3, True),
            (4 * width, 3, False),
            (8 * width, 1, False),
        ):
            block = nn.Sequential(
                nn.Conv2d(
                    in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False
                ),
                nn.MaxPool2d(2, ceil_mode=True) if downsample else nn.Identity(),
                nn.BatchNorm2d(out_channels),
                nn.ReLU(inplace=True),
            )
            self.blocks.append(block)
            in_channels = out_channels
        self.num_pooled = in_channels
        self.num_features = (8 + 4 + 9 * (2 + 1)) * width
        self.register_buffer("centre", torch.zeros(self.num_features))

    def _compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images).relu_()]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        return maps[1:]

    @staticmethod
    def _compute_pooling_weights(length: int, device: torch.device) -> Tensor:
        """Return the (length, 3) matrix of adaptive average pooling along one axis."""
        positions = torch.arange(length, device=device)[:, None]
        cells = torch.arange(3, device=device)
        starts = cells * length // 3
        ends = ((cells + 1) * length + 2) // 3
        return ((positions >= starts) & (positions < ends)).float() / (ends - starts)

    def _pool_cells(self, maps: Tensor) -> Tensor:
        """Average-pool to 3 x 3 by matrix products, since MPS supports only divisible sizes."""
        row_weights = self._compute_pooling_weights(maps.shape[2], maps.device).to(maps.dtype)
        column_weights = self._compute_pooling_weights(maps.shape[3], maps.device).to(maps.dtype)
        return torch.einsum("nchw,hi,wj->ncij", maps, row_weights, column_weights).flatten(1)

    def forward_pooled(self, images: Tensor) -> Tensor:
        """Map images of shape (n, in_chans, height, width) to (n, num_pooled)."""
        return self._compute_feature_maps(images)[-1].mean(dim=(2, 3))

    def forward(self, images: Tensor) -> Tensor:
        """Map images of shape (n, in_chans, height, width) to (n, num_features)."""
        first, second, third, last = self._compute_feature_maps(images)
        early_features = torch.cat(
            [third.mean(dim=(2, 3)), self._pool_cells(second), self._pool_cells(first)], dim=1
        )
        features = [last.mean(dim=(2, 3)), self.EARLY_FEATURE_SCALE * early_features]
        return torch.cat(features, dim=1) - self.centre


NETWORKS: dict[str, type[nn.Module]] = {
    "small_cnn": SmallCNN,
    "mnist_cnn": MnistCNN,
    "fast_cnn": FastCNN,
}
