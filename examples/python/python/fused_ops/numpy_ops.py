"""Every op of the package, as a function of NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import _native


def __getattr__(name: str) -> Callable[..., Any]:
    op = getattr(_native, name, None)
    if isinstance(op, _native.Op):
        return lambda *arrays: np.from_dlpack(op([_native.Tensor(np.asarray(array)) for array in arrays])[0])
    raise AttributeError(f"module {__name__!r} has no op {name!r}")
