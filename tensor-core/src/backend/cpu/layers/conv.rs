//! 2-d convolution as matrix products: a band of an image is unfolded into a column per output position.

use super::{Fresh, Lane, Scratch, rows, total, vectorized, zeroed};
use crate::backend::Array;
use crate::backend::cpu::matmul::{BatchAxis, Matrix, Product};
use crate::backend::cpu::threads;
use crate::dtype::{Element, Table, table};
use crate::error::Result;

/// The elements of an unfolded band, which should stay in the second cache.
const BAND: usize = 96 << 10;
/// The least columns of a band: fewer would not pay for reading the weights.
const LEAST_COLUMNS: usize = 256;
/// Short rows move in whole chunks, which may run past their end. Buffers have this much to spare.
const CHUNK: usize = 16;
/// The least multiplications that are worth handing to a thread.
const GRAIN: usize = 128 << 10;

/// The shapes of a convolution, which agree with each other.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub input: [usize; 4],
    pub weight: [usize; 4],
    pub output: [usize; 4],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}

pub struct Kernels {
    /// From the input, the weight and the bias.
    pub forward: fn(&Geometry, &Array, &Array, Option<&Array>) -> Result<Array>,
    /// From the weight and the result's gradient.
    pub input_gradient: fn(&Geometry, &Array, &Array) -> Result<Array>,
    /// From the input and the result's gradient.
    pub weight_gradient: fn(&Geometry, &Array, &Array) -> Result<Array>,
}

pub static KERNELS: Table<Kernels> = table!(Float, |T| Kernels {
    forward: forward::<<T as Element>::Compute>,
    input_gradient: input_gradient::<<T as Element>::Compute>,
    weight_gradient: weight_gradient::<<T as Element>::Compute>
});

/// Some rows of the output of one sample.
#[derive(Clone, Copy)]
struct Band {
    sample: usize,
    first: usize,
    rows: usize,
}

impl Geometry {
    /// The weights of one filter.
    fn depth(&self) -> usize {
        self.weight[1..].iter().product()
    }

    /// The filters of one group.
    fn filters(&self) -> usize {
        self.weight[0] / self.groups
    }

    fn positions(&self) -> usize {
        self.output[2] * self.output[3]
    }

    fn band_rows(&self) -> usize {
        let columns = (BAND / (self.depth() * self.groups).max(1)).max(LEAST_COLUMNS);
        self.output[2].div_ceil(self.output[2].div_ceil(columns.div_ceil(self.output[3])))
    }

    /// The bands of one sample.
    fn bands(&self) -> usize {
        self.output[2].div_ceil(self.band_rows())
    }

    /// Bands are counted through all samples.
    fn band(&self, index: usize) -> Band {
        let first = index % self.bands() * self.band_rows();
        Band { sample: index / self.bands(), first, rows: self.band_rows().min(self.output[2] - first) }
    }

    /// How many bands are worth handing to a thread.
    fn grain(&self) -> usize {
        GRAIN.div_ceil((self.weight[0] * self.depth()).saturating_mul(self.band_rows() * self.output[3]).max(1))
    }

    /// The rows and columns of the padded input that `rows` rows of the output read.
    #[inline(always)]
    fn reach(&self, rows: usize) -> [usize; 2] {
        let height = (rows - 1) * self.stride[0] + (self.weight[2] - 1) * self.dilation[0] + 1;
        [height, self.input[3] + 2 * self.padding[1]]
    }

    /// Calls `visit` for each row of a padded band that lies inside the image, with where the row is in the
    /// sample and in the band.
    #[inline(always)]
    fn for_image_rows(&self, band: Band, mut visit: impl FnMut(usize, usize)) {
        let ([_, channels, height, width], [rows, pitch]) = (self.input, self.reach(band.rows));
        let (top, [above, left]) = (band.first * self.stride[0], self.padding);
        for channel in 0..channels {
            for row in top.max(above)..(top + rows).min(above + height) {
                visit((channel * height + row - above) * width, (channel * rows + row - top) * pitch + left);
            }
        }
    }

    /// Calls `visit` for each run of an unfolded band, in order, with where it is in the padded band and in
    /// the unfolded one. A run is what one weight meets along one row of the output.
    #[inline(always)]
    fn for_runs(&self, band: Band, mut visit: impl FnMut(usize, usize)) {
        let ([rows, pitch], mut unfolded) = (self.reach(band.rows), 0);
        for channel in 0..self.input[1] {
            for down in 0..self.weight[2] {
                for across in 0..self.weight[3] {
                    let mut padded = (channel * rows + down * self.dilation[0]) * pitch + across * self.dilation[1];
                    for _ in 0..band.rows {
                        visit(padded, unfolded);
                        padded = padded.wrapping_add(self.stride[0].wrapping_mul(pitch));
                        unfolded += self.output[3];
                    }
                }
            }
        }
    }

