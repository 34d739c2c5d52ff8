"""The conditions for capturing a step as a CUDA graph, checked without a GPU."""

import pytest
import torch
from timm.optim import _helpers as timm_helpers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cdssl_plugin.augmentations.multi_view import Batch
from cdssl_plugin.data.batches import BatchDataset
from cdssl_plugin.methods import METHODS
from cdssl_plugin.training.module import PretrainingModule
from cdssl_plugin.training.step import TrainingStep
from tests.helpers import resolve_test_run, write_image_folder
from tests.reference.graph_replay import RecordedGraph

BATCH_SIZE = 16
# The learning rate factor and the progress of each step. Every step is in another epoch.
SCHEDULE = ((0.2, 0.1), (1.0, 0.3), (0.6, 0.6), (0.3, 0.9))
CONFIGURATIONS = [
    *([f"method={method}"] for method in METHODS if method != "distillation"),
    ["backbone.name=fast_cnn", "backbone.kwargs.width=4", "augmentations.0.affine.degrees=9"],
    ["optimizer.name=adam", "method_kwargs.preset=cifar10", "gradient_clip_val=1"],
    ["optimizer.name=sgd", "augmentations.0.gaussian_blur.prob=0.5"],
    ["optimizer.name=lars", "optimizer.kwargs.clip_lr=true", "head=false"],
]


@pytest.fixture(autouse=True)
def _take_gpu_code_paths(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for module in (timm_helpers, torch.optim.Adam.__init__.__globals__):
        patch = monkeypatch.setitem if isinstance(module, dict) else monkeypatch.setattr
        patch(module, "_get_capturable_supported_devices", lambda **_: ["cpu", "meta"])


def create_step(spec, device="cpu", capturable=True):
    """Return a training step and the batches of `spec`."""
    encoder = spec.initial_encoder
    module = PretrainingModule(spec.config, encoder, BATCH_SIZE, spec.splits.num_classes)
    step = TrainingStep(
        spec.config, module, encoder, torch.device(device), "32-true", capturable=capturable
    )
    return step, BatchDataset(spec.splits.train, step.augmentation, BATCH_SIZE, 1, seed=0)


def run_eager_steps(spec, capturable=True):
    """Return the step after all of `SCHEDULE`, and a recording of each call."""
    step, batches = create_step(spec, capturable=capturable)
    torch.manual_seed(0)
    graphs = []
    for index, values in enumerate(SCHEDULE):
        step.set_schedule(*values)
        batch = batches.get_batch(index)
        with RecordedGraph() as graph:
            step([batch])
        graphs.append(graph)
    return step, graphs


def run_replayed_steps(spec):
    """Run the first step eagerly, record the second, and replay it for the others."""
    step, batches = create_step(spec)
    torch.manual_seed(0)
    step.set_schedule(*SCHEDULE[0])
    step([batches.get_batch(0)])
    step.set_schedule(*SCHEDULE[1])
    static_batch = batches.get_batch(1)
    with RecordedGraph() as graph:
        step([static_batch])
    for index in range(2, len(SCHEDULE)):
        step.set_schedule(*SCHEDULE[index])
        for static_tensor, tensor in zip(static_batch, batches.get_batch(index), strict=True):
            static_tensor.copy_(tensor)
        graph.replay()
    return step


def assert_capturable(spec):
    eager_step, graphs = run_eager_steps(spec)
    assert not graphs[1].find_host_dependent_operations()
    assert graphs[1].get_signature() == graphs[2].get_signature()
    replayed_step = run_replayed_steps(spec)
    torch.testing.assert_close(
        replayed_step.module.state_dict(), eager_step.module.state_dict(), rtol=0, atol=0
    )
    assert replayed_step.metric_sums.pop_means() == eager_step.metric_sums.pop_means()


@pytest.mark.parametrize("arguments", CONFIGURATIONS, ids=" ".join)
def test_steps_dispatch_the_same_operations_and_replay_equals_eager(arguments, image_directory):
    assert_capturable(resolve_test_run(image_directory, *arguments))


@pytest.mark.parametrize(("attribute", "index"), [("lr_factor", 0), ("progress", 1)])
def test_python_float_in_the_step_is_detected(attribute, index, image_directory, monkeypatch):
    set_schedule = TrainingStep.set_schedule

    def set_schedule_with_float(self, *values):
        set_schedule(self, *values)
        setattr(self, attribute, values[index])

    monkeypatch.setattr(TrainingStep, "set_schedule", set_schedule_with_float)
    spec = resolve_test_run(image_directory, "method=byol")
    with pytest.raises(AssertionError):
        assert_capturable(spec)
    replayed_state = run_replayed_steps(spec).module.state_dict()
    eager_state = run_eager_steps(spec)[0].module.state_dict()
    key = "method.teacher.0.weight"
    assert not torch.equal(replayed_state[key], eager_state[key])


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "lars", "muon"])
def test_tensor_learning_rates_give_the_weights_of_float_ones(optimizer, image_directory):
    spec = resolve_test_run(image_directory, f"optimizer.name={optimizer}", "optimizer.lr=1e-4")
    weights = [
        run_eager_steps(spec, capturable)[0].module.backbone[0].weight for capturable in (1, 0)
    ]
    initial_weight = spec.initial_encoder.backbone[0].weight
    assert (weights[0] - weights[1]).norm() < 0.02 * (weights[1] - initial_weight).norm()


