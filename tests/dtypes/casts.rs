//! The cast matrix against exact integer arithmetic, which shares no code with the library.

use crate::checks::{Random, assert_says, at_every_level};
use tensor_core::prelude::*;

/// A real number, exactly: `mantissa * 2^exponent`.
#[derive(Clone, Copy, Debug)]
enum Exact {
    Finite { negative: bool, mantissa: u128, exponent: i32 },
    Infinite { negative: bool },
    NaN,
}

const ZERO: Exact = Exact::Finite { negative: false, mantissa: 0, exponent: 0 };

#[derive(Clone, Copy)]
enum Format {
    Bool,
    Integer {
        bits: u32,
        signed: bool,
    },
    /// The bits of the exponent and of the fraction.
    Float(u32, u32),
}

/// It spends its top exponent on numbers, all but the last code, which is NaN.
const E4M3: (u32, u32) = (4, 3);

/// The format of a dtype, or of each part of a complex one.
fn format(dtype: DType) -> Format {
    match dtype {
        DType::Bool => Format::Bool,
        DType::Float8E4M3 => Format::Float(4, 3),
        DType::Float8E5M2 => Format::Float(5, 2),
        DType::Float16 => Format::Float(5, 10),
        DType::BFloat16 => Format::Float(8, 7),
        DType::Float32 | DType::Complex64 => Format::Float(8, 23),
        DType::Float64 | DType::Complex128 => Format::Float(11, 52),
        _ => Format::Integer { bits: 8 * dtype.size() as u32, signed: dtype.to_string().starts_with('i') },
    }
}

fn decode(bits: u64, format: Format) -> Exact {
    let whole = |value: i128| Exact::Finite { negative: value < 0, mantissa: value.unsigned_abs(), exponent: 0 };
    match format {
        Format::Bool | Format::Integer { signed: false, .. } => whole(bits.into()),
        Format::Integer { bits: width, .. } => whole((i128::from(bits) << (128 - width)) >> (128 - width)),
        Format::Float(e, f) => {
            let (negative, field, fraction) =
                (bits >> (e + f) == 1, (bits >> f) & ((1 << e) - 1), bits & ((1 << f) - 1));
            if field == (1 << e) - 1 && ((e, f) != E4M3 || fraction == 7) {
                return if fraction == 0 { Exact::Infinite { negative } } else { Exact::NaN };
            }
            let mantissa = (fraction | u64::from(field > 0) << f).into();
            Exact::Finite { negative, mantissa, exponent: field.max(1) as i32 - ((1 << (e - 1)) - 1) - f as i32 }
        }
    }
}

/// The whole part, if it is finite and below 2^100.
fn truncate(value: Exact) -> Option<i128> {
    let Exact::Finite { negative, mantissa, exponent } = value else { return None };
    let whole = match exponent {
        ..=0 => mantissa.checked_shr(-exponent as u32).unwrap_or(0),
        _ if 128 - mantissa.leading_zeros() as i32 + exponent > 100 => return None,
        _ => mantissa << exponent,
    } as i128;
    Some(if negative { -whole } else { whole })
}

/// Rounds to nearest, ties to even. All NaNs get one pattern.
fn round(value: Exact, e: u32, f: u32) -> u64 {
    let infinity = if (e, f) == E4M3 { 0x7e } else { ((1u64 << e) - 1) << f };
    let (negative, magnitude) = match value {
        Exact::NaN => (false, infinity | 1),
        Exact::Infinite { negative } => (negative, infinity),
        Exact::Finite { negative, mantissa: 0, .. } => (negative, 0),
        Exact::Finite { negative, mantissa, exponent } => {
            let least = 2 - (1 << (e - 1)) - f as i32;
            let step = (exponent + mantissa.ilog2() as i32 - f as i32).max(least);
            let steps = match step - exponent {
                shift @ ..=0 => mantissa << -shift,
                100.. => 0,
                shift => {
                    let (down, rest, half) = (mantissa >> shift, mantissa % (1 << shift), 1 << (shift - 1));
                    down + u128::from(rest > half || (rest == half && down % 2 == 1))
                }
            };
            (negative, ((((step - least) as u128) << f) + steps).min(infinity.into()) as u64)
        }
    };
    u64::from(negative) << (e + f) | magnitude
}

