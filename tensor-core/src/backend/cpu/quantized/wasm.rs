//! Four rows in one of WebAssembly's vectors. The compiler finds its float loops by itself, but not these dot products.

use super::lanes::{Dot, Floats, WordVector, inlined};
use super::loops::compile;
use crate::backend::cpu::memory::load;
use crate::backend::cpu::simd::{Access, Portable, Simd};
use crate::dtype::Quantization;
use half::f16;
use std::arch::wasm32::*;

type V = v128;

impl WordVector for V {
    type Float = Portable<f32, 4>;

    inlined! { unsafe:
        @unsafe fn words(first: *const u8, stride: usize) -> [V; 4] {
            let row = |row: usize| load::<V>(first.wrapping_add(row.wrapping_mul(stride)));
            let zip = |a, b| (u32x4_shuffle::<0, 4, 1, 5>(a, b), u32x4_shuffle::<2, 6, 3, 7>(a, b));
            let (ac, bd) = (zip(row(0), row(2)), zip(row(1), row(3)));
            let (low, high) = (zip(ac.0, bd.0), zip(ac.1, bd.1));
            [low.0, low.1, high.0, high.1]
        }
        @unsafe fn halves(first: *const u8, stride: usize) -> Floats<V> {
            let at = |row: usize| load::<f16>(first.wrapping_add(row.wrapping_mul(stride)));
            Simd(Access::<f16>::load([at(0), at(1), at(2), at(3)].as_ptr()))
        }
        fn splat(word: u32) -> V { u32x4_splat(word) }
        fn add(self, other: V) -> V { u32x4_add(self, other) }
        fn and(self, mask: u32) -> V { v128_and(self, u32x4_splat(mask)) }
        fn or(self, other: V) -> V { v128_or(self, other) }
        fn left(self, bits: usize) -> V { u32x4_shl(self, bits as u32) }
        fn right(self, bits: usize) -> V { u32x4_shr(self, bits as u32) }
        fn float(self) -> Floats<V> { Simd(Portable(std::mem::transmute::<V, [f32; 4]>(f32x4_convert_i32x4(self)))) }
    }
}

/// Widens the even bytes and the odd ones where they are, so that each product stays in its row's lane. Unsigned codes
/// are below 128, so they read the same as signed ones.
struct EvenAndOdd<const SHIFTED: bool>;

impl<const SHIFTED: bool> Dot<V> for EvenAndOdd<SHIFTED> {
    const SHIFTED: bool = SHIFTED;

    inlined! { unsafe:
        fn add(sums: V, codes: V, inputs: V) -> V {
            let (even, odd) = (|bytes| i16x8_shr(i16x8_shl(bytes, 8), 8), |bytes| i16x8_shr(bytes, 8));
            let products = i32x4_add(i32x4_dot_i16x8(even(codes), even(inputs)), i32x4_dot_i16x8(odd(codes), odd(inputs)));
            i32x4_add(sums, products)
        }
    }
}

compile!(mod simd128<V>: loops::unpack, [EvenAndOdd<true>, EvenAndOdd<true>, EvenAndOdd<true>, EvenAndOdd<false>]);
