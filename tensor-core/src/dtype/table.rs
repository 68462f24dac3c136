//! The dtype table. A row yields the dtype's `DType`, classes, conversion methods and promotions, and
//! its place in every `table!`: the cast matrix and the kernels of each op.
//!
//! A new dtype takes a row here and its rounding: in `convert.rs` for the CPU, and in
//! `backend/gpu/library/convert.c` for devices.

use super::classes::*;
use super::{Codes, Facts, Family, Precision};

/// An empty code means that the format lacks the dtype.
const fn codes(device: &'static str, safetensors: &'static str, numpy: &'static str, onnx: i64) -> Codes {
    const fn given(code: &str) -> Option<&str> {
        if code.is_empty() { None } else { Some(code) }
    }
    Codes { device, safetensors: given(safetensors), numpy: given(numpy), onnx }
}

const fn precision(digits: u32, max: f64, tolerance: (f64, f64)) -> Option<Precision> {
    Some(Precision { digits, max, tolerance })
}

tensor_core_macros::define_dtypes! {
    /// `bool`
    Bool: core::primitive::bool, Bool, 1, [bool], ["bool_", "bool8", "?"],
        codes = codes("b8", "BOOL", "b1", 9);
    /// `u8`
    UInt8: u8, Unsigned, 1, [uint8, byte], ["u8", "ubyte"],
        codes = codes("u8", "U8", "u1", 2);
    /// `u16`
    UInt16: u16, Unsigned, 2, [uint16], ["u16", "ushort"],
        codes = codes("u16", "U16", "u2", 4);
    /// `u32`
    UInt32: u32, Unsigned, 4, [uint32], ["u32", "uintc"],
        codes = codes("u32", "U32", "u4", 12);
    /// `u64`
    UInt64: u64, Unsigned, 8, [uint64], ["u64", "ulong", "ulonglong"],
        codes = codes("u64", "U64", "u8", 13);
    /// `i8`
    Int8: i8, Signed, 1, [int8, char], ["i8"],
        codes = codes("i8", "I8", "i1", 3);
    /// `i16`
    Int16: i16, Signed, 2, [int16, short], ["i16"],
        codes = codes("i16", "I16", "i2", 5);
    /// `i32`
    Int32: i32, Signed, 4, [int32, int], ["i32", "intc"],
        codes = codes("i32", "I32", "i4", 6);
    /// `i64`
    Int64: i64, Signed, 8, [int64, long], ["i64", "longlong"],
        codes = codes("i64", "I64", "i8", 7);
    /// [`f16`](struct@half::f16)
    Float16: ::half::f16, Float, 2, [float16, half], ["f16", "fp16"], compute = f32,
        codes = codes("f16", "F16", "f2", 10), precision = precision(11, 65504.0, (1e-3, 1e-5));
    /// [`bf16`](half::bf16)
    BFloat16: ::half::bf16, Float, 2, [bfloat16], ["bf16"], compute = f32,
        codes = codes("bf16", "BF16", "", 16), precision = precision(8, half::bf16::MAX.to_f64_const(), (1.6e-2, 1e-5));
    /// `f32`
    Float32: f32, Float, 4, [float32, float], ["f32", "fp32", "single"],
        codes = codes("f32", "F32", "f4", 1), precision = precision(24, f32::MAX as f64, (1.3e-6, 1e-5));
    /// `f64`
    Float64: f64, Float, 8, [float64, double], ["f64", "fp64"],
        codes = codes("f64", "F64", "f8", 11), precision = precision(53, f64::MAX, (1e-7, 1e-7));
    /// `Complex<f32>`
    Complex64: ::num_complex::Complex<f32>, Complex, 8, [complex64, cfloat], ["c64", "csingle", "complex<f32>"], part = f32,
        codes = codes("c64", "C64", "c8", 14);
    /// `Complex<f64>`
    Complex128: ::num_complex::Complex<f64>, Complex, 16, [complex128, cdouble], ["c128", "complex<f64>"], part = f64,
        codes = codes("c128", "", "c16", 15);
    /// [`f8e4m3`](crate::f8e4m3)
    Float8E4M3: crate::dtype::f8e4m3, Float8, 1, [float8_e4m3fn],
        ["f8e4m3", "f8_e4m3", "fp8_e4m3fn", "float8e4m3", "float8e4m3fn"], compute = f32,
        codes = codes("f8e4m3", "F8_E4M3", "", 17), precision = precision(4, 448.0, (0.0, 0.0));
    /// [`f8e5m2`](crate::f8e5m2)
    Float8E5M2: crate::dtype::f8e5m2, Float8, 1, [float8_e5m2],
        ["f8e5m2", "f8_e5m2", "fp8_e5m2", "float8e5m2"], compute = f32,
        codes = codes("f8e5m2", "F8_E5M2", "", 19), precision = precision(3, 57344.0, (0.0, 0.0));
}
