//! The ways to multiply windows whose channels are last, and their loops for one dtype.

use super::{Job, winograd};
use crate::backend::cpu::layers::simd::Vectors;
use crate::backend::cpu::matmul::{
    Kernels, LANEWISE_ROWS, LEAST_DEPTH, MULTIPLIERS, Pack, Pairing, TileLoop, Tiles, View, lanewise, run_tiles,
};
use crate::backend::cpu::simd::MAX_LANES;
use crate::dtype::DType;
use crate::dtype::level::Level;

/// The most filters of a group that would leave most lanes of a vector idle.
pub const FEW_FILTERS: usize = 4;
/// The fewest channels that a depthwise convolution takes side by side.
const MANY_CHANNELS: usize = MAX_LANES / 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    /// Sums of products, with a filter in each lane.
    Plain,
    /// The same in bf16, several terms at a time.
    Paired,
    /// Each filter has one channel of its own, in the same lane.
    Depthwise,
    Winograd,
}

/// Loops that exist for f32 alone.
pub struct F32Loops {
    lanewise: TileLoop,
    pub filters: unsafe fn(winograd::Kernels) -> bool,
    pub windows: unsafe fn(&winograd::Inputs),
    pub sums: unsafe fn(&winograd::Outputs) -> bool,
}

macro_rules! f32_loops {
    ($vector:ident $(, #[$features:meta])?) => {{
        type V = <f32 as Vectors>::$vector;
        // SAFETY, for each block: the caller's.
        $(#[$features])?
        unsafe fn depthwise(job: &Tiles, start: usize, end: usize) {
            unsafe { lanewise::<V>(job, start, end) }
        }
        $(#[$features])?
        unsafe fn filters(job: winograd::Kernels) -> bool {
            unsafe { job.transform::<V>() }
        }
        $(#[$features])?
        unsafe fn windows(job: &winograd::Inputs) {
            unsafe { job.transform::<V>() }
        }
        $(#[$features])?
        unsafe fn sums(job: &winograd::Outputs) -> bool {
            unsafe { job.transform::<V>() }
        }
        &F32Loops { lanewise: depthwise, filters, windows, sums }
    }};
}

/// A method's loops for one dtype. All are for one level, which the CPU has, so their vectors have the same lanes.
#[derive(Clone, Copy)]
pub struct Loops {
    pub method: Method,
    pub kernels: &'static Kernels,
    pub of_f32: &'static F32Loops,
}

impl Loops {
    /// Plain sums, which suit any convolution.
    pub fn plain(dtype: DType) -> Loops {
        let level = Level::current();
        let of_f32 = match level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => {
                f32_loops!(Widest, #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")])
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => f32_loops!(Usual, #[target_feature(enable = "avx2,fma,f16c")]),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => f32_loops!(Usual),
            _ => f32_loops!(Plain),
        };
        Loops { method: Method::Plain, kernels: (MULTIPLIERS.at(dtype).kernels)(level), of_f32 }
    }

    /// The fastest method that adds up the products themselves.
    pub fn of_sums(job: &Job, dtype: DType) -> Loops {
        let plain = Loops::plain(dtype);
        let is_depthwise = (job.channels, job.filters) == (1, 1) && job.groups >= MANY_CHANNELS;
        if is_depthwise && dtype.compute() == DType::Float32 {
            plain.by(Method::Depthwise)
        } else if plain.kernels.paired.is_some() && job.channels > 1 && job.channels * job.taps() >= LEAST_DEPTH {
            plain.by(Method::Paired)
        } else {
            plain
        }
    }

    pub fn by(self, method: Method) -> Loops {
        Loops { method, ..self }
    }

    /// Whether the job has too few filters in a group for these loops to pay.
    pub fn is_wasted_on(&self, job: &Job) -> bool {
        job.filters <= FEW_FILTERS && self.method != Method::Depthwise
    }

    pub fn pairing(&self) -> Option<&'static Pairing> {
        self.kernels.paired.filter(|_| self.method == Method::Paired)
    }

    /// How many terms the tiles take at a time, as one word.
    pub fn terms(&self) -> usize {
        self.pairing().map_or(1, |pairing| pairing.terms)
    }

    /// The bytes of a term as the tiles read it.
    pub fn term_size(&self) -> usize {
        if self.method == Method::Paired { self.kernels.stored.size } else { self.kernels.wide.size }
    }

    pub fn word_size(&self) -> usize {
        self.terms() * self.term_size()
    }

    /// The columns of the widest tile.
    pub fn width(&self) -> usize {
        self.kernels.lanes * self.kernels.tile_vectors
    }

    /// Lays out stored elements as panels of words.
    ///
    /// # Safety
    /// The views are as [`Pack`] states.
    pub unsafe fn pack(&self, job: Pack) {
        // SAFETY: the caller's.
        unsafe {
            match self.pairing() {
                Some(pairing) => (pairing.pack)(&pairing.kernels, job),
                None => (self.kernels.stored.pack)(&job),
            }
        }
    }

    /// Repeats the last place as often as the tiles need.
    pub fn fill_tiles(&self, places: &mut Vec<[isize; 2]>) {
        if let (Method::Depthwise, Some(&last)) = (self.method, places.last()) {
            places.resize(places.len().next_multiple_of(LANEWISE_ROWS), last);
        }
    }

    /// Multiplies by `columns` of `b`, in as many panels of `job.cols` as that takes.
    ///
    /// # Safety
    /// The views are as [`Tiles`] states, for that many columns.
    pub unsafe fn multiply(&self, job: &Tiles, columns: usize) {
        let (width, size) = (job.cols, self.kernels.wide.size);
        let whole = columns / width;
        for (first, panels, cols) in [(0, whole, width), (whole, 1, columns % width)] {
            if panels == 0 || cols == 0 {
                continue;
            }
            let (b, shifted) = (job.b.from(0, first), |view: View| view.from(0, first * width));
            let bias = job.bias.map(|bias| bias.wrapping_add(first * width * size));
            let job = Tiles { cols, panels, b, c: shifted(job.c), addend: job.addend.map(shifted), bias, ..*job };
            // SAFETY: the caller's.
            unsafe {
                if self.method == Method::Depthwise {
                    (self.of_f32.lanewise)(
                        &Tiles { a: job.a.shifted((first * width * size) as isize), ..job },
                        0,
                        job.rows,
                    );
                } else {
                    run_tiles(self.pairing().map_or(self.kernels, |pairing| &pairing.kernels), &job);
                }
            }
        }
    }
}
