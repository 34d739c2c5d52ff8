from pathlib import Path

import timm
from safetensors.torch import load_file
from torch import nn


class SmallCNN(nn.Sequential):
    """Four 3x3 convolutions with BatchNorm, then average pooling to `grid` x `grid` cells."""

    def __init__(self, in_chans: int = 3, width: int = 16, grid: int = 1) -> None:
        layers: list[nn.Module] = []
        for channels, stride in ((width, 2), (2 * width, 2), (4 * width, 1), (16 * width, 2)):
            convolution = nn.Conv2d(in_chans, channels, 3, stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
            in_chans = channels
        super().__init__(*layers, nn.AdaptiveAvgPool2d(grid), nn.Flatten())
        self.num_features = in_chans * grid**2


model = SmallCNN(**{"width": 1, "in_chans": 3})
model.load_state_dict(load_file(str(Path(__file__).with_name("model.safetensors"))))
model.eval()
transform = timm.data.create_transform(
    input_size=[3, 16, 16],
    interpolation="bicubic",
    crop_pct=1.0,
    mean=[0.485, 0.456, 0.406],
    std=[0.229, 0.224, 0.225],
)
# embedding = model(transform(picture.convert('RGB'))[None])
