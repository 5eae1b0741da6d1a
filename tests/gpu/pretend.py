"""A pretend GPU: tensors stay in main memory, but say that they are on CUDA and obey its rules."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gamrl_ray.tasks.motif.task import MotifTask

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
RealGenerator = torch.Generator
# These may be given tensors from both devices, and leave each where it is.
CROSSING = {"copy_", "_has_compatible_shallow_copy_type", "__set__"}


class Generator(RealGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.pretends = torch.device(device).type == "cuda"

    @property
    def device(self):
        return CUDA if self.pretends else CPU


def _is_on_gpu(tensor):
    """The mark is on the storage, which views and parameters share."""
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _placed(result, on_gpu):
    for tensor in _tensors([result]):
        tensor.untyped_storage().on_gpu = on_gpu
    return result


def _refuse_backward(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__" and function.__self__.__name__ == "device":
            return CUDA if _is_on_gpu(args[0]) else CPU
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, args, kwargs)
        tensors = list(_tensors([*args, *kwargs.values()]))
        on_gpu = any(map(_is_on_gpu, tensors))
        if name in CROSSING or not (tensors or "device" in kwargs or "generator" in kwargs):
            return function(*args, **kwargs)
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("__getitem__", "__setitem__") and _is_on_gpu(args[0]):
            tensors = list(_tensors(args[2:]))  # a GPU tensor takes indices from either device
        if on_gpu and any(each.dim() and not _is_on_gpu(each) for each in tensors):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if kwargs.get("device") is not None:
            to_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
            if name == "as_tensor" and to_gpu != on_gpu:
                return _placed(function(*args, **kwargs).clone(), to_gpu)
            on_gpu = to_gpu
        if kwargs.get("generator") is not None and (kwargs["generator"].device == CUDA) != on_gpu:
            raise RuntimeError(f"{name}: the generator is on another device")
        result = function(*args, **kwargs)
        if name == "lstm" and on_gpu and result[0].requires_grad and not args[6]:
            result[0].register_hook(_refuse_backward)
        return _placed(result, True) if on_gpu else result

    @staticmethod
    def _moved(name, args, kwargs):
        tensor, *rest = args
        if name != "to":
            device, dtype = torch.device(name), None
        elif rest and isinstance(rest[0], Tensor):
            device, dtype = CUDA if _is_on_gpu(rest[0]) else CPU, rest[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*rest, **kwargs)
        to_gpu = _is_on_gpu(tensor) if device is None else device.type == "cuda"
        return _placed(tensor.to(dtype or tensor.dtype, copy=to_gpu != _is_on_gpu(tensor)), to_gpu)


@contextmanager
def pretend_gpu():
    """For the calling thread."""
    with (
        patch("torch.Generator", Generator),
        patch("torch.cuda.is_available", lambda: True),
        patch("torch.cuda.get_device_name", lambda device=None: "pretend GPU"),
        patch("torch.cuda.is_bf16_supported", lambda including_emulation=True: True),
        patch("torch.cuda.mem_get_info", lambda: (2**34, 2**34)),
        _Mode(),
    ):
        yield CUDA


class MotifOnPretendGpu(MotifTask):
    """A sweep's workers pretend too, from when they receive this task."""

    def __setstate__(self, state):
        vars(self).update(state)
        torch.cuda.is_available = lambda: True
        torch.cuda.get_device_name = lambda device=None: "pretend GPU"

    def prepare(self, *arguments):
        with pretend_gpu():
            return super().prepare(*arguments)

    def run(self, *arguments):
        with pretend_gpu():
            return super().run(*arguments)
