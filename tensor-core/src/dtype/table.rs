//! The dtype table. A row yields the dtype's `DType`, classes, conversion methods and promotions, and
//! its place in every `table!`: the cast matrix and the kernels of each op.
//!
//! A new dtype takes a row here and its rounding in `kernel/convert.rs`.

use super::classes::*;
use super::{Facts, Family};

tensor_core_macros::define_dtypes! {
    /// `bool`
    Bool: core::primitive::bool, Bool, 1, [bool], ["bool_", "bool8", "b1", "?"];
    /// `u8`
    UInt8: u8, Unsigned, 1, [uint8, byte], ["u8", "ubyte"];
    /// `u16`
    UInt16: u16, Unsigned, 2, [uint16], ["u16", "ushort"];
    /// `u32`
    UInt32: u32, Unsigned, 4, [uint32], ["u32", "uintc"];
    /// `u64`
    UInt64: u64, Unsigned, 8, [uint64], ["u64", "ulong", "ulonglong"];
    /// `i8`
    Int8: i8, Signed, 1, [int8, char], ["i8"];
    /// `i16`
    Int16: i16, Signed, 2, [int16, short], ["i16"];
    /// `i32`
    Int32: i32, Signed, 4, [int32, int], ["i32", "intc"];
    /// `i64`
    Int64: i64, Signed, 8, [int64, long], ["i64", "longlong"];
    /// [`f16`](struct@half::f16)
    Float16: ::half::f16, Float, 2, [float16, half], ["f16", "fp16"], compute = f32;
    /// [`bf16`](half::bf16)
    BFloat16: ::half::bf16, Float, 2, [bfloat16], ["bf16"], compute = f32;
    /// `f32`
    Float32: f32, Float, 4, [float32, float], ["f32", "fp32", "single"];
    /// `f64`
    Float64: f64, Float, 8, [float64, double], ["f64", "fp64"];
    /// `Complex<f32>`
    Complex64: ::num_complex::Complex<f32>, Complex, 8, [complex64, cfloat], ["c64", "csingle", "complex<f32>"], part = f32;
    /// `Complex<f64>`
    Complex128: ::num_complex::Complex<f64>, Complex, 16, [complex128, cdouble], ["c128", "complex<f64>"], part = f64;
}
