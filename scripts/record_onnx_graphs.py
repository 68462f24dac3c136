"""Graphs for record_onnx.py, in ONNX's text form: what the node tests of the onnx package leave out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper, parser

Arrays = dict[str, NDArray[Any]]
Case = tuple[str, onnx.ModelProto, list[Arrays]]

RANDOM = np.random.default_rng(0)


def floats(*shape: int) -> NDArray[np.float32]:
    return RANDOM.standard_normal(shape).astype(np.float32)


def codes(dtype: Any, *shape: int) -> NDArray[Any]:
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def f32(values: Any) -> NDArray[np.float32]:
    return np.array(values, np.float32)


def i32(values: Any) -> NDArray[np.int32]:
    return np.array(values, np.int32)


def case(name: str, opset: int, body: str, runs: list[Arrays], functions: str = "", /, **weights: Any) -> Case:
    """The graph's outputs are the values whose names start with `y`. Every axis of its inputs is free."""
    opsets = f'["": {opset}, "com.microsoft": 1, "local": 1]'
    text = f"<ir_version: 10, opset_import: {opsets}> g () => () {{ {body} }} {functions}"
    model = parser.parse_model(text.replace("ms.", "com.microsoft."))
    for key, array in runs[0].items():
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(key, dtype, [None] * array.ndim))
    model.graph.output.extend(onnx.ValueInfoProto(name=o) for n in model.graph.node for o in n.output if o[:1] == "y")
    for key, value in weights.items():
        is_made = isinstance(value, TensorProto)
        model.graph.initializer.append(value if is_made else numpy_helper.from_array(np.asarray(value), key))
    return name, model, runs


def control() -> Iterator[Case]:
    body = """
        zero = Constant<value_float = 0.0>() total = ReduceSum<keepdims = 0>(x) more = Greater(total, zero)
        y0 = If(more) <then_branch = a () => (float[] r) { r = local.Twice<gain = 3.0>(x) },
                       else_branch = b () => (float[] r) { t = Transpose(w) r = MatMul(x, t) }>
        none = SequenceEmpty() go = Constant<value = bool {1}>()
        y1, items, y2 = Loop(n, go, x, none) <body = c (int64 i, bool on, float[] s, seq(float[]) q)
            => (bool again, float[] next, seq(float[]) longer, float each) {
                next = local.Twice(s) longer = SequenceInsert(q, next) each = ReduceMax<keepdims = 0>(next)
                limit = Constant<value_float = 20.0>() again = Less(each, limit) }>
        y3 = ConcatFromSequence<axis = 1, new_axis = 1>(items)
        y4, y5 = Scan(zero, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], body = d (float s, float[] v) => (float t, float[] u) {
                m = ReduceSum<keepdims = 0>(v) t = Add(s, m) u = Mul(v, t) }>
    """
    twice = """<domain: "local", opset_import: ["": 18]> Twice <gain: float = 2.0> (a) => (b) {
        g = Constant<value_float: float = @gain>() b = Mul(a, g) }"""
    runs = [{"x": abs(floats(2, 3)) * sign, "n": np.array(n)} for sign, n in [(1, 9), (-1, 3), (1, 1)]]
    yield case("control", 18, body, runs, twice, w=floats(3, 3))

    # The runs have one shape, and differ only in the sizes that depend on data.
    body = """
        a = Exp(x) above = Greater(a, one) places = NonZero(above) rows = Transpose(places) picked = GatherND(a, rows)
        count = Size(picked) steps = Range(zero, count, step) real = Cast<to = 1>(steps) y0 = Mul(picked, real)
        y1 = ScatterND(x, rows, y0) own = Shape(x) y2 = Reshape(x, to) flat = Tanh(y2) y3 = Reshape(flat, own)
    """
    runs = [{"x": floats(3, 4), "to": np.array(to)} for to in [[2, 6], [4, -1], [2, 6]]]
    yield case("sizes_from_data", 15, body, runs, one=f32(1), zero=0, step=1)

    body = """
        y0 = Softmax<axis = 1>(x) y1 = Clip<min = -0.5>(x) y2, y3 = TopK<k = 2>(x) y4, y5 = Split<axis = 3, split = [1, 4]>(x)
        y6 = Pad<pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 1.5>(x) y7 = Slice<starts = [-3], ends = [99], axes = [3]>(x)
        y8 = Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]>(x) u = Unsqueeze<axes = [0, 5]>(x) y9 = Squeeze(u)
        y10 = AveragePool<kernel_shape = [2, 3], auto_pad = "SAME_UPPER", strides = [2, 2]>(x) y11 = Dropout(x)
        y12 = Conv<auto_pad = "SAME_LOWER", strides = [2, 1]>(x, w) y13 = ReduceSum<axes = [1, 3]>(x)
    """
    yield case("opset_7", 7, body, [{"x": floats(2, 3, 4, 5)}], w=floats(2, 3, 3, 2))

    body = """
        y0, y1, y2 = LSTM<hidden_size = 2, direction = "bidirectional", clip = 0.7>(x, w4, r4, "", n, h, h, p)
        y3, y4 = GRU<hidden_size = 2, direction = "bidirectional">(x, w3, r3, b3, n, h)
        y5, y6 = LSTM<hidden_size = 2, direction = "bidirectional">(x, w4, r4, "", n, h, h)
        y7, y8 = RNN<hidden_size = 2, direction = "bidirectional", activations = ["LeakyRelu", "Tanh"],
                     activation_alpha = [0.3]>(x, w1, r1, "", n)
    """
    weights = {f"{k}{g}": floats(2, 2 * g, size) for k, size in [("w", 3), ("r", 2)] for g in [1, 3, 4]}
    runs = [{"x": floats(4, 3, 3), "n": i32([4, 1, 3]), "h": floats(2, 3, 2)}]
    yield case("recurrent", 14, body, runs, **weights, p=floats(2, 6), b3=floats(2, 12))


