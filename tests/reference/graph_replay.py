"""An emulation of CUDA graphs on a CPU: record the dispatched operations, and replay them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# These read a value back, have a shape that depends on values, or upload a Python value.
_HOST_DEPENDENT_OPERATIONS = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh")


def _get_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class RecordedGraph(TorchDispatchMode):
    """Records each operation with its tensors, which a replay reads and writes in place."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation.namespace != "profiler":
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def get_signature(self):
        """Return the operations with their arguments, each tensor reduced to shape and dtype."""
        return [
            (operation, tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), (args, kwargs)))
            for operation, args, kwargs, _ in self.calls
        ]

    def find_host_dependent_operations(self):
        names = []
        for operation, args, _, _ in self.calls:
            name = operation.overloadpacket.__name__
            indices = _get_tensors(args[1]) if name in ("index", "index_put_") else []
            if name in _HOST_DEPENDENT_OPERATIONS or any(i.dtype == torch.bool for i in indices):
                names.append(name)
        return names

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, recorded_result in self.calls:
            if operation.is_view or torch.Tag.inplace_view in operation.tags:
                continue
            outputs = _get_tensors(operation(*args, **kwargs))
            for recorded, output in zip(_get_tensors(recorded_result), outputs, strict=True):
                if recorded.data_ptr() != output.data_ptr():
                    recorded.data.copy_(output.view_as(recorded))