    /// The start of a band in an array of the output's shape.
    fn band_of<'a, F: Lane>(&self, output: &'a Array, band: Band) -> Matrix<'a, F> {
        let start = band.sample * self.output[1] * self.positions() + band.first * self.output[3];
        Matrix::rows(&output.data()[start..], self.positions())
    }

    fn each_group(&self, a: usize, b: usize) -> [BatchAxis; 1] {
        [BatchAxis { len: self.groups, a: a as isize, b: b as isize, bias: self.filters() as isize }]
    }
}

/// A thread's room for a padded band and an unfolded one.
struct Unfolder<'a, F> {
    geometry: &'a Geometry,
    padded: Scratch<F>,
    unfolded: Scratch<F>,
}

impl<'a, F: Lane> Unfolder<'a, F> {
    fn new(geometry: &'a Geometry) -> Result<Self> {
        let (rows, channels) = (geometry.band_rows(), geometry.input[1]);
        let room =
            |sizes: [usize; 3]| Scratch::new(sizes.into_iter().fold(1, usize::saturating_mul).saturating_add(CHUNK));
        let [height, pitch] = geometry.reach(rows);
        let unfolded = room([geometry.depth() * geometry.groups, rows, geometry.output[3]])?;
        Ok(Unfolder { geometry, padded: room([channels, height, pitch])?, unfolded })
    }

    /// A row for each weight of each group's filters, and a column for each position of the band.
    fn unfold<'s>(&'s mut self, x: &'s Array, band: Band) -> Matrix<'s, F> {
        let geometry @ Geometry { input: [_, channels, height, width], .. } = self.geometry;
        let sample = &x.data()[band.sample * channels * height * width..];
        if geometry.weight[2..] == [1, 1] && geometry.stride == [1, 1] && geometry.padding == [0, 0] {
            return Matrix::rows(sample.get(band.first * width..).unwrap_or_default(), height * width);
        }
        // With one band a sample, the padding stays where it is and nothing overwrites it.
        if geometry.bands() > 1 && geometry.padding != [0, 0] {
            self.padded.fill(F::ZERO);
        }
        unfold(geometry, band, sample, &mut self.padded, &mut self.unfolded);
        Matrix::rows(&self.unfolded, band.rows * geometry.output[3])
    }
}

fn forward<F: Lane>(geometry: &Geometry, x: &Array, weight: &Array, bias: Option<&Array>) -> Result<Array> {
    let (x, weight, bias) = (x.contiguous()?, weight.contiguous()?, bias.map(Array::contiguous).transpose()?);
    let ([samples, channels, _, width], positions) = (geometry.output, geometry.positions());
    let (filters, depth, bands) = (geometry.filters(), geometry.depth(), geometry.bands());
    let out = Fresh::<F>::new(&geometry.output)?;
    threads::try_ranges(if channels == 0 { 0 } else { samples * bands }, geometry.grain(), &|indices| {
        let mut unfolder = Unfolder::<F>::new(geometry)?;
        let mut staged = Scratch::<F>::new(if bands > 1 { channels * geometry.band_rows() * width } else { 0 })?;
        for band in indices.map(|index| geometry.band(index)) {
            let (unfolded, columns) = (unfolder.unfold(&x, band), band.rows * width);
            let product = Product {
                bias: bias.as_ref().map(|bias| Matrix::rows(bias.data(), 0).transposed()),
                batch: &geometry.each_group(filters * depth, depth * unfolded.row_stride as usize),
                ..Product::new([filters, depth, columns], Matrix::rows(weight.data(), depth), unfolded)
            };
            let start = band.sample * channels * positions + band.first * width;
            if bands == 1 {
                // SAFETY: each band is in one range.
                product.init(unsafe { out.part(start, channels * positions) })?;
                continue;
            }
            product.write(&mut staged[..channels * columns])?;
            for (channel, run) in staged.chunks(columns).take(channels).enumerate() {
                // SAFETY: as above.
                unsafe { out.part(start + channel * positions, columns) }.write_copy_of_slice(run);
            }
        }
        Ok(())
    })?;
    // SAFETY: the bands cover the output.
    Ok(unsafe { out.finish() })
}

