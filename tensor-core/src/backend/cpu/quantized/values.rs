//! From f32 to blocks and back, with the bits of llama.cpp's reference code.

use super::formats::{BlockRows, Format, with_format};
use super::inputs::SPAN;
use crate::dtype::Quantization;
use crate::dtype::convert::convert;
use half::f16;

/// `values` has the elements of all of `blocks`.
pub fn decode(kind: Quantization, blocks: &[u8], values: &mut [f32]) {
    assert_eq!(blocks.len() / kind.block_size() * kind.block_len(), values.len());
    with_format!(kind, |F| decode_as::<F>(blocks, values));
}

fn decode_as<F: Format>(blocks: &[u8], values: &mut [f32]) {
    for (block, values) in blocks.chunks_exact(F::KIND.block_size()).zip(values.chunks_exact_mut(F::KIND.block_len())) {
        for (at, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            // SAFETY: it is one block of this format.
            let group = F::group::<u32>(unsafe { BlockRows::new(block.as_ptr(), 0) }, 16 * at);
            let ([step], [least]) = (group.step.0.0, group.least.map_or([-0.0], |least| least.0.0));
            for (value, &code) in values.iter_mut().zip(group.codes.map(u32::to_le_bytes).as_flattened()) {
                *value = step * (f32::from(code as i8) - f32::from(F::ZERO.unwrap_or(0))) + least;
            }
        }
    }
}

/// Fills a block, and gives its step.
pub type Encoder = fn(&[f32; SPAN], &mut [u8]) -> f32;

/// The other kinds choose their scales by a search, which is left to the tools that write GGUF files.
pub fn encoder(kind: Quantization) -> Option<Encoder> {
    match kind {
        Quantization::Q8_0 => Some(q8_0),
        Quantization::Q4_0 => Some(q4_0),
        _ => None,
    }
}

/// The first value that is furthest from zero, or a NaN.
fn extreme(values: &[f32; SPAN]) -> f32 {
    values.iter().fold(0.0, |most: f32, &value| if value.abs().to_bits() > most.abs().to_bits() { value } else { most })
}

/// Starts a block with its step. Gives the step as it is stored, and the inverse of the exact one.
fn start(block: &mut [u8], step: f32) -> (f32, f32) {
    let stored: f16 = convert(step);
    block[..2].copy_from_slice(&stored.to_le_bytes());
    (convert(stored), if step == 0.0 { 0.0 } else { 1.0 / step })
}

fn q8_0(values: &[f32; SPAN], block: &mut [u8]) -> f32 {
    let (step, inverse) = start(block, extreme(values).abs() / 127.0);
    for (code, value) in block[2..].iter_mut().zip(values) {
        // Halves round away from zero. With 0.5 itself, the value just below a half would too.
        *code = (value * inverse + 0.5f32.next_down().copysign(*value)) as i8 as u8;
    }
    step
}

fn q4_0(values: &[f32; SPAN], block: &mut [u8]) -> f32 {
    let (step, inverse) = start(block, extreme(values) / -8.0);
    let code = |at: usize| ((values[at] * inverse + 8.5) as u8).min(15);
    block[2..].iter_mut().enumerate().for_each(|(at, pair)| *pair = code(at) | code(at + 16) << 4);
    step
}