def fused() -> Iterator[Case]:
    body = """
        y0 = ms.Gelu(x) y1 = ms.BiasGelu(x, b) y2 = ms.FastGelu(x, b) y3 = ms.QuickGelu(x)
        y4, "", "", y5 = ms.SkipLayerNormalization<epsilon = 1e-5>(x, y0, g, b, g)
        y6, "", "", y7 = ms.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(x, y0, g, b)
        y8 = SimplifiedLayerNormalization<axis = -1, epsilon = 1e-5>(x, g) y9 = ms.FusedMatMul<alpha = 0.5, transB = 1>(x, y0)
        y10, y11 = ms.EmbedLayerNormalization(ids, mask, table, table, table, g, b, mask)
        y12 = ms.Attention<num_heads = 2>(x, w, b3, y11) y13 = ms.Attention<num_heads = 2, unidirectional = 1>(x, w, b3, mask)
        y14, y15, y16 = ms.MultiHeadAttention<num_heads = 2>(x, y0, y1, b3, mask)
        y17, y18, y19 = ms.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, y1, y0, "", "", "", y15, y16)
        places = Cast<to = 7>(ids) y20 = ms.RotaryEmbedding<interleaved = 1>(x, places, cos, sin)
        y21 = ms.RotaryEmbedding(y15, first, cos, sin)
        y22 = ms.FusedConv<activation = "Clip", activation_params = [0.0, 1.0]>(x, filter)
    """
    runs = [{"x": floats(2, 3, 8), "ids": i32([[4, 0, 2], [1, 3, 3]]), "mask": i32([[1, 1, 1], [1, 1, 0]])}]
    shapes = {
        "g": [8],
        "b": [8],
        "b3": [24],
        "w": [8, 24],
        "table": [5, 8],
        "cos": [6, 2],
        "sin": [6, 2],
        "filter": [2, 3, 2],
    }
    yield case("fused", 17, body, runs, first=[2], **{key: floats(*shape) for key, shape in shapes.items()})

    heads = "num_heads = 2, kv_num_heads = 1"
    body = f"""
        y0, y1, y2 = ms.GroupQueryAttention<{heads}, do_rotary = 1>(q, k, v, keys, values, last, total, cos, sin)
        all = Concat<axis = 2>(q, k, v)
        y3, a, b = ms.GroupQueryAttention<{heads}, local_window_size = 2, softcap = 3.0>(all, "", "", keys, values, last, total)
    """
    runs = []
    for new, past, last in [(3, 0, [2, 2]), (1, 3, [3, 3]), (2, 2, [3])]:
        parts = {key: floats(len(last), new, width) for key, width in [("q", 32), ("k", 16), ("v", 16)]}
        cache = {key: floats(len(last), 1, past, 16) for key in ["keys", "values"]}
        runs.append(parts | cache | {"last": i32(last), "total": i32(new + past)})
    yield case("group_query", 17, body, runs, cos=floats(5, 8), sin=floats(5, 8))


