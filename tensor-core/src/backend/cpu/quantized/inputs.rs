//! Rounds the inputs of a product to 8 bits.

use crate::backend::cpu::vectorize::Vectorized;
use crate::dtype::level::Isa;
use std::mem::MaybeUninit;

/// The inputs that share a scale.
pub const SPAN: usize = 32;

/// [`SPAN`] inputs, each of which is `scale * code`. No code is -128, unless the scale is not finite.
#[repr(C)]
pub struct Input {
    codes: [i8; SPAN],
    scale: f32,
    /// For the first half, the second and both. For weights with least values it is the bits of the inputs' sum, and for
    /// the others what takes the code of 0 out of a dot product, exactly.
    offsets: [u32; 3],
}

impl Input {
    /// # Safety
    /// `this` is valid, and `word` is below 8.
    #[inline(always)]
    pub unsafe fn word(this: *const Input, word: usize) -> u32 {
        // SAFETY: the caller's. The codes come first, and the other fields align them.
        u32::from_le(unsafe { this.cast::<u32>().wrapping_add(word).read() })
    }

    /// # Safety
    /// `this` is valid.
    #[inline(always)]
    pub unsafe fn scale_and_offset(this: *const Input, part: usize) -> (f32, u32) {
        // SAFETY: the caller's.
        let Input { scale, offsets, .. } = unsafe { this.read() };
        (scale, offsets[part])
    }
}

pub struct Round<'a> {
    pub from: &'a [[f32; SPAN]],
    pub to: &'a mut [MaybeUninit<Input>],
    /// The weights' code of 0, as an unsigned one.
    pub zero: Option<u8>,
}

impl Vectorized for Round<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        /// Beside it an f32 has steps of 1, so an addition rounds to nearest even and leaves the code in the low bits.
        const BESIDE: f32 = 12_582_912.0;
        for (values, to) in self.from.iter().zip(self.to) {
            // As bits, NaN is the greatest.
            let mut most = 0;
            for value in values {
                most = value.abs().to_bits().max(most);
            }
            let (top, scale) = (f32::from_bits(most.max(1)), f32::from_bits(most) / 127.0);
            let (mut codes, mut sums) = ([0; SPAN], [0i32; 2]);
            for (code, value) in codes.iter_mut().zip(values) {
                *code = (value / top * 127.0 + BESIDE).to_bits() as i8;
            }
            for (sum, half) in sums.iter_mut().zip(codes.as_chunks::<16>().0) {
                for &code in half {
                    *sum = sum.wrapping_add(code.into());
                }
            }
            let offset = |sum: i32| match self.zero {
                Some(zero) => sum.wrapping_mul(zero.into()).wrapping_neg() as u32,
                None => (scale * sum as f32).to_bits(),
            };
            let offsets = [offset(sums[0]), offset(sums[1]), offset(sums[0].wrapping_add(sums[1]))];
            to.write(Input { codes, scale, offsets });
        }
    }
}
