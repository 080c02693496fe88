"""A stand-in for a GPU. Real tensors on the CPU are tagged as on the device, and what CUDA would refuse is noted."""

import traceback

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

DEVICE = torch.device("cpu", 1)  # what a tagged tensor gives as its device, and so what the code then asks for
_MAY_MIX = ("copy_", "_foreach_copy_", "__set__", "expand_as", "view_as", "_has_compatible_shallow_copy_type")


class TwoDevices(TorchFunctionMode):
    def __init__(self, module):
        super().__init__()
        self.faults, self._tagged = [], WeakIdKeyDictionary()
        self.move(module)

    def move(self, module):
        self._tagged.update(dict.fromkeys([*module.parameters(), *module.buffers()]))

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, getattr(function, "__name__", "")
        given = tree_leaves([arguments, options])
        tensors = [one for one in given if isinstance(one, torch.Tensor)]
        there = [one in self._tagged for one in tensors]
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu") and there[0]:
            return DEVICE if function.__self__.__name__ == "device" else False
        mixes = any(there) and any(one.dim() and one not in self._tagged for one in tensors)
        if name in ("__getitem__", "__setitem__"):  # the host may index the device, but not the reverse
            value = arguments[-1] if name == "__setitem__" and isinstance(arguments[-1], torch.Tensor) else arguments[0]
            is_stray = value.dim() and value not in self._tagged and len(tensors) > 2
            mixes = (any(there) and not there[0]) or (there[0] and is_stray)
        if (mixes and name not in (*_MAY_MIX, "to")) or (name in ("numpy", "__array__") and there[0]):
            self.faults.append(f"{name}: {''.join(traceback.format_stack(limit=3)[:-1])}")

        result = function(*arguments, **options)
        places = [one for one in given if isinstance(one, torch.device)] + [torch.device("cpu")] * (
            "cpu" in [name, *(one for one in given if isinstance(one, str))]
        )
        is_there = places[0] == DEVICE if places else there[-1] if name == "to" else any(there)
        if name.endswith("_") and not name.endswith("__") or name == "__setitem__":
            return result
        if name in ("to", "cpu") and is_there != there[0] and result is arguments[0]:
            result = result.clone()
        if is_there:
            self._tagged.update((one, None) for one in tree_leaves(result) if isinstance(one, torch.Tensor))
        return result
