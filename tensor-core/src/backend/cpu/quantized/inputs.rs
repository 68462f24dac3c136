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
    /// Of the inputs in the first half, in the second, and in both.
    sums: [f32; 3],
}

impl Input {
    /// # Safety
    /// `this` is valid, and `word` is below 8.
    #[inline(always)]
    pub unsafe fn word(this: *const Input, word: usize) -> u32 {
        // SAFETY: the caller's. The codes come first, and the floats align them.
        u32::from_le(unsafe { this.cast::<u32>().wrapping_add(word).read() })
    }

    /// # Safety
    /// `this` is valid.
    #[inline(always)]
    pub unsafe fn scale_and_sum(this: *const Input, sum: usize) -> (f32, f32) {
        // SAFETY: the caller's.
        let Input { scale, sums, .. } = unsafe { this.read() };
        (scale, sums[sum])
    }
}

pub struct Round<'a>(pub &'a [[f32; SPAN]], pub &'a mut [MaybeUninit<Input>]);

impl Vectorized for Round<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        /// Beside it an f32 has steps of 1, so an addition rounds to nearest even and leaves the code in the low bits.
        const BESIDE: f32 = 12_582_912.0;
        for (values, to) in self.0.iter().zip(self.1) {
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
            let [low, high] = [sums[0] as f32, sums[1] as f32];
            to.write(Input { codes, scale, sums: [scale * low, scale * high, scale * (low + high)] });
        }
    }
}
