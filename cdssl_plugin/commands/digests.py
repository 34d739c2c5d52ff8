"""Digests of weights and of a custom module's structure, for the identity of a run."""

import copy
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.utils.seeding import fork_rng_with_seed

_LITERAL_TYPES = (int, float, complex, str, slice, torch.dtype, type(None), type(...))


def _hash_tensors(tensors: Iterable[Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        digest.update(tensor.detach().double().contiguous().numpy().tobytes())
    return digest.hexdigest()


def compute_weights_digest(encoder: Encoder) -> str:
    """Hash the values of the backbone's parameters and buffers."""
    return _hash_tensors(encoder.backbone.state_dict().values())


class _CallRecorder(TorchFunctionMode):
    """Records each torch call with its constant arguments and the origin of its tensors."""

    def __init__(self, named_tensors: Mapping[str, Tensor], *, hash_constants: bool) -> None:
        super().__init__()
        self.calls: list[str] = []
        self._hash_constants = hash_constants
        # Each tensor is retained, so that its id is not reused.
        self._names = {id(tensor): (name, tensor) for name, tensor in named_tensors.items()}

    def describe(self, value: object) -> object:
        """Return a form of `value` whose repr is equal in every process."""
        if isinstance(value, Tensor):
            if id(value) in self._names:
                return self._names[id(value)][0]
            return _hash_tensors([value]) if self._hash_constants else list(value.shape)
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        return value if isinstance(value, _LITERAL_TYPES) else type(value).__name__

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        arguments = self.describe([args, sorted(kwargs.items())])
        result = func(*args, **kwargs)
        outputs = result if isinstance(result, list | tuple) else [result]
        tensors = [output for output in outputs if isinstance(output, Tensor)]
        if tensors or result is None:  # Queries such as Tensor.size() compute nothing.
            self.calls.append(f"{func.__name__}{arguments}")
        for index, tensor in enumerate(tensors):
            self._names[id(tensor)] = (f"%{len(self.calls)}.{index}", tensor)
        return result


def _get_script_sources(backbone: nn.Module) -> list[str]:
    """Return the code of TorchScript submodules, whose calls no `TorchFunctionMode` sees."""
    sources = []
    for module in backbone.modules():
        if isinstance(module, torch.jit.ScriptModule):
            with suppress(AttributeError, RuntimeError):  # Containers have no forward method.
                sources.append(re.sub(r"___torch_mangle_\d+\.", "", module.code))
    return sources


def compute_structure_digest(encoder: Encoder) -> str:
    """Hash what the backbone computes, independently of its weights.

    The digest covers the parameters' shapes, which of them are frozen, and the torch calls of one
    forward pass in training mode and one in evaluation mode. It therefore changes with an
    activation, a stride or the code of `forward`, but not with a comment or the Python version.
    """
    backbone = copy.deepcopy(encoder.backbone)
    preprocessing = encoder.preprocessing
    parameters = dict(backbone.named_parameters())
    script_sources = _get_script_sources(backbone)
    description: list[object] = [
        [(name, list(value.shape), value.requires_grad) for name, value in parameters.items()],
        script_sources,
    ]
    python_rng_state = random.getstate()
    for training in (False, True):
        backbone.train(training)
        with fork_rng_with_seed(0), torch.no_grad():
            inputs = torch.rand(2, preprocessing.channels, preprocessing.size, preprocessing.size)
            named_tensors = {**parameters, **dict(backbone.named_buffers()), "%inputs": inputs}
            random.seed(0)
            try:
                with _CallRecorder(named_tensors, hash_constants=not script_sources) as recorder:
                    outputs = backbone(inputs)
            finally:
                random.setstate(python_rng_state)
        description += [recorder.calls, recorder.describe(outputs)]
    return xxhash.xxh3_64_hexdigest(repr(description).encode())
