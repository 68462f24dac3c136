//! Exact products of u8 rows and a packed i8 matrix, by the dot-product instructions where there are any.

use super::threads::{self, Shared};
use crate::backend::{Array, filled, profile};
use crate::dtype::kind;
use crate::dtype::level::Level;
use crate::error::{Result, bail};

const ROWS: usize = 6;
const COLUMNS: usize = 64;
/// The products of bytes that are worth a task of their own.
const GRAIN: usize = 1 << 20;

/// Four consecutive rows of each column of a panel, as one instruction multiplies them.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Quads([[i8; 4]; COLUMNS]);

type Tile = [[i32; COLUMNS]; ROWS];

/// The right side of products, in panels of columns that are padded with zeros.
pub struct ByteMatrix {
    panels: Vec<Quads>,
    column_sums: Vec<i32>,
    depth: usize,
}

impl ByteMatrix {
    /// From an i8 matrix.
    pub fn new(matrix: &Array) -> Result<ByteMatrix> {
        let (depth, width, matrix) = (matrix.shape()[0], matrix.shape()[1], matrix.host()?);
        let quads = depth.div_ceil(4);
        let mut panels = filled(Quads([[0; 4]; COLUMNS]), quads * width.div_ceil(COLUMNS))?;
        let mut column_sums = filled(0_i32, width)?;
        for (k, row) in matrix.data::<i8>()[..depth * width].chunks(width.max(1)).enumerate() {
            for (panel, values) in row.chunks(COLUMNS).enumerate() {
                let packed = &mut panels[panel * quads + k / 4].0;
                packed.iter_mut().zip(values).for_each(|(quad, &value)| quad[k % 4] = value);
            }
            column_sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum = sum.wrapping_add(value.into()));
        }
        Ok(ByteMatrix { panels, column_sums, depth })
    }

    /// `(rows - zero) · self` in wrapping i32, for u8 rows of `[.., depth]`.
    pub fn multiply(&self, rows: &Array, zero: i32) -> Result<Array> {
        let (depth, width, quads) = (self.depth, self.column_sums.len(), self.depth.div_ceil(4));
        let Some((_, batch)) = rows.shape().split_last().filter(|(len, _)| **len == depth) else {
            bail!(Shape, "a matrix of {depth} rows needs a left side of [.., {depth}], not {:?}", rows.shape());
        };
        let (count, shape, rows) = (batch.iter().product::<usize>(), [batch, &[width]].concat(), rows.host()?);
        let _op = profile::kernel("byte_matmul", [&rows], || profile::bytes(&shape, crate::DType::Int32));
        // The last quad of a row reads into the next row, and meets zeros. That of the last row needs some room.
        let (mut bytes, mut padded);
        bytes = &rows.data::<u8>()[..count * depth];
        if depth % 4 != 0 {
            padded = filled(0, bytes.len() + 4)?;
            padded[..bytes.len()].copy_from_slice(bytes);
            bytes = &padded;
        }
        // SAFETY: the tiles below cover the result.
        let result = unsafe { Array::uninit(kind::<i32>(), &shape)? };
        let (out, strips, tile) = (Shared(result.as_mut_ptr().cast::<i32>()), count.div_ceil(ROWS), best_tile());
        let grain = GRAIN.div_ceil(ROWS * COLUMNS * depth.max(1));
        threads::for_ranges(strips * width.div_ceil(COLUMNS), grain, &|tiles| {
            for (first_row, panel) in tiles.map(|at| (at % strips * ROWS, at / strips)) {
                let row = |at: usize| bytes[(first_row + at).min(count - 1) * depth..][..4 * quads].as_chunks().0;
                // SAFETY: the processor has the tile's instructions, and each row has as many quads as the panel.
                let sums = unsafe { tile(std::array::from_fn(row), &self.panels[panel * quads..][..quads]) };
                let offsets = &self.column_sums[panel * COLUMNS..width.min((panel + 1) * COLUMNS)];
                for (row, sums) in (first_row..count).zip(&sums) {
                    for (column, (sum, offset)) in sums.iter().zip(offsets).enumerate() {
                        let value = sum.wrapping_sub(offset.wrapping_mul(zero));
                        // SAFETY: the place is in the result, and in no other tile.
                        unsafe { out.get().add(row * width + panel * COLUMNS + column).write(value) };
                    }
                }
            }
        });
        Ok(result)
    }
}

type Rows<'a> = [&'a [[u8; 4]]; ROWS];

fn best_tile() -> unsafe fn(Rows, &[Quads]) -> Tile {
    match Level::current() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 if is_x86_feature_detected!("avx512vnni") => x86::avx512_vnni,
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 | Level::Avx2 => match is_x86_feature_detected!("avxvnni") {
            true => x86::avx_vnni,
            false => x86::avx2,
        },
        _ => portable,
    }
}