fn input_gradient<F: Lane>(geometry: &Geometry, weight: &Array, grad: &Array) -> Result<Array> {
    let (weight, grad) = (weight.contiguous()?, grad.contiguous()?);
    let (filters, depth, bands) = (geometry.filters(), geometry.depth(), geometry.bands());
    let (dx, len) = (Fresh::<F>::new(&geometry.input)?, geometry.input[1..].iter().product::<usize>());
    threads::try_ranges(geometry.input[0], geometry.grain().div_ceil(bands), &|samples| {
        let Unfolder { mut padded, mut unfolded, .. } = Unfolder::<F>::new(geometry)?;
        for sample in samples {
            // SAFETY: each sample is in one range.
            let dx = zeroed(unsafe { dx.part(sample * len, len) });
            for band in (0..bands).filter(|_| filters > 0).map(|index| geometry.band(sample * bands + index)) {
                let (weight, columns) = (Matrix::rows(weight.data(), depth), band.rows * geometry.output[3]);
                let product = Product {
                    batch: &geometry.each_group(filters * depth, filters * geometry.positions()),
                    ..Product::new([depth, filters, columns], weight.transposed(), geometry.band_of(&grad, band))
                };
                product.write(&mut unfolded[..geometry.groups * depth * columns])?;
                padded.fill(F::ZERO);
                fold(geometry, band, &unfolded, &mut padded, dx);
            }
        }
        Ok(())
    })?;
    // SAFETY: every sample was zeroed first.
    Ok(unsafe { dx.finish() })
}

fn weight_gradient<F: Lane>(geometry: &Geometry, x: &Array, grad: &Array) -> Result<Array> {
    let (x, grad) = (x.contiguous()?, grad.contiguous()?);
    let (filters, depth) = (geometry.filters(), geometry.depth());
    let (len, bands) = (geometry.weight[0] * depth, geometry.input[0] * geometry.bands());
    // As in any matrix product, the order of the sum depends on the shapes and the thread count alone.
    let parts = if len == 0 { 0 } else { threads::num_threads().min(bands.div_ceil(geometry.grain())) };
    let sums = Fresh::<F>::new(&[parts, len])?;
    threads::try_each(parts, &|part| {
        // SAFETY: each part has its own sum.
        let (sum, mut unfolder) = (zeroed(unsafe { sums.part(part * len, len) }), Unfolder::<F>::new(geometry)?);
        for band in (bands * part / parts..bands * (part + 1) / parts).map(|index| geometry.band(index)) {
            let (unfolded, columns) = (unfolder.unfold(&x, band), band.rows * geometry.output[3]);
            let product = Product {
                batch: &geometry.each_group(filters * geometry.positions(), depth * unfolded.row_stride as usize),
                ..Product::new([filters, columns, depth], geometry.band_of(&grad, band), unfolded.transposed())
            };
            product.add_to(sum)?;
        }
        Ok(())
    })?;
    // SAFETY: every sum was zeroed first.
    total(unsafe { sums.finish() }.data::<F>(), len, &geometry.weight)
}

vectorized! {
    fn unfold<'a, F, I>(
        geometry: &'a Geometry,
        band: Band,
        sample: &'a [F],
        padded: &'a mut [F],
        unfolded: &'a mut [F],
    ) {
        let (width, run, stride) = (geometry.input[3], geometry.output[3], geometry.stride[1]);
        geometry.for_image_rows(band, #[inline(always)] |from, to| {
            padded[to..][..width].copy_from_slice(&sample[from..][..width]);
        });
        if stride == 1 {
            // The next run overwrites what runs past the end of this one.
            geometry.for_runs(band, #[inline(always)] |from, to| {
                let mut at = 0;
                while at < run {
                    unfolded[to + at..][..CHUNK].copy_from_slice(&padded[from + at..][..CHUNK]);
                    at += CHUNK;
                }
            });
        } else {
            geometry.for_runs(band, #[inline(always)] |from, to| {
                for (i, to) in unfolded[to..][..run].iter_mut().enumerate() {
                    *to = padded[from + i * stride];
                }
            });
        }
    }
}

vectorized! {
    /// The transpose of `unfold`: adds each element to where it came from.
    fn fold<'a, F, I>(geometry: &'a Geometry, band: Band, unfolded: &'a [F], padded: &'a mut [F], sample: &'a mut [F]) {
        let (width, run, stride) = (geometry.input[3], geometry.output[3], geometry.stride[1]);
        if stride == 1 {
            // Going down all runs a chunk at a time, no sum waits for the store of the one before.
            for at in (0..run).step_by(CHUNK) {
                let mask: [i32; CHUNK] = std::hint::black_box(std::array::from_fn(|lane| -i32::from(at + lane < run)));
                geometry.for_runs(band, #[inline(always)] |to, from| {
                    let from: [F; CHUNK] = *unfolded[from + at..].first_chunk().expect("there is room to spare");
                    let to: &mut [F; CHUNK] = padded[to + at..].first_chunk_mut().expect("there is room to spare");
                    let mut sum = *to;
                    for lane in 0..CHUNK {
                        sum[lane] = sum[lane] + from[lane].masked(mask[lane]);
                    }
                    *to = sum;
                });
            }
        } else {
            geometry.for_runs(band, #[inline(always)] |to, from| {
                for (i, &from) in unfolded[from..][..run].iter().enumerate() {
                    padded[to + i * stride] = padded[to + i * stride] + from;
                }
            });
        }
        geometry.for_image_rows(band, #[inline(always)] |to, from| {
            rows::add(&mut sample[to..][..width], &padded[from..]);
        });
    }
}
