//! Random arrays, with the same bits on every device but for the last of normal numbers.

use super::cpu::random::{AtLeast, Distribution, Integers, Normal32, Normal64, Uniform32, Uniform64};
use super::{Array, Device, Site, cpu, profile};
use crate::dtype::{DType, Element, Kind, kind};
use crate::error::Result;
use crate::layout::{Layout, count};

/// The state of a Philox generator: a place in its sequence of random blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Philox {
    pub key: u64,
    /// The upper half of the counter.
    pub stream: u64,
    /// The lower half of the counter.
    pub position: u64,
}

/// A distribution of `cpu/random.rs`.
#[derive(Clone, Copy)]
pub enum Draw {
    Uniform32 { bits: u32 },
    Uniform64,
    Normal32,
    Normal64,
    AtLeast { threshold: u32 },
    Integers { low: i64, span: u128 },
}

/// Random numbers that a routine computes as it reads them, so that they take no memory.
#[derive(Clone)]
pub struct Drawn {
    pub draw: Draw,
    pub from: Philox,
    /// It is contiguous. The element at an offset is the one that [`Draw::whole`] puts there.
    pub layout: Layout,
}

/// `kept` elements out of every `period` of a draw, from `start`.
#[derive(Clone, Copy)]
pub struct Part {
    pub start: usize,
    pub kept: usize,
    pub period: usize,
}

/// Calls a generic function with the distribution.
macro_rules! with {
    ($draw:expr, $function:ident($($argument:expr),*)) => {
        match $draw {
            Draw::Uniform32 { bits } => $function(Uniform32 { bits }, $($argument),*),
            Draw::Uniform64 => $function(Uniform64, $($argument),*),
            Draw::Normal32 => $function(Normal32, $($argument),*),
            Draw::Normal64 => $function(Normal64, $($argument),*),
            Draw::AtLeast { threshold } => $function(AtLeast { threshold }, $($argument),*),
            Draw::Integers { low, span } => $function(Integers { low, span }, $($argument),*),
        }
    };
}

fn facts<D: Distribution<Value: Element>>(_: D) -> (&'static Kind, usize) {
    (kind::<D::Value>(), D::PER_BLOCK)
}

fn fill<D: Distribution<Value: Element>>(distribution: D, from: Philox, array: &mut Array) {
    from.fill(distribution, array.data_mut().expect("the array is new"));
}

unsafe fn fill_run<D: Distribution>(distribution: D, from: Philox, first: usize, to: *mut u8, len: usize) {
    // SAFETY: the caller's.
    from.fill_from(distribution, first, unsafe { std::slice::from_raw_parts_mut(to.cast(), len) });
}

impl Drawn {
    /// Writes the elements from an offset on, on this thread.
    ///
    /// # Safety
    /// `to` has `len` elements of the draw's dtype, which nothing else uses meanwhile.
    pub(super) unsafe fn write(&self, offset: usize, to: *mut u8, len: usize) {
        // SAFETY: the caller's.
        unsafe { with!(self.draw, fill_run(self.from, offset, to, len)) }
    }
}

impl Draw {
    /// How dropout with this probability draws the elements that stay, and what it multiplies them by.
    pub fn dropout(p: f64) -> (Draw, f64) {
        let threshold = (p * (1u64 << 32) as f64).round() as u32;
        (Draw::AtLeast { threshold }, if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 })
    }

    pub(super) fn kind(self) -> &'static Kind {
        with!(self, facts()).0
    }

    pub(super) fn per_block(self) -> usize {
        with!(self, facts()).1
    }

    /// Where a generator stands after a draw of this shape.
    pub fn after(self, from: Philox, shape: &[usize]) -> Result<Philox> {
        Ok(Philox { position: from.position.wrapping_add(count(shape)?.div_ceil(self.per_block()) as u64), ..from })
    }

    pub fn whole(self, device: Device, from: Philox, shape: &[usize]) -> Result<Array> {
        if device != Device::Cpu {
            return self.part(device, from, shape, Part { start: 0, kept: crate::layout::count(shape)?, period: 0 });
        }
        self.readable(from, shape)
    }

    /// The whole draw, in the host's memory.
    pub fn readable(self, from: Philox, shape: &[usize]) -> Result<Array> {
        let mut array = Array::zeros(self.kind(), shape)?;
        let _op = profile::kernel("random", [], || profile::stored_bytes(&array));
        with!(self, fill(from, &mut array));
        Ok(array)
    }

    /// Only a GPU draws in parts.
    pub fn part(self, device: Device, from: Philox, shape: &[usize], part: Part) -> Result<Array> {
        device.open()?.expect("it is a GPU").draw(self, from, shape, part)
    }
}

/// `count` positions along the last axis of the weights for each row, in row-major order. A row must have `needed` weights
/// above zero, and if that is more than one no position repeats. The uniform draw starts at `from`, and has this shape. On
/// the CPU an error in the weights comes now, and from a device it is the site's.
pub fn multinomial(
    weights: &Array,
    counts: [usize; 2],
    (from, shape): (Philox, &[usize]),
    site: Site,
) -> Result<Array> {
    let (_op, rank) = (profile::kernel("multinomial", [weights], || 0), weights.shape().len());
    let Some(gpu) = weights.gpu() else {
        let draws = || Draw::Uniform64.readable(from, shape);
        return cpu::multinomial::multinomial(
            &weights.cast(DType::Float64)?.contiguous()?,
            counts,
            &site.check,
            &draws,
        );
    };
    gpu.multinomial(&weights.around(rank - 1..rank)?, counts, from, site)
}