fn portable(rows: Rows, panel: &[Quads]) -> Tile {
    rows.map(|row| {
        let mut sums = [0_i32; COLUMNS];
        for (inputs, quads) in row.iter().zip(panel) {
            for (sum, weights) in sums.iter_mut().zip(&quads.0) {
                let [a, b, c, d] = [0, 1, 2, 3].map(|k| i32::from(i16::from(inputs[k]) * i16::from(weights[k])));
                *sum = sum.wrapping_add(a + b + c + d);
            }
        }
        sums
    })
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{COLUMNS, Quads, ROWS, Rows, Tile};
    use std::arch::x86_64::*;

    /// A tile whose sums are `$width` vectors of each row at a time.
    macro_rules! tile {
        ($name:ident, $features:literal, [$vector:ty; $width:literal], $splat:ident, $dot:ident) => {
            /// # Safety
            /// Each row is as long as the panel.
            #[target_feature(enable = $features)]
            pub unsafe fn $name(rows: Rows, panel: &[Quads]) -> Tile {
                let mut tile = [[0; COLUMNS]; ROWS];
                for part in 0..size_of::<Quads>() / size_of::<[$vector; $width]>() {
                    let mut sums = [[$splat(0); $width]; ROWS];
                    for (k, quads) in panel.iter().enumerate() {
                        // SAFETY: the part lies in the quads, which are aligned.
                        let weights = unsafe { *quads.0.as_ptr().cast::<[$vector; $width]>().add(part) };
                        for row in 0..ROWS {
                            // SAFETY: the caller's.
                            let inputs = $splat(i32::from_ne_bytes(unsafe { *rows[row].as_ptr().add(k) }));
                            for at in 0..$width {
                                sums[row][at] = $dot(sums[row][at], inputs, weights[at]);
                            }
                        }
                    }
                    for (row, sums) in tile.iter_mut().zip(sums) {
                        // SAFETY: a row of the tile has the size of the quads.
                        unsafe { row.as_mut_ptr().cast::<[$vector; $width]>().add(part).write_unaligned(sums) };
                    }
                }
                tile
            }
        };
    }

    tile!(avx512_vnni, "avx512f,avx512vnni", [__m512i; 4], _mm512_set1_epi32, _mm512_dpbusd_epi32);
    tile!(avx_vnni, "avx2,avxvnni", [__m256i; 2], _mm256_set1_epi32, _mm256_dpbusd_avx_epi32);
    tile!(avx2, "avx2", [__m256i; 1], _mm256_set1_epi32, dot_by_halves);

    /// The even and the odd bytes are widened apart, since the product of bytes that AVX2 has would saturate.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn dot_by_halves(sums: __m256i, inputs: __m256i, weights: __m256i) -> __m256i {
        let even_weights = _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(weights));
        let even = _mm256_madd_epi16(_mm256_and_si256(inputs, _mm256_set1_epi16(0xff)), even_weights);
        let odd = _mm256_madd_epi16(_mm256_srli_epi16::<8>(inputs), _mm256_srai_epi16::<8>(weights));
        _mm256_add_epi32(sums, _mm256_add_epi32(even, odd))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tile_is_exact_at_the_ends_of_the_range() {
        let byte = |at: usize| [255, 0, 128, 127, (at * 37) as u8][at * at % 5];
        let panel: Vec<_> =
            (0..9).map(|k| Quads(std::array::from_fn(|n| [0, 1, 2, 3].map(|i| byte(k + n + i) as i8)))).collect();
        let inputs: [Vec<_>; ROWS] =
            std::array::from_fn(|m| (0..9).map(|k| [0, 1, 2, 3].map(|i| byte(m * k + i / 2))).collect());
        let term =
            |m: usize, n: usize, k: usize| i32::from(inputs[m][k / 4][k % 4]) * i32::from(panel[k / 4].0[n][k % 4]);
        let expected: Tile = std::array::from_fn(|m| std::array::from_fn(|n| (0..36).map(|k| term(m, n, k)).sum()));
        #[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
        let mut tiles = vec![portable as unsafe fn(Rows, &[Quads]) -> Tile, best_tile()];
        #[cfg(target_arch = "x86_64")]
        for (is_there, tile) in [
            (is_x86_feature_detected!("avx2"), x86::avx2 as unsafe fn(Rows, &[Quads]) -> Tile),
            (is_x86_feature_detected!("avxvnni"), x86::avx_vnni),
        ] {
            tiles.extend(is_there.then_some(tile));
        }
        for tile in tiles {
            // SAFETY: the processor has its instructions, and the lengths are equal.
            assert_eq!(unsafe { tile(inputs.each_ref().map(Vec::as_slice), &panel) }, expected);
        }
    }
}
