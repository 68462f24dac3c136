//! The layout of each kind of block, read for a vector of rows at once. `gpu/kernels/quantized.c` is its twin.

use super::lanes::{Floats, WordVector};
use crate::backend::cpu::simd::Simd;
use crate::dtype::Quantization;
use std::marker::PhantomData;

/// The same block of each of a vector's rows.
#[derive(Clone, Copy)]
pub struct BlockRows<V> {
    first: *const u8,
    stride: usize,
    lanes: PhantomData<V>,
}

/// 16 bytes of each row.
type Words<V> = [V; 4];

/// 16 elements of each row, each of which is `step * (code - ZERO)`, or else `step * code + least`.
pub struct Group<V: WordVector> {
    pub codes: Words<V>,
    pub step: Floats<V>,
    pub least: Option<Floats<V>>,
}

pub trait Format {
    const KIND: Quantization;
    /// The code of 0, or `None` for a format with least values.
    const ZERO: Option<u8>;
    const CODES: Codes;

    /// The group from element `first` of the block on. It reads no byte outside the block.
    fn group<V: WordVector>(block: BlockRows<V>, first: usize) -> Group<V>;
}

/// What a dot product must know of a format.
#[derive(Clone, Copy)]
pub enum Codes {
    /// Below 16, with one step for 32 of them.
    Nibbles,
    /// Below 32, summed 16 at a time.
    Small,
    /// Below 64, summed 16 at a time.
    Large,
    /// Signed bytes, with one step for 32 of them.
    Signed,
}

impl Codes {
    pub const fn by_halves(self) -> bool {
        matches!(self, Codes::Small | Codes::Large)
    }
}

macro_rules! each {
    (|$i:ident| $word:expr) => { each!(@ $i $word; 0 1 2 3) };
    (@ $i:ident $word:expr; $($at:literal)*) => { [$({ let $i: usize = $at; $word }),*] };
}

impl<V: WordVector> BlockRows<V> {
    /// # Safety
    /// `V::COUNT` blocks lie `stride` apart from `first` on, of the format that is going to read them.
    #[inline(always)]
    pub unsafe fn new(first: *const u8, stride: usize) -> Self {
        BlockRows { first, stride, lanes: PhantomData }
    }

    #[inline(always)]
    fn words(self, at: usize) -> Words<V> {
        // SAFETY: the contracts of `new` and `Format::group`.
        unsafe { V::words(self.first.wrapping_add(at), self.stride) }
    }

    #[inline(always)]
    fn half(self, at: usize) -> Floats<V> {
        // SAFETY: as in `words`.
        unsafe { V::halves(self.first.wrapping_add(at), self.stride) }
    }

    /// The 16 fields of `bits` bits from number `first` on. From byte `at`, each `run` of bytes holds one field in the
    /// lowest bits of each byte, then the next fields in the bits above, and so on.
    #[inline(always)]
    fn fields(self, at: usize, bits: usize, run: usize, first: usize) -> Words<V> {
        let (layer, layers) = (first / run, 8 / bits);
        let words = self.words(at + layer / layers * run + first % run);
        each!(|i| words[i].right(layer % layers * bits).and(((1 << bits) - 1) * 0x0101_0101))
    }
}

/// Puts byte `at`, and what follows it in its word, in the low bits.
#[inline(always)]
fn from<V: WordVector>(words: &Words<V>, at: usize) -> V {
    words[at / 4 % 4].right(at % 4 * 8)
}

#[inline(always)]
fn joined<V: WordVector>(low: Words<V>, bits: usize, high: Words<V>) -> Words<V> {
    each!(|i| low[i].or(high[i].left(bits)))
}

#[inline(always)]
fn negated<V: WordVector>(unit: Floats<V>, number: V) -> Option<Floats<V>> {
    Some(unit * Simd::splat(-1.0) * number.float())
}

/// From byte `at`: the fifth bit of each of 32 elements in order, then their lower four bits.
#[inline(always)]
fn five_bits<V: WordVector>(block: BlockRows<V>, at: usize, first: usize) -> Words<V> {
    let fifths = from(&block.words(0), at + first / 8);
    let spread = each!(|i| {
        let four = fifths.right(4 * i).and(15);
        let twice = four.or(four.left(7));
        twice.or(twice.left(14)).and(0x0101_0101)
    });
    joined(block.fields(at + 4, 4, 16, first), 4, spread)
}