fn is_zero(value: Exact) -> bool {
    matches!(value, Exact::Finite { mantissa: 0, .. })
}

fn range(bits: u32, signed: bool) -> (i128, i128) {
    if signed { (-1 << (bits - 1), (1 << (bits - 1)) - 1) } else { (0, (1 << bits) - 1) }
}

/// The bits of one element: its real part, and its imaginary part or 0.
type Parts = [u64; 2];

fn exact(parts: Parts, dtype: DType) -> [Exact; 2] {
    [decode(parts[0], format(dtype)), if dtype.is_complex() { decode(parts[1], format(dtype)) } else { ZERO }]
}

fn expected_cast([re, im]: [Exact; 2], from: DType, to: DType) -> Parts {
    match format(to) {
        Format::Bool => [u64::from(!is_zero(re) || !is_zero(im)), 0],
        Format::Float(e, f) => [round(re, e, f), if to.is_complex() { round(im, e, f) } else { 0 }],
        Format::Integer { bits, signed } => {
            let (low, high) = range(if signed && bits <= 32 { 32 } else { 64 }, true);
            let high = if to == DType::UInt64 { u64::MAX.into() } else { high };
            let in_route = |whole: &i128| !from.is_differentiable() || (low..=high).contains(whole);
            [truncate(re).filter(in_route).unwrap_or(low) as u64 & (u64::MAX >> (64 - bits)), 0]
        }
    }
}

fn expected_saturating(value: [Exact; 2], from: DType, to: DType) -> Parts {
    let cast = expected_cast(value, from, to);
    match (format(to), value[0]) {
        (Format::Bool, _) => cast,
        (Format::Float(e, f), _) => {
            cast.map(|bits| bits - u64::from(matches!(decode(bits, Format::Float(e, f)), Exact::Infinite { .. })))
        }
        (Format::Integer { .. }, Exact::NaN) => [0, 0],
        (Format::Integer { bits, signed }, Exact::Infinite { negative } | Exact::Finite { negative, .. }) => {
            let (low, high) = range(bits, signed);
            let whole = truncate(value[0]).unwrap_or(if negative { low } else { high });
            [whole.clamp(low, high) as u64 & (u64::MAX >> (64 - bits)), 0]
        }
    }
}

fn fits(value: [Exact; 2], from: DType, to: DType) -> bool {
    let is_finite = |part: Exact| matches!(part, Exact::Finite { .. });
    let keeps_imaginary = to.is_complex() || is_zero(value[1]);
    match format(to) {
        Format::Bool => true,
        Format::Integer { bits, signed } => {
            let (low, high) = range(bits, signed);
            keeps_imaginary && truncate(value[0]).is_some_and(|whole| (low..=high).contains(&whole))
        }
        Format::Float(..) => {
            let cast = exact(expected_cast(value, from, to), to);
            keeps_imaginary && (0..2).all(|part| is_finite(cast[part]) || !is_finite(value[part]))
        }
    }
}

trait Stored: Element {
    fn from_stored(parts: Parts) -> Self;
    fn stored(self) -> Parts;
}

macro_rules! stored {
    ($($ty:ty: |$parts:ident| $from:expr, |$x:ident| $to:expr;)*) => {$(
        #[allow(clippy::unnecessary_cast)]
        impl Stored for $ty {
            fn from_stored($parts: Parts) -> Self { $from }
            fn stored(self) -> Parts { let $x = self; $to }
        }
    )*};
    ($($ty:ty as $unsigned:ty),*) => { stored!($($ty: |p| p[0] as $ty, |x| [x as $unsigned as u64, 0];)*); };
}
stored!(u8 as u8, u16 as u16, u32 as u32, u64 as u64, i8 as u8, i16 as u16, i32 as u32, i64 as u64);
stored! {
    bool: |p| p[0] & 1 == 1, |x| [x.into(), 0];
    f8e4m3: |p| f8e4m3::from_bits(p[0] as u8), |x| [x.to_bits().into(), 0];
    f8e5m2: |p| f8e5m2::from_bits(p[0] as u8), |x| [x.to_bits().into(), 0];
    f16: |p| f16::from_bits(p[0] as u16), |x| [x.to_bits().into(), 0];
    bf16: |p| bf16::from_bits(p[0] as u16), |x| [x.to_bits().into(), 0];
    f32: |p| f32::from_bits(p[0] as u32), |x| [x.to_bits().into(), 0];
    f64: |p| f64::from_bits(p[0]), |x| [x.to_bits(), 0];
    Complex<f32>: |p| Complex::new(f32::from_bits(p[0] as u32), f32::from_bits(p[1] as u32)), |x| [x.re, x.im].map(|part| part.to_bits().into());
    Complex<f64>: |p| Complex::new(f64::from_bits(p[0]), f64::from_bits(p[1])), |x| [x.re, x.im].map(f64::to_bits);
}

