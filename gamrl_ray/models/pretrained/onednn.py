"""Large float32 products through oneDNN, since PyTorch's MKL is slow on AMD's processors."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

# Below this, converting costs more than it saves.
FEWEST_WEIGHTS, FEWEST_ROWS = 2**18, 16
# On Intel's own processors MKL is the quicker, by a quarter.
HAS_QUICK_MKL = bool(re.search("Intel|Xeon", str(torch.cpu.get_capabilities().get("cpu_name"))))


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    is_large = weight.numel() >= FEWEST_WEIGHTS and inputs.numel() >= FEWEST_ROWS * weight.shape[1]
    return is_large and weight.dtype == torch.float32 and weight.is_contiguous()


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    flat = inputs.flatten(0, -2).contiguous().to_mkldnn()
    return linear(flat, weight, bias).to_dense().unflatten(0, inputs.shape[:-1])


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is linear and not kwargs and _suits(*args[:2]):
            return _product(*args)
        if (
            function is torch.addmm
            and not kwargs
            and args[0].dim() == 1
            and _suits(args[1], args[2].T)
        ):
            return _product(args[1], args[2].T, args[0])
        return function(*args, **(kwargs or {}))


def faster_products(device: torch.device) -> AbstractContextManager[Any]:
    is_able = device.type == "cpu" and torch.backends.mkldnn.is_available() and not HAS_QUICK_MKL
    return _Redirect() if is_able and not torch.is_grad_enabled() else nullcontext()


def lay_out_by_output(model: torch.nn.Module) -> None:
    """GPT-2's layers hold their weights transposed. This changes the strides, and not the shape."""
    for layer in model.modules():
        if type(layer).__name__ == "Conv1D" and isinstance(layer.weight, Tensor):
            layer.weight.data = layer.weight.data.T.contiguous().T