@pytest.mark.parametrize("capturable", [True, False])
@pytest.mark.parametrize("failure", ["input", "gradient"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_non_finite_step_changes_no_weight_or_buffer(
    capturable, failure, optimizer, image_directory
):
    spec = resolve_test_run(image_directory, f"optimizer.name={optimizer}")
    step, batches = create_step(spec, capturable=capturable)
    step.set_schedule(1.0, 0.5)
    step([batches.get_batch(0)])
    expected = {key: value.clone() for key, value in step.module.state_dict().items()}
    batch = batches.get_batch(1)
    with step.module.backbone[0].weight.register_hook(lambda grad: grad * torch.inf) as hook:
        if failure == "input":
            hook.remove()
            batch = Batch(batch.pixels * torch.nan, batch.params)
        step([batch])
    for key, value in step.module.state_dict().items():
        assert key.endswith("num_batches_tracked") or torch.equal(value, expected[key]), key
    assert step.guard.consecutive_failures == 1

    step([batches.get_batch(2)])
    assert step.guard.consecutive_failures == 0
    assert all(value.isfinite().all() for value in step.module.state_dict().values())
    assert not torch.equal(step.module.backbone[0].weight, expected["backbone.0.weight"])
    assert step.metric_sums.pop_means()[1] == 2


class HostTransferCounter(TorchDispatchMode):
    """Counts the operations that bring a CPU tensor to the meta device."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))  # Reading a meta tensor back raises.
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_copy = operation.overloadpacket.__name__ in ("_to_copy", "copy_")
        has_host_input = any(t.device.type == "cpu" and (is_copy or t.ndim) for t in inputs)
        has_device_output = any(getattr(leaf, "is_meta", False) for leaf in tree_leaves(result))
        self.count += has_device_output and (has_host_input or "lift_fresh" in str(operation))
        return result


@pytest.mark.parametrize(
    ("size", "arguments"),
    [
        (32, ["optimizer.name=adam", "optimizer.kwargs.fused=false", "method=byol"]),
        (32, ["backbone.name=fast_cnn", "augmentations.0.affine.degrees=9"]),
        (120, ["augmentations.0.gaussian_blur.prob=0.5", "data.image_size=64"]),
    ],
)
def test_step_copies_only_its_batch_to_the_device(size, arguments):
    spec = resolve_test_run(write_image_folder("images", "ab", 12, size=(size, size)), *arguments)
    step, batches = create_step(spec, "meta")
    batch = batches.get_batch(0)
    with HostTransferCounter() as counter:
        step.set_schedule(1.0, 0.5)
        step([Batch(batch.pixels.to("meta"), batch.params.to("meta"))])
    assert counter.count == 2
