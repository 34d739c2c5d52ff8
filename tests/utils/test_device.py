import pytest
import torch
from torch import nn

from cdssl_plugin.models.encoder import get_inference_batch_size
from cdssl_plugin.utils.device import (
    resolve_device,
    resolve_memory_format,
    set_cudnn_flags,
    use_onednn_linear,
)


def test_evaluation_uses_large_batches_on_the_first_listed_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert resolve_device("auto", [2, 3]) == torch.device("cuda:2")
    assert get_inference_batch_size(224, torch.device("cuda")) > 128


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 5, 8), (2, 3, 5, 8), (0, 8)])
@pytest.mark.parametrize("bias", [True, False])
def test_onednn_linear_equals_torch_linear(shape, bias, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD", "avx512_f": 1})
    layer = nn.Linear(8, 3, bias)
    inputs = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    with torch.no_grad(), use_onednn_linear(torch.device("cpu")) as mode:
        outputs = layer(inputs)
    assert mode is not None
    torch.testing.assert_close(outputs, layer(inputs))


def test_mps_never_uses_channels_last():
    assert resolve_memory_format(torch.device("mps")) == torch.contiguous_format


def test_cudnn_flags_are_restored_after_fp32_precision_was_set():
    cudnn = torch.backends.cudnn
    with set_cudnn_flags(allow_tf32=True):
        cudnn.conv.fp32_precision = "ieee"
        with set_cudnn_flags(allow_tf32=True, benchmark=True):
            assert cudnn.allow_tf32
            assert cudnn.benchmark
        assert cudnn.conv.fp32_precision == "ieee"
        assert not cudnn.benchmark
    assert cudnn.allow_tf32