/// Q4_K and Q5_K start with two units, and twelve bytes of 6-bit numbers: the step and the negated least value of each
/// 32 elements. Those of the last four have their upper bits above those of the first four.
#[inline(always)]
fn with_six_bit_scales<V: WordVector>(block: BlockRows<V>, first: usize, codes: Words<V>) -> Group<V> {
    let (head, at) = (block.words(0), first / 32 % 4 * 8);
    let (step, least, rest) = (head[1].right(at), head[2].right(at), head[3].right(at));
    let (step, least) = match first {
        ..128 => (step.and(63), least.and(63)),
        _ => (step.right(2).and(48).or(rest.and(15)), least.right(2).and(48).or(rest.right(4).and(15))),
    };
    Group { codes, step: block.half(0) * step.float(), least: negated(block.half(2), least) }
}

macro_rules! formats {
    ($($kind:ident: $codes:ident, zero = $zero:expr, |$block:ident, $first:ident| $group:expr;)*) => {
        $(
            #[allow(non_camel_case_types)]
            pub struct $kind;

            impl Format for $kind {
                const KIND: Quantization = Quantization::$kind;
                const ZERO: Option<u8> = $zero;
                const CODES: Codes = Codes::$codes;

                #[inline(always)]
                fn group<V: WordVector>($block: BlockRows<V>, $first: usize) -> Group<V> {
                    $group
                }
            }
        )*

        /// `with_format!(kind, |F| expression)` is the expression with `F` as the format of that kind.
        macro_rules! with_format {
            ($of:expr, |$F:ident| $expression:expr) => {
                match $of {
                    $($crate::dtype::Quantization::$kind => {
                        type $F = $crate::backend::cpu::quantized::formats::$kind;
                        $expression
                    })*
                }
            };
        }
        pub(super) use with_format;
    };
}

formats! {
    Q4_0: Nibbles, zero = Some(8), |block, first| {
        Group { codes: block.fields(2, 4, 16, first), step: block.half(0), least: None }
    };
    Q4_1: Nibbles, zero = None, |block, first| {
        Group { codes: block.fields(4, 4, 16, first), step: block.half(0), least: Some(block.half(2)) }
    };
    Q5_0: Small, zero = Some(16), |block, first| {
        Group { codes: five_bits(block, 2, first), step: block.half(0), least: None }
    };
    Q5_1: Small, zero = None, |block, first| {
        Group { codes: five_bits(block, 4, first), step: block.half(0), least: Some(block.half(2)) }
    };
    Q8_0: Signed, zero = Some(0), |block, first| {
        Group { codes: block.words(2 + first), step: block.half(0), least: None }
    };
    // A byte of step and least value for each group, 64 bytes of codes, and the units of the two.
    Q2_K: Small, zero = None, |block, first| {
        let both = from(&block.words(0), first / 16);
        let least = negated(block.half(82), both.right(4).and(15));
        Group { codes: block.fields(16, 2, 32, first), step: block.half(80) * both.and(15).float(), least }
    };
    // 32 bytes of third bits, 64 of lower bits, the lower four and the upper two bits of each step, and their unit.
    Q3_K: Small, zero = Some(4), |block, first| {
        let (tail, group) = (block.words(92), first / 16);
        let low = from(&tail, 4 + group % 8).right(group / 8 * 4).and(15);
        let high = from(&tail, 12 + group % 4).right(group / 4 * 2).and(3);
        let codes = joined(block.fields(32, 2, 32, first), 2, block.fields(0, 1, 32, first));
        let step = block.half(108) * (low.or(high.left(4)).float() + Simd::splat(-32.0));
        Group { codes, step, least: None }
    };
    Q4_K: Nibbles, zero = None, |block, first| with_six_bit_scales(block, first, block.fields(16, 4, 32, first));
    // 32 bytes of fifth bits come before the others.
    Q5_K: Small, zero = None, |block, first| {
        with_six_bit_scales(block, first, joined(block.fields(48, 4, 32, first), 4, block.fields(16, 1, 32, first)))
    };
    // 128 bytes of lower bits, 64 of upper bits, a signed step for each group, and their unit.
    Q6_K: Large, zero = Some(32), |block, first| {
        let top = from(&block.words(192), first / 16).left(24).float();
        let step = block.half(208) * (top * Simd::splat(1.0 / 16_777_216.0));
        Group { codes: joined(block.fields(0, 4, 64, first), 4, block.fields(128, 2, 32, first)), step, least: None }
    };
}
