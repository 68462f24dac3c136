//! Vectors with one row of weights in each 32-bit lane, and their portable form.
//!
//! With a row to a lane, a block's scales are vectors too, and no sum ever crosses lanes.

use crate::backend::cpu::memory::load;
use crate::backend::cpu::simd::{FloatVector, Portable, Simd, Vector};
use crate::dtype::convert::convert;
use half::f16;

pub type Floats<V> = Simd<<V as WordVector>::Float>;

/// The integer twin of a vector of f32.
///
/// Invariant: code that is generic over one only ever runs on a CPU that has its instructions.
pub trait WordVector: Copy {
    /// The vector of as many f32.
    type Float: FloatVector<Lane = f32>;
    const COUNT: usize = Self::Float::LANES;

    /// Four words from each of `COUNT` rows that lie `stride` bytes apart.
    ///
    /// # Safety
    /// Each row has those 16 bytes.
    unsafe fn words(first: *const u8, stride: usize) -> [Self; 4];
    /// Likewise one f16 from each row.
    ///
    /// # Safety
    /// Each row has those 2 bytes.
    unsafe fn halves(first: *const u8, stride: usize) -> Floats<Self>;
    fn splat(word: u32) -> Self;
    fn add(self, other: Self) -> Self;
    fn and(self, mask: u32) -> Self;
    fn or(self, other: Self) -> Self;
    fn left(self, bits: usize) -> Self;
    fn right(self, bits: usize) -> Self;
    /// The value of each lane as an i32.
    fn float(self) -> Floats<Self>;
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

/// Writes methods that are all `#[inline(always)]`. Their bodies may call the instructions of a [`WordVector`], and
/// those marked `@unsafe` may follow their pointer.
macro_rules! inlined {
    (unsafe: $($(@$unsafe:ident)? fn $name:ident($($parameter:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        $($unsafe)? fn $name($($parameter)*) -> $result {
            // SAFETY: the invariant of `WordVector`, and the caller's word.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_feature = "simd128"))]
pub(super) use inlined;

impl WordVector for u32 {
    type Float = Portable<f32, 1>;

    inlined! { unsafe:
        @unsafe fn words(first: *const u8, _: usize) -> [u32; 4] {
            let [a, b, c, d]: [u32; 4] = load(first);
            [u32::from_le(a), u32::from_le(b), u32::from_le(c), u32::from_le(d)]
        }
        @unsafe fn halves(first: *const u8, _: usize) -> Floats<u32> {
            Simd::splat(convert(f16::from_bits(u16::from_le(load(first)))))
        }
        fn splat(word: u32) -> u32 { word }
        fn add(self, other: u32) -> u32 { self.wrapping_add(other) }
        fn and(self, mask: u32) -> u32 { self & mask }
        fn or(self, other: u32) -> u32 { self | other }
        fn left(self, bits: usize) -> u32 { self.wrapping_shl(bits as u32) }
        fn right(self, bits: usize) -> u32 { self.wrapping_shr(bits as u32) }
        fn float(self) -> Floats<u32> { Simd::splat(self as i32 as f32) }
    }
}

/// Byte by byte. Unsigned codes are below 128, so they read the same as signed ones.
pub struct ByBytes<const SHIFTED: bool>;

impl<const SHIFTED: bool> Dot<u32> for ByBytes<SHIFTED> {
    const SHIFTED: bool = SHIFTED;

    #[inline(always)]
    fn add(sums: u32, codes: u32, inputs: u32) -> u32 {
        let product =
            |bits: u32| i32::from((codes >> bits) as i8).wrapping_mul(i32::from((inputs >> bits) as i8)) as u32;
        sums.wrapping_add(product(0)).wrapping_add(product(8)).wrapping_add(product(16)).wrapping_add(product(24))
    }
}