/// Powers of two, ties of each narrower format, the neighbours of both, and random values.
fn samples(dtype: DType) -> Vec<Parts> {
    let mut random = Random(dtype as u64);
    let mut values = vec![Exact::NaN, Exact::Infinite { negative: false }, Exact::Infinite { negative: true }];
    let powers =
        [-1074, -150, -149, -134, -126, -25, -24, -14, -1, 0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 62, 63, 64, 127, 128];
    for power in powers.into_iter().filter(|power| dtype.is_differentiable() || (0..=64).contains(power)) {
        for negative in [false, true] {
            let ties = [3, 4, 8, 11, 24, 53]
                .into_iter()
                .flat_map(|bits| [1 << (64 - bits), 3 << (64 - bits), -1 << (63 - bits)]);
            let near =
                |offset: i128| Exact::Finite { negative, mantissa: ((1 << 64) + offset) as u128, exponent: power - 64 };
            values.extend(ties.chain([0]).map(near));
        }
    }
    values.push(ZERO);
    for _ in 0..200 {
        let (mantissa, exponent) = (random.bits().into(), (random.bits() % 70) as i32 - 66);
        values.push(Exact::Finite { negative: random.bits() & 1 == 1, mantissa, exponent });
    }
    let bits = |value| match format(dtype) {
        Format::Float(e, f) => round(value, e, f),
        _ => truncate(value).unwrap_or(0) as u64,
    };
    let mut all: Vec<u64> =
        values.into_iter().map(bits).flat_map(|bits| [bits.wrapping_sub(1), bits, bits.wrapping_add(1)]).collect();
    all.extend((0..200).map(|_| random.bits()));
    let pick = |i: usize| if i.is_multiple_of(4) { all[i * 7 % all.len()] } else { 0 };
    all.iter().enumerate().map(|(i, &re)| [re, pick(i)]).chain([[0, bits(Exact::NaN)], [0, 1]]).collect()
}

#[track_caller]
fn compare(what: &str, from: DType, to: DType, inputs: &[[Exact; 2]], got: &[Parts], expected: &[Parts]) {
    assert_eq!(got.len(), inputs.len());
    let same_nan =
        |bits: u64, wanted: u64| [bits, wanted].iter().all(|&bits| matches!(decode(bits, format(to)), Exact::NaN));
    for ((input, got), wanted) in inputs.iter().zip(got).zip(expected) {
        let agree = got == wanted || (0..2).all(|i| got[i] == wanted[i] || same_nan(got[i], wanted[i]));
        assert!(agree, "{what} {from} to {to} of {input:?}: got {got:x?}, expected {wanted:x?}");
    }
}

fn check_pair<From: Stored, To: Stored>(x: &Tensor<From>, thorough: bool) {
    let (from, to) = (From::DTYPE, To::DTYPE);
    let inputs: Vec<_> = x.to_vec().into_iter().map(|value| exact(value.stored(), from)).collect();
    let parts = |tensor: Tensor<To>| tensor.into_vec().into_iter().map(Stored::stored).collect::<Vec<_>>();
    let expected: Vec<_> = inputs.iter().map(|&value| expected_cast(value, from, to)).collect();
    at_every_level(|level| compare(&format!("{level} cast"), from, to, &inputs, &parts(x.cast()), &expected));
    if !thorough {
        return;
    }
    let saturated: Vec<_> = inputs.iter().map(|&value| expected_saturating(value, from, to)).collect();
    compare("saturating cast", from, to, &inputs, &parts(x.cast_saturating()), &saturated);
    for (value, input) in x.to_vec().into_iter().zip(&inputs).step_by(4) {
        assert_eq!(
            Tensor::new(value).cast_checked::<To>().is_ok(),
            fits(*input, from, to),
            "checked {value:?} to {to}"
        );
    }
}

