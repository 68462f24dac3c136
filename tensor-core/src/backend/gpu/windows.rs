//! What the kernels of convolution and pooling are told about their windows.

use super::call::Call;

/// Windows that slide over a volume. An image has a depth of 1.
#[derive(Clone, Copy)]
pub struct Windows {
    /// The sizes of the volume, and the number of windows along each axis.
    pub input: [usize; 3],
    pub output: [usize; 3],
    pub kernel: [usize; 3],
    pub stride: [usize; 3],
    pub padding: [usize; 3],
    pub dilation: [usize; 3],
}

/// Puts `unused` before the numbers of fewer than three axes.
fn three_axes(sizes: &[usize], unused: usize) -> [usize; 3] {
    let mut all = [unused; 3];
    all[3 - sizes.len()..].copy_from_slice(sizes);
    all
}

impl Windows {
    /// From the numbers of up to three axes, in the order of the fields.
    pub fn new([input, output, kernel, stride, padding, dilation]: [&[usize]; 6]) -> Windows {
        let [input, output, kernel, stride, dilation] =
            [input, output, kernel, stride, dilation].map(|sizes| three_axes(sizes, 1));
        Windows { input, output, kernel, stride, padding: three_axes(padding, 0), dilation }
    }
}

impl Call<'_> {
    /// `WINDOWS`, for a kernel of `windows.c` with `count` jobs.
    pub fn windows(&mut self, count: usize, windows: &Windows) -> &mut Self {
        let Windows { input, output, kernel, stride, padding, dilation } = windows;
        let along = |axis: usize| [input, output, kernel, stride, padding, dilation].map(|sizes| sizes[axis]);
        self.sizes([count]).sizes((0..3).flat_map(along))
    }
}
