use crate::checks::assert_says;
use tensor_core::prelude::*;

#[test]
fn spellings() {
    let rows: [(DType, &[&str]); 17] = [
        (DType::Bool, &["bool", "BOOL", "torch.bool", "np.bool_", "|b1"]),
        (DType::UInt8, &["uint8", "U8", "byte", "paddle.uint8", "|u1"]),
        (DType::UInt16, &["uint16", "U16", "<u2"]),
        (DType::UInt32, &["uint32", "u32", "u4"]),
        (DType::UInt64, &["uint64", "u64", "<u8"]),
        (DType::Int8, &["int8", "i8", "char", "numpy.byte", "i1"]),
        (DType::Int16, &["int16", "I16", "torch.short"]),
        (DType::Int32, &["int32", "int", "torch.int", "<i4"]),
        (DType::Int64, &["int64", "long", "<i8", "np.int_"]),
        (DType::Float16, &["float16", "half", "F16", "FP16", "f2"]),
        (DType::BFloat16, &["bfloat16", "BF16", "Torch.BFloat16"]),
        (DType::Float32, &["float32", "float", "f32", "single", "<f4"]),
        (DType::Float64, &["float64", "double", "F64", "f8"]),
        (DType::Complex64, &["complex64", "cfloat", "C64", "Complex<f32>", "c8"]),
        (DType::Complex128, &["complex128", "cdouble", "Complex<f64>", "<c16"]),
        (DType::Float8E4M3, &["float8_e4m3fn", "torch.float8_e4m3fn", "F8_E4M3", "f8e4m3", "DType::Float8E4M3"]),
        (DType::Float8E5M2, &["float8_e5m2", "paddle.float8_e5m2", "F8_E5M2", "f8e5m2"]),
    ];
    assert_eq!(rows.map(|row| row.0), DType::ALL);
    for (dtype, names) in rows {
        assert_eq!(dtype.to_string(), names[0]);
        names.iter().for_each(|name| assert_eq!(name.parse::<DType>().unwrap(), dtype, "{name}"));
    }
    assert_says("float8".parse::<DType>().unwrap_err(), &["float8", "bfloat16"]);
}

/// `torch.promote_types`, in the order of `DType::ALL`; a dot is a pair that it refuses.
#[test]
fn promotion_is_pytorchs() {
    type C32 = Complex<f32>;
    type C64 = Complex<f64>;
    fn check<A: tensor_core::Promote<B>, B: Element, To: Element>() {
        let (a, b) = promote(&Tensor::<A>::ones(()), &Tensor::<B>::ones(()));
        assert_eq!((a.dtype(), b.dtype()), (To::DTYPE, To::DTYPE), "{} with {}", A::DTYPE, B::DTYPE);
    }
    macro_rules! table {
        (@row $a:ident [$($b:ident)*] [$($to:tt)*]) => { $(table!(@cell $a $b $to);)* };
        (@cell $a:ident $b:ident .) => {};
        (@cell $a:ident $b:ident $to:ident) => { check::<$a, $b, $to>() };
        ($columns:tt $($a:ident $row:tt)*) => { $(table!(@row $a $columns $row);)* };
    }
    table! {
             [bool u8  u16 u32 u64 i8  i16 i32 i64 f16 bf16 f32 f64 C32 C64]
        bool [bool u8  .   .   .   i8  i16 i32 i64 f16 bf16 f32 f64 C32 C64]
        u8   [u8   u8  .   .   .   i16 i16 i32 i64 f16 bf16 f32 f64 C32 C64]
        u16  [.    .   u16 .   .   .   .   .   .   f16 bf16 f32 f64 .   .  ]
        u32  [.    .   .   u32 .   .   .   .   .   f16 bf16 f32 f64 .   .  ]
        u64  [.    .   .   .   u64 .   .   .   .   f16 bf16 f32 f64 .   .  ]
        i8   [i8   i16 .   .   .   i8  i16 i32 i64 f16 bf16 f32 f64 C32 C64]
        i16  [i16  i16 .   .   .   i16 i16 i32 i64 f16 bf16 f32 f64 C32 C64]
        i32  [i32  i32 .   .   .   i32 i32 i32 i64 f16 bf16 f32 f64 C32 C64]
        i64  [i64  i64 .   .   .   i64 i64 i64 i64 f16 bf16 f32 f64 C32 C64]
        f16  [f16  f16 f16 f16 f16 f16 f16 f16 f16 f16 f32  f32 f64 C32 C64]
        bf16 [bf16 bf16 bf16 bf16 bf16 bf16 bf16 bf16 bf16 f32 bf16 f32 f64 C32 C64]
        f32  [f32  f32 f32 f32 f32 f32 f32 f32 f32 f32 f32  f32 f64 C32 C64]
        f64  [f64  f64 f64 f64 f64 f64 f64 f64 f64 f64 f64  f64 f64 C64 C64]
        C32  [C32  C32 .   .   .   C32 C32 C32 C32 C32 C32  C32 C64 C32 C64]
        C64  [C64  C64 .   .   .   C64 C64 C64 C64 C64 C64  C64 C64 C64 C64]
    }
}

#[test]
fn an_any_tensor_gives_up_only_its_own_dtype() {
    let any = AnyTensor::from(Tensor::new([1.5f32, -2.0]));
    assert_eq!(any.downcast::<f32>().unwrap().to_vec(), [1.5, -2.0]);
    assert_says(any.downcast::<f64>().unwrap_err(), &["float32", "float64", "cast"]);
    assert_eq!(any.to_dtype(DType::UInt8).downcast::<u8>().unwrap().to_vec(), [1, 254]);
}

#[test]
fn tensors_cross_threads_and_unwinding() {
    fn check<T: Send + Sync + Clone + std::panic::UnwindSafe + std::panic::RefUnwindSafe>(value: T) -> T {
        std::thread::scope(|scope| scope.spawn(|| value.clone()).join().unwrap())
    }
    assert_eq!(check(Tensor::new(2f32).with_grad()).item(), 2.0);
    assert_eq!(check(AnyTensor::from(Tensor::new(true))).dtype(), DType::Bool);
}