/// Calls `check::<first, T>(args)` for each dtype `T`.
macro_rules! every_dtype {
    ($check:ident $first:tt $args:tt) => {
        every_dtype!(@each $check $first $args, bool, u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64, Complex<f32>, Complex<f64>, f8e4m3, f8e5m2)
    };
    (@each $check:ident $first:tt $args:tt, $($ty:ty),*) => { $(every_dtype!(@one $check $first $args $ty);)* };
    (@one $check:ident [$($first:ty)?] $args:tt $ty:ty) => { $check::<$($first,)? $ty> $args };
}

fn check_row<From: Stored>(stored: Vec<Parts>, thorough: bool) {
    let x = Tensor::new(stored.into_iter().map(From::from_stored).collect::<Vec<_>>());
    every_dtype!(check_pair[From](&x, thorough));
}

#[test]
fn all_289_pairs_agree_with_exact_arithmetic() {
    fn row<From: Stored>() {
        check_row::<From>(samples(From::DTYPE), true);
    }
    every_dtype!(row [] ());
}

/// One value beyond i32 changes the loop that casts its neighbours.
#[test]
fn floats_cast_alike_with_and_without_a_huge_neighbour() {
    fn row<From: Stored>() {
        let is_small =
            |parts: &Parts| truncate(exact(*parts, From::DTYPE)[0]).is_some_and(|whole| whole.abs() < 1 << 31);
        let (small, huge): (Vec<_>, Vec<_>) = samples(From::DTYPE).into_iter().partition(is_small);
        check_row::<From>([&small[..70], &huge[..1], &small[70..99]].concat(), false);
        check_row::<From>(small, false);
    }
    row::<bf16>();
    row::<f32>();
    row::<f64>();
}

#[test]
fn every_half_value_casts_exactly() {
    let all = || (0..=0xffff).map(|bits| [bits, 0]).collect();
    check_row::<f16>(all(), false);
    check_row::<bf16>(all(), false);
}

#[test]
fn every_float8_value_casts_exactly() {
    let all = || (0..=0xff).map(|bits| [bits, 0]).collect();
    check_row::<f8e4m3>(all(), true);
    check_row::<f8e5m2>(all(), true);
}

#[test]
fn every_tie_between_narrow_values_rounds_once() {
    fn check<Half: Stored>() {
        let values = (0..(1u64 << (8 * size_of::<Half>() - 1)) - 1)
            .map(|bits| decode(bits, format(Half::DTYPE)))
            .filter_map(|value| match value {
                Exact::Finite { mantissa, exponent, .. } => Some(Exact::Finite {
                    negative: mantissa % 3 == 0,
                    mantissa: 2 * mantissa + 1,
                    exponent: exponent - 1,
                }),
                _ => None,
            });
        let around = |e, f| values.clone().map(move |tie| round(tie, e, f)).flat_map(|bits| [bits - 1, bits, bits + 1]);
        check_pair::<f32, Half>(
            &Tensor::new(around(8, 23).map(|bits| f32::from_bits(bits as u32)).collect::<Vec<_>>()),
            false,
        );
        check_pair::<f64, Half>(&Tensor::new(around(11, 52).map(f64::from_bits).collect::<Vec<_>>()), false);
    }
    check::<f16>();
    check::<bf16>();
    check::<f8e4m3>();
    check::<f8e5m2>();
}