def quantized() -> Iterator[Case]:
    body = """
        y0 = MatMulInteger(a, signed, za, zs) y1 = MatMulInteger(a, unsigned, za, zu)
        y2 = ms.MatMulIntegerToFloat(a, signed, scale, scales, za, zs) y3 = ms.DynamicQuantizeMatMul(x, signed, scales, zs)
        y4 = ConvInteger<group = 2, pads = [1, 2], strides = [2]>(image, wide, za, za)
    """
    runs = [{"a": codes(np.uint8, 2, 7, 37), "x": floats(3, 37), "image": codes(np.uint8, 2, 200, 5)}]
    weights = {"signed": codes(np.int8, 37, 70), "unsigned": codes(np.uint8, 37, 3), "wide": codes(np.uint8, 4, 100, 3)}
    zeros = {"za": np.uint8(7), "zs": np.int8(-3), "zu": codes(np.uint8, 3)}
    yield case("integer", 17, body, runs, scale=f32(0.01), scales=abs(floats(70)) / 99, **weights, **zeros)

    body = """
        y0 = ms.MatMulNBits<K = 40, N = 3, bits = 4, block_size = 16>(x, blocks, scales)
        y1 = ms.MatMulNBits<K = 40, N = 3, bits = 4, block_size = 16>(x, blocks, scales, zeros)
        y2 = DequantizeLinear<axis = 1, block_size = 16>(nibbles, scales)
        y3 = ms.GatherBlockQuantized<block_size = 16>(nibbles, ids, scales)
        y4 = ms.GatherBlockQuantized<block_size = 16>(rows, ids, scales)
    """
    nibbles = helper.make_tensor("nibbles", TensorProto.INT4, [3, 41], RANDOM.integers(-8, 8, 123))
    weights = {"blocks": codes(np.uint8, 3, 3, 8), "zeros": codes(np.uint8, 3, 2), "rows": codes(np.uint8, 3, 24)}
    runs = [{"x": floats(2, 40), "ids": np.array([[2, 0]])}]
    yield case("four_bits", 21, body, runs, scales=floats(3, 3), nibbles=nibbles, **weights)


def corners() -> Iterator[Case]:
    # The sign of a NaN, and the last state of an empty sequence.
    body = """
        root = Sqrt(x) sign = Sign(root) y0 = IsNaN(sign) y1 = Sign(x) y2 = Sign(n)
        y3, y4, y5 = LSTM<hidden_size = 2, direction = "bidirectional">(x, w4, r4, "", n, h, h)
        y6, y7 = GRU<hidden_size = 2, direction = "bidirectional">(x, w3, r3, "", n, h)
        y8, y9 = RNN<hidden_size = 2, direction = "bidirectional">(x, w1, r1, "", n, h)
    """
    weights = {f"{k}{g}": floats(2, 2 * g, size) for k, size in [("w", 3), ("r", 2)] for g in [1, 3, 4]}
    runs = [{"x": floats(4, 3, 3), "n": i32(n), "h": floats(2, 3, 2)} for n in [[4, 0, 3], [0, 2, 0]]]
    yield case("corners", 14, body, runs, **weights)

    body = """
        y0 = ms.QAttention<num_heads = 2>(a, w, b, scale, scales, mask, za, zeros)
        y1, y2 = ms.QAttention<num_heads = 2, unidirectional = 1>(a, w, b, scale, scale, "", za, za, past)
    """
    runs = [{"a": codes(np.uint8, 2, 3, 8), "mask": i32([[1, 1, 1], [1, 1, 0]]), "past": floats(2, 2, 2, 4, 4)}]
    weights = {"w": codes(np.uint8, 8, 24), "b": floats(24), "scales": abs(floats(24)) / 99}
    zeros = {"za": np.uint8(120), "zeros": codes(np.uint8, 24)}
    yield case("integer_attention", 17, body, runs, scale=f32(0.005), **weights, **zeros)


def graphs() -> Iterator[Case]:
    yield from control()
    yield from fused()
    yield from quantized()
    yield from corners()
