//! Products of a few rows with a large weight, of halves or of quantized blocks. Their time is that of reading the weight.

use super::call::Key;
use super::driver::{GROUP, Grid};
use super::matmul::{Product, is_half, matrix, matrix_strides};
use super::{Gpu, text};
use crate::backend::Array;
use crate::dtype::{DType, Quantization};
use crate::error::Result;
use smallvec::smallvec;

/// From one row more, cuBLASLt is faster.
const MOST_HALF_ROWS: usize = 3;
/// The halves that a thread loads at once.
const RUN: usize = 8;

/// These matrices if each of their rows is dense and starts at a multiple of 16 bytes, or else a copy. Rows have whole runs.
pub(super) fn in_runs(x: &Array) -> Result<Array> {
    let [down, across] = matrix_strides(x);
    let is_aligned = |elements: usize| (elements * x.dtype().size()).is_multiple_of(16);
    if across == 1 && is_aligned(down) && is_aligned(x.layout().offset()) { Ok(x.clone()) } else { x.copied() }
}

/// The constants of the kernel, as they were measured best on an H100.
#[derive(Clone, Copy)]
struct Team {
    rows: usize,
    lanes: usize,
    columns: usize,
    ahead: usize,
}

impl Team {
    fn new(rows: usize, pieces: usize, is_quantized: bool, has_warps: bool) -> Team {
        // Without warps, each sum of each thread takes shared memory.
        let columns = if !has_warps {
            1
        } else if rows < 4 {
            2
        } else {
            4
        };
        let (loads, ahead) = if rows == 1 || !has_warps { (2, 2) } else { (8, 8 / columns) };
        // The rounded inputs of several rows leave no room for a wider team's.
        let most = if is_quantized && rows > 1 { 32 } else { GROUP };
        let lanes = (pieces / loads).next_power_of_two().clamp(32, most);
        Team { rows, lanes, columns, ahead: ahead.min(pieces.div_ceil(lanes).next_power_of_two().max(2)) }
    }
}

impl Gpu {
    fn has_warps(&self) -> bool {
        self.traits.architecture > 0
    }

    /// The text of a kernel behind what it uses of `runs.c` and `blocks.c`.
    pub(super) fn streaming_text(&self, kernel: &str, dtype: DType, kind: Option<Quantization>) -> String {
        let warps = if self.has_warps() {
            concat!("#define WARPS 1\n#define BF16 0\n", include_str!("ptx/warp.c"))
        } else {
            "#define WARPS 0\n"
        };
        let blocks = kind.map_or(String::new(), |kind| {
            let (name, size, spans) = (kind.name(), kind.block_size(), kind.block_len() / 32);
            let formats = include_str!("kernels/blocks.c");
            format!("#define KIND_{name}\n#define BLOCK_SIZE {size}\n#define BLOCK_SPANS {spans}\n{formats}")
        });
        let text = [warps, include_str!("kernels/runs.c"), &blocks, kernel].concat();
        text::instantiate(&text, dtype, self.traits.has_f64)
    }

    /// Whether [`half_matvec`](Self::half_matvec) is the fastest way to a product of two matrices.
    pub(super) fn suits_matvec(product: &Product) -> bool {
        let [a, b] = product.factors;
        let ([m, k], [_, n]) = (matrix(a), matrix(b));
        // Short columns would leave most of a team idle, and a few long ones most of the card.
        let is_broad = n > 0 && k.is_multiple_of(RUN) && (16 * RUN..=64 * n.max(64)).contains(&k);
        let is_plain = is_half(a.dtype()) && product.result == a.dtype();
        is_plain && is_broad && (1..=MOST_HALF_ROWS).contains(&m) && matrix_strides(b)[0] == 1
    }

    pub(super) fn half_matvec(&'static self, product: &Product, out: &Array) -> Result<()> {
        let [x, weights] = [in_runs(product.factors[0])?, in_runs(&product.factors[1].transposed())?];
        let bias = product.bias.map(Array::contiguous).transpose()?;
        self.matvec(None, &x, (&weights, matrix_strides(&weights)[0]), bias.as_ref(), out)
    }

    /// Writes `out`, which is contiguous. `x` is [`in_runs`], and with the weights comes the stride of their rows.
    pub(super) fn matvec(
        &'static self,
        kind: Option<Quantization>,
        x: &Array,
        (weights, stride): (&Array, usize),
        bias: Option<&Array>,
        out: &Array,
    ) -> Result<()> {
        needs_driver!();
        let ([m, k], dtype) = (matrix(x), x.dtype());
        let (n, pieces) = (out.numel() / m, k / if kind.is_some() { 32 } else { RUN });
        let Team { rows, lanes, columns, ahead } = Team::new(m, pieces, kind.is_some(), self.has_warps());
        let write = || {
            let (weight, resident) = (text::code(weights.dtype()), if rows == 1 { 4 } else { 2 });
            let constants = format!(
                "#define ROWS {rows}\n#define LANES {lanes}\n#define COLUMNS {columns}\n#define AHEAD {ahead}\n\
                #define RESIDENT {resident}\n#define WEIGHT {weight}\n"
            );
            constants + &self.streaming_text(include_str!("kernels/matvec.c"), dtype, kind)
        };
        let key =
            smallvec![kind.map_or(u64::MAX, |kind| kind as u64), dtype as u64, rows as u64, lanes as u64, ahead as u64];
        let grid = Grid { groups: n.div_ceil(GROUP / lanes * columns), threads: GROUP, shared: 0 };
        let mut call = self.call();
        call.out(out).input(x).sizes([matrix_strides(x)[0]]).input(weights).sizes([stride]);
        call.input(bias).sizes([bias.is_some().into(), pieces, n]);
        let name = format_args!("matvec_{}", kind.map_or(text::code(dtype), Quantization::name));
        call.launch(Key::Other("matvec", key), name, &write, grid, None)
    }
}
