//! The cast rules, for one element. All are free of branches once inlined, so that loops vectorise.
//!
//! A source widens exactly to one of a few carriers, and a target says how it is made from each. That
//! gives the whole matrix from one row per dtype, with one rounding per cast.

use super::{f8e4m3, f8e5m2};
use half::{bf16, f16};
use num_complex::Complex;

/// Casts one element.
#[inline(always)]
pub fn convert<From: Convert, To: Convert>(x: From) -> To {
    From::convert_to(x)
}

/// A dtype's row and column of the cast matrix. It also seals `Element`.
///
/// Generic code sees these methods, so their names keep clear of those in `num_traits::FromPrimitive`.
pub trait Convert: Copy {
    fn convert_to<To: Convert>(x: Self) -> To;
    fn cast_from_i32(x: i32) -> Self;
    fn cast_from_u32(x: u32) -> Self;
    fn cast_from_i64(x: i64) -> Self;
    fn cast_from_u64(x: u64) -> Self;
    fn cast_from_f32(x: f32) -> Self;
    fn cast_from_f64(x: f64) -> Self;

    /// From an integer of 16 bits or fewer, which f32 holds exactly.
    #[inline(always)]
    fn cast_from_short(x: i32) -> Self {
        Self::cast_from_i32(x)
    }

    #[inline(always)]
    fn cast_from_parts<Part: Convert>(re: Part, _im: Part) -> Self {
        convert(re)
    }
}

