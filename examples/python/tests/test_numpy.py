"""The protocol and the ops, with NumPy on the other side."""

import gc
import os
import unittest
import weakref
from typing import Any

import numpy as np
from fused_ops import _native, numpy_ops
from fused_ops._native import Tensor
from numpy.testing import assert_allclose, assert_array_equal

DTYPES = ["bool", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]


class Legacy:
    """A producer from before version 1."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.source.__dlpack_device__()

    def __dlpack__(self, stream: int | None = None) -> Any:
        return self.source.__dlpack__()


class OnCard:
    """A producer on CUDA, which notes the stream that it is asked for."""

    def __init__(self, array: Any) -> None:
        self.tensor, self.stream = Tensor(array), 0

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, 0

    def __dlpack__(self, stream: int, max_version: tuple[int, int]) -> Any:
        self.stream = stream
        return self.tensor.__dlpack__(stream=stream, max_version=max_version, dl_device=(2, 0))


class Exchange(unittest.TestCase):
    def test_every_dtype_and_layout_is_shared(self) -> None:
        for dtype in DTYPES:
            x = np.arange(24).reshape(4, 6).astype(dtype)
            for view in (x, x.T, x[1:, ::2], x[2, 3, ...], np.broadcast_to(x[1], (3, 6))):
                back = np.from_dlpack(Tensor(view))
                assert_array_equal(back, view, strict=True)
                self.assertEqual((back.ctypes.data, back.strides), (view.ctypes.data, view.strides))
                self.assertFalse(back.flags.writeable)
            for view in (x[::-1, ::-2], x[:0]):
                assert_array_equal(np.from_dlpack(Tensor(view)), view, strict=True)

    def test_the_owner_lives_until_the_last_holder_is_gone(self) -> None:
        def unused_capsule(x: Any) -> Any:
            return Tensor(x).__dlpack__(max_version=(1, 0))

        for hold in (Tensor, lambda x: Tensor(Legacy(x)), lambda x: np.from_dlpack(Tensor(x)), unused_capsule):
            x = np.ones(3)
            owner, holder = weakref.ref(x), hold(x)
            del x
            gc.collect()
            self.assertIsNotNone(owner())
            del holder
            self.assertIsNone(owner())

    def test_a_copy_or_a_legacy_capsule_lies_apart(self) -> None:
        x = np.arange(3.0)
        for back in (np.from_dlpack(Tensor(x), copy=True), np.from_dlpack(Legacy(Tensor(x)))):
            assert_array_equal(back, x)
            self.assertFalse(np.shares_memory(back, x))
        with self.assertRaisesRegex(BufferError, "needs a copy"):
            Tensor(x).__dlpack__(copy=False)

    def test_a_result_is_taken_over_once(self) -> None:
        (result,) = _native.mish([Tensor(np.zeros(3))])
        self.assertTrue(np.from_dlpack(result).flags.writeable)
        with self.assertRaisesRegex(BufferError, "taken this result over"):
            np.from_dlpack(result)


class Ops(unittest.TestCase):
    def test_values(self) -> None:
        x = np.random.default_rng(0).normal(size=(5, 7))
        before = x.copy()
        assert_allclose(numpy_ops.mish(x.T), x.T * np.tanh(np.log1p(np.exp(x.T))), rtol=1e-12)
        losses = np.log(np.exp(x).sum(1)) - x.diagonal()
        assert_allclose(numpy_ops.cross_entropy(x, np.arange(5)), losses, rtol=1e-12)
        assert_array_equal(x, before)

    @unittest.skipUnless(os.environ.get("TEST_DEVICE") == "cuda", "it needs a card, or the stand-in for one")
    def test_on_cuda(self) -> None:
        x = np.linspace(-2, 2, 9)
        for stream in (None, 0):
            source = OnCard(x)
            (result,) = _native.mish([Tensor(source, stream)])
            # Unless it is told the producer's stream, it asks the producer to hold its own back.
            self.assertTrue(source.stream > 2 if stream is None else source.stream == -1)
            self.assertEqual(result.__dlpack_device__(), (2, 0))
            assert_allclose(np.from_dlpack(result, device="cpu"), x * np.tanh(np.log1p(np.exp(x))), rtol=1e-12)

    def test_derivatives_of_two_orders(self) -> None:
        gate, up, g, h = np.random.default_rng(1).normal(size=(4, 6))
        s = 1 / (1 + np.exp(-gate))
        slope, curve = s + gate * s * (1 - s), s * (1 - s) * (2 + gate * (1 - 2 * s))
        first = _native.swiglu([Tensor(x) for x in (gate, up, g)], [2])
        assert_allclose([np.from_dlpack(x) for x in first], [g * up * slope, g * gate * s], rtol=1e-12)
        second = _native.swiglu([Tensor(x) for x in (gate, up, g, h, 0 * h)], [2, 3])
        expected = [h * g * up * curve, h * g * slope, h * up * slope]
        assert_allclose([np.from_dlpack(x) for x in second], expected, rtol=1e-12)

    def test_errors_are_exceptions(self) -> None:
        x = np.ones((2, 3))
        with self.assertRaisesRegex(RuntimeError, r"\[2, 3\].*\[4\]"):
            numpy_ops.swiglu(x, np.ones(4))
        with self.assertRaisesRegex(RuntimeError, "cross_entropy.*3"):
            numpy_ops.cross_entropy(x, np.array([0, 3]))
        with self.assertRaisesRegex(TypeError, "float32, not float64"):
            numpy_ops.swiglu(x, x.astype("f4"))
        with self.assertRaisesRegex(TypeError, "takes 2 tensors, not 1"):
            numpy_ops.swiglu(x)
        with self.assertRaisesRegex(TypeError, "takes float16"):
            numpy_ops.mish(np.arange(3))
