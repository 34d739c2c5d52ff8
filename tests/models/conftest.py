import pytest
import torch


@pytest.fixture
def ieee_convolutions():
    """Set cuDNN's per-operator precision, after which torch's `allow_tf32` getter raises."""
    convolutions = torch.backends.cudnn.conv
    previous_precision = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    yield
    convolutions.fp32_precision = previous_precision