macro_rules! row {
    ($ty:ty, |$x:ident| $to:expr, integers: $integer:expr, floats: $float:expr $(, $more:item)*) => {
        row!($ty, |$x| $to, [$integer, $integer, $integer, $integer, $float, $float] $(, $more)*);
    };
    ($ty:ty, |$x:ident| $to:expr, [$i32:expr, $u32:expr, $i64:expr, $u64:expr, $f32:expr, $f64:expr] $(, $more:item)*) => {
        #[allow(clippy::unnecessary_cast)]
        impl Convert for $ty {
            #[inline(always)] fn convert_to<To: Convert>($x: Self) -> To { $to }
            #[inline(always)] fn cast_from_i32($x: i32) -> Self { $i32 }
            #[inline(always)] fn cast_from_u32($x: u32) -> Self { $u32 }
            #[inline(always)] fn cast_from_i64($x: i64) -> Self { $i64 }
            #[inline(always)] fn cast_from_u64($x: u64) -> Self { $u64 }
            #[inline(always)] fn cast_from_f32($x: f32) -> Self { $f32 }
            #[inline(always)] fn cast_from_f64($x: f64) -> Self { $f64 }
            $(#[inline(always)] $more)*
        }
    };
}

row!(bool, |x| To::cast_from_short(x.into()), integers: x != 0, floats: x != 0.0,
    fn cast_from_parts<Part: Convert>(re: Part, im: Part) -> bool { convert::<_, bool>(re) | convert::<_, bool>(im) });
// An f32 outside i32 is a multiple of 256, so its low byte is 0 by either route, and i32 is the fast one.
row!(u8, |x| To::cast_from_short(x.into()), [x as u8, x as u8, x as u8, x as u8, x.to_i32() as u8, x.to_i64() as u8]);
row!(u16, |x| To::cast_from_short(x.into()), integers: x as u16, floats: x.to_i64() as u16);
row!(u32, |x| To::cast_from_u32(x), integers: x as u32, floats: x.to_i64() as u32);
row!(u64, |x| To::cast_from_u64(x), integers: x as u64, floats: x.to_u64());
row!(i8, |x| To::cast_from_short(x.into()), integers: x as i8, floats: x.to_i32() as i8);
row!(i16, |x| To::cast_from_short(x.into()), integers: x as i16, floats: x.to_i32() as i16);
row!(i32, |x| To::cast_from_i32(x), integers: x as i32, floats: x.to_i32());
row!(i64, |x| To::cast_from_i64(x), integers: x as i64, floats: x.to_i64());
row!(f32, |x| To::cast_from_f32(x), integers: x as f32, floats: x as f32);
row!(f64, |x| To::cast_from_f64(x), integers: x as f64, floats: x as f64);
row!(f16, |x| To::cast_from_f32(widen_f16(x)), integers: narrow_f16(odd(x)), floats: narrow_f16(odd(x)),
    fn cast_from_short(x: i32) -> Self { narrow_f16(x as f32) });
row!(bf16, |x| To::cast_from_f32(widen_bf16(x)), integers: narrow_bf16(odd(x)), floats: narrow_bf16(odd(x)),
    fn cast_from_short(x: i32) -> Self { narrow_bf16(x as f32) });
row!(f8e4m3, |x| To::cast_from_f32(widen_f8e4m3(x)), integers: narrow_f8e4m3(odd(x)), floats: narrow_f8e4m3(odd(x)));
row!(f8e5m2, |x| To::cast_from_f32(widen_f8e5m2(x)), integers: narrow_f8e5m2(odd(x)), floats: narrow_f8e5m2(odd(x)));
row!(Complex<f32>, |x| To::cast_from_parts(x.re, x.im), integers: Complex::new(x as f32, 0.0), floats: Complex::new(x as f32, 0.0),
    fn cast_from_parts<Part: Convert>(re: Part, im: Part) -> Self { Complex::new(convert(re), convert(im)) });
row!(Complex<f64>, |x| To::cast_from_parts(x.re, x.im), integers: Complex::new(x as f64, 0.0), floats: Complex::new(x as f64, 0.0),
    fn cast_from_parts<Part: Convert>(re: Part, im: Part) -> Self { Complex::new(convert(re), convert(im)) });

/// An f32 that was rounded to odd, at 13 bits or more. Rounding it on to a narrower float gives what one rounding would have,
/// because its last bit remembers whether anything was cut off.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct RoundedToOdd(f32);

row!(
    RoundedToOdd,
    |x| To::cast_from_f32(x.0),
    [
        RoundedToOdd::cast_from_f64(x.into()),
        RoundedToOdd::cast_from_f64(x.into()),
        RoundedToOdd::cast_from_f64(
            (if x.unsigned_abs() >> 53 == 0 { x } else { fold_low_bits(x as u64) as i64 }) as f64
        ),
        RoundedToOdd::cast_from_f64((if x >> 53 == 0 { x } else { fold_low_bits(x) }) as f64),
        RoundedToOdd(x),
        {
            // With so few bits, f32 holds exactly every value that some narrow float does not round to zero or infinity.
            const CUT: u64 = (1 << 40) - 1;
            let bits = x.to_bits();
            RoundedToOdd(f64::from_bits((bits | (bits & CUT).wrapping_add(CUT)) & !CUT) as f32)
        }
    ],
    fn cast_from_short(x: i32) -> RoundedToOdd {
        RoundedToOdd(x as f32)
    }
);

#[inline(always)]
fn odd<T: Convert>(x: T) -> f32 {
    convert::<T, RoundedToOdd>(x).0
}

/// Rounds to an odd multiple of 2^11, which f64 holds exactly.
#[inline(always)]
fn fold_low_bits(x: u64) -> u64 {
    (x | (x & 0x7ff).wrapping_add(0x7ff)) & !0x7ff
}

/// Truncation as x86 does it, on every CPU: NaN and what is out of range give `MIN`.
trait Truncate {
    fn to_i32(self) -> i32;
    fn to_i64(self) -> i64;
    fn to_u64(self) -> u64;
}

macro_rules! truncate {
    ($($float:ty),*) => {$(
        impl Truncate for $float {
            #[inline(always)]
            fn to_i32(self) -> i32 {
                // SAFETY: the test keeps the value in range; what it leaves out at the low end gives `MIN` anyway.
                if self.abs() < -(i32::MIN as $float) { unsafe { self.to_int_unchecked() } } else { i32::MIN }
            }

            #[inline(always)]
            fn to_i64(self) -> i64 {
                // SAFETY: as above.
                if self.abs() < -(i64::MIN as $float) { unsafe { self.to_int_unchecked() } } else { i64::MIN }
            }

            #[inline(always)]
            fn to_u64(self) -> u64 {
                const TOP: $float = (1u64 << 63) as $float;
                let upper = (TOP..2.0 * TOP).contains(&self);
                (if upper { self - 2.0 * TOP } else { self }).to_i64() as u64
            }
        }
    )*};
}
truncate!(f32, f64);

#[inline(always)]
fn widen_bf16(x: bf16) -> f32 {
    f32::from_bits(u32::from(x.to_bits()) << 16)
}

#[inline(always)]
fn narrow_bf16(x: f32) -> bf16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff).wrapping_add((bits >> 16) & 1) >> 16;
    bf16::from_bits(if x.is_nan() { 0x7fc0 } else { rounded as u16 })
}

