//! GGUF's quantized kinds: blocks of small integers, with scales in f16.

use half::f16;
use std::io::{self, Read};

pub(super) struct Scheme {
    /// The elements and the bytes of a block.
    pub(super) elements: usize,
    pub(super) bytes: usize,
    decode: fn(&[u8], &mut [f32]),
}

pub(super) const Q4_0: Scheme = Scheme { elements: 32, bytes: 18, decode: q4_0 };
pub(super) const Q4_1: Scheme = Scheme { elements: 32, bytes: 20, decode: q4_1 };
pub(super) const Q5_0: Scheme = Scheme { elements: 32, bytes: 22, decode: q5_0 };
pub(super) const Q5_1: Scheme = Scheme { elements: 32, bytes: 24, decode: q5_1 };
pub(super) const Q8_0: Scheme = Scheme { elements: 32, bytes: 34, decode: q8_0 };
pub(super) const Q2_K: Scheme = Scheme { elements: 256, bytes: 84, decode: q2_k };
pub(super) const Q3_K: Scheme = Scheme { elements: 256, bytes: 110, decode: q3_k };
pub(super) const Q4_K: Scheme = Scheme { elements: 256, bytes: 144, decode: q4_k };
pub(super) const Q5_K: Scheme = Scheme { elements: 256, bytes: 176, decode: q5_k };
pub(super) const Q6_K: Scheme = Scheme { elements: 256, bytes: 210, decode: q6_k };

impl Scheme {
    /// Fills `out` with whole blocks, as little-endian f32.
    pub(super) fn dequantize(&self, from: &mut dyn Read, out: &mut [u8]) -> io::Result<()> {
        const AT_A_TIME: usize = 512;
        let (mut blocks, mut values) = (Vec::new(), vec![0.0; self.elements]);
        for out in out.as_chunks_mut().0.chunks_mut(AT_A_TIME * self.elements) {
            blocks.resize(out.len() / self.elements * self.bytes, 0);
            from.read_exact(&mut blocks)?;
            for (block, out) in blocks.chunks_exact(self.bytes).zip(out.chunks_exact_mut(self.elements)) {
                (self.decode)(block, &mut values);
                out.iter_mut().zip(&values).for_each(|(out, value)| *out = value.to_le_bytes());
            }
        }
        Ok(())
    }
}

fn scale(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// The `N` fields of `bits` bits from number `first` on. Each `run` of bytes holds one field in the lowest bits of
/// each byte, then the next fields in the bits above, and so on; `N` divides `run`.
fn fields<const N: usize>(bytes: &[u8], bits: usize, run: usize, first: usize) -> [u8; N] {
    let (layer, layers) = (first / run, 8 / bits);
    let bytes = &bytes[layer / layers * run + first % run..][..N];
    std::array::from_fn(|at| bytes[at] >> (layer % layers * bits) & ((1 << bits) - 1))
}

/// Calls `group` with the number of the first of each 16 elements, for their values.
fn by_sixteen(out: &mut [f32], group: impl Fn(usize) -> [f32; 16]) {
    out.as_chunks_mut().0.iter_mut().enumerate().for_each(|(at, out)| *out = group(16 * at));
}

fn joined(low: [u8; 16], bits: u8, high: [u8; 16]) -> [f32; 16] {
    std::array::from_fn(|at| f32::from(low[at] | high[at] << bits))
}

/// Four bytes with the fifth bit of each element in order, then the lower four bits.
fn five_bits(bytes: &[u8], first: usize) -> [f32; 16] {
    let fifth = u16::from_le_bytes([bytes[first / 8], bytes[first / 8 + 1]]);
    joined(fields(&bytes[4..], 4, 16, first), 4, std::array::from_fn(|at| (fifth >> at & 1) as u8))
}

fn q4_0(block: &[u8], out: &mut [f32]) {
    let step = scale(block, 0);
    by_sixteen(out, |first| fields(&block[2..], 4, 16, first).map(|q| step * (f32::from(q) - 8.0)));
}

fn q4_1(block: &[u8], out: &mut [f32]) {
    let (step, least) = (scale(block, 0), scale(block, 2));
    by_sixteen(out, |first| fields(&block[4..], 4, 16, first).map(|q| step * f32::from(q) + least));
}

fn q5_0(block: &[u8], out: &mut [f32]) {
    let step = scale(block, 0);
    by_sixteen(out, |first| five_bits(&block[2..], first).map(|q| step * (q - 16.0)));
}

fn q5_1(block: &[u8], out: &mut [f32]) {
    let (step, least) = (scale(block, 0), scale(block, 2));
    by_sixteen(out, |first| five_bits(&block[4..], first).map(|q| step * q + least));
}

fn q8_0(block: &[u8], out: &mut [f32]) {
    let step = scale(block, 0);
    out.iter_mut().zip(&block[2..]).for_each(|(out, &q)| *out = step * f32::from(q as i8));
}

/// A byte of step and shift for each group, 64 bytes of elements, and the scales of the steps and the shifts.
fn q2_k(block: &[u8], out: &mut [f32]) {
    let scales = [scale(block, 80), scale(block, 82)];
    by_sixteen(out, |first| {
        let (step, shift) =
            (scales[0] * f32::from(block[first / 16] & 15), scales[1] * f32::from(block[first / 16] >> 4));
        fields(&block[16..], 2, 32, first).map(|q| step * f32::from(q) - shift)
    });
}

/// 32 bytes of third bits, 64 of lower bits, the lower four and the upper two bits of each step, and their scale.
fn q3_k(block: &[u8], out: &mut [f32]) {
    let unit = scale(block, 108);
    by_sixteen(out, |first| {
        let ([low], [high]) = (fields(&block[96..], 4, 8, first / 16), fields(&block[104..], 2, 4, first / 16));
        let step = unit * (f32::from(low | high << 4) - 32.0);
        joined(fields(&block[32..], 2, 32, first), 2, fields(block, 1, 32, first)).map(|q| step * (q - 4.0))
    });
}

/// The step and the shift of a group of 32 in Q4_K and Q5_K: two scales, then twelve bytes of 6-bit numbers. Those of
/// the last four groups have their upper bits above those of the first four.
fn step_and_shift(block: &[u8], group: usize) -> [f32; 2] {
    [0, 1].map(|which| {
        let own = block[4 + 4 * which + group % 4];
        let number = if group < 4 { own & 63 } else { own >> 6 << 4 | block[8 + group] >> (4 * which) & 15 };
        scale(block, 2 * which) * f32::from(number)
    })
}

fn q4_k(block: &[u8], out: &mut [f32]) {
    by_sixteen(out, |first| {
        let [step, shift] = step_and_shift(block, first / 32);
        fields(&block[16..], 4, 32, first).map(|q| step * f32::from(q) - shift)
    });
}

/// As Q4_K, with 32 bytes of fifth bits before the others.
fn q5_k(block: &[u8], out: &mut [f32]) {
    by_sixteen(out, |first| {
        let [step, shift] = step_and_shift(block, first / 32);
        joined(fields(&block[48..], 4, 32, first), 4, fields(&block[16..], 1, 32, first)).map(|q| step * q - shift)
    });
}

/// 128 bytes of lower bits, 64 of upper bits, a signed step for each group, and their scale.
fn q6_k(block: &[u8], out: &mut [f32]) {
    let unit = scale(block, 208);
    by_sixteen(out, |first| {
        let step = unit * f32::from(block[192 + first / 16] as i8);
        joined(fields(block, 4, 64, first), 4, fields(&block[128..], 2, 32, first)).map(|q| step * (q - 32.0))
    });
}
