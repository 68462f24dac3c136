//! Vectors with one row of weights in each 32-bit lane, and their portable form.
//!
//! With a row to a lane, a block's scales are vectors too, and no sum ever crosses lanes.

use crate::backend::cpu::memory::load;
use crate::dtype::convert::convert;
use half::f16;

/// Invariant: code that is generic over one only ever runs on a CPU that has its instructions.
pub trait Lanes: Copy {
    const COUNT: usize;
    /// `COUNT` of f32.
    type Floats: Copy;

    /// Four words from each of `COUNT` rows that lie `stride` bytes apart.
    ///
    /// # Safety
    /// Each row has those 16 bytes.
    unsafe fn words(first: *const u8, stride: usize) -> [Self; 4];
    /// Likewise one f16 from each row.
    ///
    /// # Safety
    /// Each row has those 2 bytes.
    unsafe fn halves(first: *const u8, stride: usize) -> Self::Floats;
    fn splat(word: u32) -> Self;
    fn add(self, other: Self) -> Self;
    fn and(self, mask: u32) -> Self;
    fn or(self, other: Self) -> Self;
    fn left(self, bits: usize) -> Self;
    fn right(self, bits: usize) -> Self;
    /// The value of each lane as an i32.
    fn float(self) -> Self::Floats;

    fn floats(value: f32) -> Self::Floats;
    fn plus(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn times(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
}

/// A way to sum the products of a lane's four codes and four signed inputs.
pub trait Dot<V> {
    /// Whether it reads the codes as unsigned, so that the inputs' offset applies.
    const SHIFTED: bool = true;

    fn add(sums: V, codes: V, inputs: V) -> V;

    /// The sums as i32.
    #[inline(always)]
    fn finish(sums: V) -> V {
        sums
    }
}

/// Writes methods that are all `#[inline(always)]`. Their bodies may call the instructions of a [`Lanes`], and
/// those marked `@unsafe` may follow their pointer.
macro_rules! inlined {
    (unsafe: $($(@$unsafe:ident)? fn $name:ident($($parameter:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        $($unsafe)? fn $name($($parameter)*) -> $result {
            // SAFETY: the invariant of `Lanes`, and the caller's word.
            unsafe { $body }
        }
    )*};
}
pub(super) use inlined;

impl Lanes for u32 {
    const COUNT: usize = 1;
    type Floats = f32;

    inlined! { unsafe:
        @unsafe fn words(first: *const u8, _: usize) -> [u32; 4] {
            let [a, b, c, d]: [u32; 4] = load(first);
            [u32::from_le(a), u32::from_le(b), u32::from_le(c), u32::from_le(d)]
        }
        @unsafe fn halves(first: *const u8, _: usize) -> f32 { convert(f16::from_bits(u16::from_le(load(first)))) }
        fn splat(word: u32) -> u32 { word }
        fn add(self, other: u32) -> u32 { self.wrapping_add(other) }
        fn and(self, mask: u32) -> u32 { self & mask }
        fn or(self, other: u32) -> u32 { self | other }
        fn left(self, bits: usize) -> u32 { self.wrapping_shl(bits as u32) }
        fn right(self, bits: usize) -> u32 { self.wrapping_shr(bits as u32) }
        fn float(self) -> f32 { self as i32 as f32 }
        fn floats(value: f32) -> f32 { value }
        fn plus(a: f32, b: f32) -> f32 { a + b }
        fn times(a: f32, b: f32) -> f32 { a * b }
        fn mul_add(a: f32, b: f32, c: f32) -> f32 { a * b + c }
    }
}

/// Byte by byte. Unsigned codes are below 128, so they read the same as signed ones.
pub struct Portable<const SHIFTED: bool>;

impl<const SHIFTED: bool> Dot<u32> for Portable<SHIFTED> {
    const SHIFTED: bool = SHIFTED;

    #[inline(always)]
    fn add(sums: u32, codes: u32, inputs: u32) -> u32 {
        let product =
            |bits: u32| i32::from((codes >> bits) as i8).wrapping_mul(i32::from((inputs >> bits) as i8)) as u32;
        sums.wrapping_add(product(0)).wrapping_add(product(8)).wrapping_add(product(16)).wrapping_add(product(24))
    }
}
