"""Counting on a CPU what a piece of code would cost a GPU."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READS = {"item", "tolist", "cpu", "numpy", "nonzero", "masked_select", "unique", "__bool__", "__int__", "__float__"}
_HOST = torch.device("cpu")


class Operations(TorchDispatchMode):
    """Every operator that is dispatched, and the elements of the zeros that are made."""

    count = zeros = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += 1
        if func.overloadpacket.__name__ in ("zeros", "zeros_like", "new_zeros", "select_backward"):
            self.zeros += result.numel()
        return result


class Waits(TorchFunctionMode):
    """The calls that would read from the device, and so wait for it.

    A tensor is on the host if `.cpu()` gave it, if it was made without a `torch.device`, or if it comes of such alone.
    """

    def __init__(self, *on_host):
        super().__init__()
        self.calls = []
        for tensor in on_host:
            tensor.on_host = True

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.__name__
        given = tree_leaves((args, kwargs))
        on_device = [each for each in given if torch.is_tensor(each) and not hasattr(each, "on_host")]
        by_mask = name == "__getitem__" and any(each.dtype == torch.bool and each is not args[0] for each in on_device)
        if on_device and (name in _READS or by_mask):
            self.calls.append(name)
        if isinstance(result, torch.device) and not on_device:
            return _HOST
        names_device = any(isinstance(each, torch.device) and each is not _HOST for each in given)
        if name == "cpu" or (name == "to" and names_device and not on_device):
            result = result.clone()
        if name == "cpu" or not (on_device or names_device):
            for each in filter(torch.is_tensor, tree_leaves(result)):
                each.on_host = True
        return result
