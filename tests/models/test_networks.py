"""The built-in networks."""

import copy

import pytest
import torch
from torch.nn.functional import adaptive_avg_pool2d

from cdssl_plugin.models.backbones import build_backbone
from cdssl_plugin.models.data_init import whiten_on_first_batch
from cdssl_plugin.models.networks import NETWORKS, FastCNN


@pytest.mark.parametrize("name", [*NETWORKS, "test_resnet"])
def test_deep_copy_is_independent_of_the_original(name):
    student = build_backbone(name).eval()
    teacher = copy.deepcopy(student)
    images = torch.rand(2, 3, 28, 28)
    expected = student(images)
    for parameter in student.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(teacher(images), expected)


def test_deep_copy_whitens_its_own_stem():
    student = FastCNN(width=2)
    whiten_on_first_batch(student)
    teacher = copy.deepcopy(student)
    images = torch.rand(8, 3, 16, 16)
    teacher(images)
    assert not student.stem.weight.any()
    student(images)
    assert student.stem.weight.any()
    torch.testing.assert_close(teacher.stem.weight, student.stem.weight)


@pytest.mark.parametrize("shape", [(1, 2), (4, 7), (8, 9)])
def test_fast_cnn_cells_equal_adaptive_pooling(shape):
    maps = torch.rand(2, 3, *shape)
    expected = adaptive_avg_pool2d(maps, 3).flatten(1)
    torch.testing.assert_close(FastCNN(width=1)._pool_cells(maps), expected)


def test_fast_cnn_creates_tensors_only_on_the_input_device():
    devices = set()

    class RecordDevices(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                devices.add(result.device.type)
            return result

    network = FastCNN(width=1).to("meta")
    images = torch.empty(2, 3, 16, 16, device="meta")
    with RecordDevices():
        network.forward_pooled(images)
        network(images)
    assert devices == {"meta"}
