"""The package's ops for PyTorch. Each is also `torch.ops.fused_ops.NAME`."""

from . import _native
from ._library import register

mish = register(_native.mish, "x")
swiglu = register(_native.swiglu, "gate", "up")
rms_norm = register(_native.rms_norm, "x", "weight")
cross_entropy = register(_native.cross_entropy, "logits", "label", shape=lambda logits, label: logits.shape[:-1])