/// What separates the exponents of f32 and f16, in an f32's bits.
const REBIAS: u32 = (127 - 15) << 23;

#[inline(always)]
fn widen_f16(x: f16) -> f32 {
    let bits = u32::from(x.to_bits());
    let magnitude = bits & 0x7fff;
    let subnormal = (magnitude as i32 as f32 * (1.0 / 16_777_216.0)).to_bits();
    let normal = (magnitude << 13).wrapping_add(if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS });
    f32::from_bits(((bits & 0x8000) << 16) | if magnitude < 0x0400 { subnormal } else { normal })
}

#[inline(always)]
fn narrow_f16(x: f32) -> f16 {
    let magnitude = x.abs().to_bits();
    // Next to 0.5 an f32 has steps of 2^-24, as a subnormal f16 has, so the addition does the rounding.
    let subnormal = (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = magnitude.wrapping_sub(REBIAS).wrapping_add(0xfff).wrapping_add((magnitude >> 13) & 1) >> 13;
    let finite = if x.abs() < 1.0 / 16_384.0 { subnormal } else { normal.min(0x7c00) };
    f16::from_bits((((x.to_bits() >> 16) & 0x8000) | if x.is_nan() { 0x7e00 } else { finite }) as u16)
}

#[inline(always)]
fn widen_f8e4m3(x: f8e4m3) -> f32 {
    let bits = u32::from(x.to_bits());
    let magnitude = bits & 0x7f;
    let subnormal = (magnitude as i32 as f32 * (1.0 / 512.0)).to_bits();
    let normal = if magnitude == 0x7f { f32::NAN.to_bits() } else { (magnitude << 20).wrapping_add((127 - 7) << 23) };
    f32::from_bits(((bits & 0x80) << 24) | if magnitude < 8 { subnormal } else { normal })
}

#[inline(always)]
fn widen_f8e5m2(x: f8e5m2) -> f32 {
    widen_f16(f16::from_bits(u16::from(x.to_bits()) << 8))
}

#[inline(always)]
fn narrow_f8e4m3(x: f32) -> f8e4m3 {
    f8e4m3::from_bits(narrow_to_byte::<3, 7, 0x7e>(x))
}

#[inline(always)]
fn narrow_f8e5m2(x: f32) -> f8e5m2 {
    f8e5m2::from_bits(narrow_to_byte::<2, 15, 0x7c>(x))
}

/// As [`narrow_f16`], to `FRACTION` bits and an exponent with this `BIAS`. What is too large gets the code `TOP`.
#[inline(always)]
fn narrow_to_byte<const FRACTION: u32, const BIAS: u32, const TOP: u32>(x: f32) -> u8 {
    let (magnitude, cut) = (x.abs().to_bits(), const { 23 - FRACTION });
    let beside = const { (128 - BIAS + 23 - FRACTION) << 23 };
    let subnormal = (x.abs() + f32::from_bits(beside)).to_bits().wrapping_sub(beside);
    let nearly_half = const { (1u32 << (22 - FRACTION)) - 1 }.wrapping_add(magnitude.wrapping_shr(cut) & 1);
    let normal = magnitude.wrapping_sub(const { (127 - BIAS) << 23 }).wrapping_add(nearly_half).wrapping_shr(cut);
    let finite = if magnitude < const { (128 - BIAS) << 23 } { subnormal } else { normal.min(TOP) };
    (((x.to_bits() >> 24) & 0x80) | if x.is_nan() { 0x7f } else { finite }) as u8
}
