"""Reads `pytorch_model.bin` files through PyTorch's weights-only loader, which runs no code from them."""

import zipfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ...models.errors import HeadwiseError


def require_torch(name: str) -> None:
    if find_spec("torch") is None:
        raise HeadwiseError(
            f"{name} has its weights only as pytorch_model.bin, which needs PyTorch to read: install "
            "headwise's `torch` extra, or run `pip install 'torch>=2.6'`"
        )


def open_pickled(path: Path) -> dict[str, Callable[[], np.ndarray]]:
    import torch  # pyright: ignore[reportMissingImports]

    if torch.__version__ < (2, 6):  # before it, a crafted file could run code despite weights_only
        raise HeadwiseError(f"reading {path} safely needs PyTorch 2.6 or newer, not {torch.__version__}")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # unpickling damaged bytes can raise anything
        raise HeadwiseError(
            f"{path} is truncated or damaged, or holds more than weights ({type(error).__name__})"
        ) from None
    if not isinstance(state, dict) or not all(isinstance(each, torch.Tensor) for each in state.values()):
        raise HeadwiseError(f"{path} does not map names to tensors")

    def read(name: str, tensor: Any) -> np.ndarray:
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16).copy()
        if tensor.dtype not in (torch.float16, torch.float32, torch.float64):
            raise HeadwiseError(
                f"{path}: {name} has type {tensor.dtype}; only 16- and 32-bit floats are supported"
            )
        return tensor.detach().numpy().copy()  # not a view of the mapped file, which may change

    return {str(name): partial(read, name, tensor) for name, tensor in state.items()}