#[test]
fn reported_faults() {
    let floats = |values: &[f32]| Tensor::new(values);
    assert_eq!(floats(&[-7.9, -0.9, 260.5]).byte().to_vec(), [249, 0, 4]);
    let wild = floats(&[f32::NAN, f32::INFINITY, 2.5e9]);
    assert_eq!((wild.int().to_vec(), wild.short().to_vec()), (vec![i32::MIN; 3], vec![0; 3]));
    let wide = Tensor::new(2f64.powi(32) + 7.0);
    assert_eq!((wide.byte().item(), wide.char().item()), (7, 0));
    let tiny = 0.5f32.powi(25);
    assert_eq!(floats(&[1026.5, 1027.5, tiny, 3.0 * tiny]).half().float().to_vec(), [1026.0, 1028.0, 0.0, 4.0 * tiny]);
    assert_eq!(floats(&[65510.0, 65519.0, 65520.0]).half().float().to_vec(), [65504.0, 65504.0, f32::INFINITY]);
    let twice = Tensor::new([1.0 + 0.5f64.powi(11) + 0.5f64.powi(30), 65519.999]);
    assert_eq!(twice.half().double().to_vec(), [1.0009765625, 65504.0]);
    assert_eq!(Tensor::new(16_842_753i32).bfloat16().int().item(), 16_908_288);
    let z = Tensor::new([Complex::new(0f32, 0.0), Complex::new(0.0, 2.0), Complex::new(300.7, -1.0)]);
    assert_eq!((z.bool().to_vec(), z.byte().to_vec()), (vec![false, true, true], vec![0, 0, 44]));
}

#[test]
fn gradients_cross_every_differentiable_pair() {
    fn pair<From: Differentiable, To: Differentiable>() {
        let x = to_tensor::<From>([1.5, -2.0]).with_grad();
        let upstream = Tensor::new([Complex::new(3f64, 4.0), Complex::new(-0.5, 1.0)]);
        x.cast::<To>().backward_with(&upstream.cast());
        let expected =
            if From::DTYPE.is_complex() && To::DTYPE.is_complex() { upstream } else { upstream.real().cdouble() };
        assert_eq!(x.grad().unwrap().cdouble().to_vec(), expected.to_vec(), "{} to {}", From::DTYPE, To::DTYPE);
    }
    fn row<From: Differentiable>() {
        every_dtype!(@each pair [From] (), f16, bf16, f32, f64, Complex<f32>, Complex<f64>);
    }
    every_dtype!(@each row [] (), f16, bf16, f32, f64, Complex<f32>, Complex<f64>);
}

#[test]
fn no_gradient_leaks_through_an_integer() {
    let x = Tensor::<f32>::new(1.5).with_grad();
    (x.int().float() * &x).backward();
    assert_eq!(x.grad().unwrap().item(), 1.0);
}

#[test]
fn a_saturated_value_has_no_gradient() {
    let x = Tensor::<f32>::new([1.0, 1e6]).with_grad();
    x.cast_saturating::<f16>().backward_with(&Tensor::ones([2]));
    assert_eq!(x.grad().unwrap().to_vec(), [1.0, 0.0]);
}

#[test]
fn a_checked_cast_names_the_value_and_its_place() {
    let error = Tensor::<f32>::new([[1.0, 2.0], [300.5, 4.0]]).cast_checked::<u8>().unwrap_err();
    assert_says(error, &["300.5", "uint8", "[1, 0]", "0 to 255"]);
}

#[test]
fn a_cast_to_the_same_dtype_shares_memory() {
    let x = Tensor::<f32>::ones([4]);
    assert_eq!(x.float().as_slice().unwrap().as_ptr(), x.as_slice().unwrap().as_ptr());
}

#[test]
fn bitcast_keeps_bits_and_never_makes_an_invalid_bool() {
    assert_eq!(Tensor::new([0u8, 1, 2, 255]).bitcast::<bool>().byte().to_vec(), [0, 1, 1, 1]);
    assert_eq!(Tensor::new([true, false]).bitcast::<i8>().to_vec(), [1, 0]);
    assert_eq!(Tensor::new(f16::ONE).bitcast::<bf16>().item().to_bits(), 0x3c00);
    let z = Tensor::new([Complex::new(1f32, -2.0)]);
    let bits = u64::from_ne_bytes([1f32.to_ne_bytes(), (-2f32).to_ne_bytes()].concat().try_into().unwrap());
    assert_eq!(z.bitcast::<u64>().to_vec(), [bits]);
    assert_eq!(z.bitcast::<f64>().bitcast::<Complex<f32>>().to_vec(), z.to_vec());
    let tracked = Tensor::new(f16::ONE).with_grad().bitcast::<bf16>();
    assert_says(tracked.try_backward().unwrap_err(), &["bitcast", "no gradient", "casts.rs"]);
}
