//! Convolutions and poolings of random shapes, against loops written straight from their definitions.

use crate::support::assert_near;
use tensor_core::nn::{self, AvgPool2d, ConvOptions, MaxPool2d};
use tensor_core::prelude::*;

fn pick(choices: &[usize]) -> usize {
    choices[Tensor::<i64>::randint(0, choices.len(), ()).item() as usize]
}

#[derive(Debug)]
struct Windows {
    size: [usize; 2],
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
}

impl Windows {
    fn random(size: [usize; 2], pools: bool) -> Windows {
        loop {
            let [kernel, stride, dilation, padding] =
                [&[1, 2, 3, 3, 5][..], &[1, 1, 1, 2, 2, 3], &[1, 1, 1, 2, 4, 30], &[0, 1, 2, 6]]
                    .map(|of| [pick(of), pick(of)]);
            let fits = |i: usize| {
                (kernel[i] - 1) * dilation[i] < size[i] + 2 * padding[i] && (!pools || padding[i] <= kernel[i] / 2)
            };
            if fits(0) && fits(1) {
                return Windows { size, kernel, stride, padding, dilation };
            }
        }
    }

    /// For each window of a result with this shape, its taps that lie in the image and their places.
    fn taps(&self, result: &[usize]) -> Vec<Vec<(usize, usize)>> {
        let place = |axis: usize, window: usize, tap: usize| {
            let at = (window * self.stride[axis] + tap * self.dilation[axis]).checked_sub(self.padding[axis]);
            at.filter(|&at| at < self.size[axis])
        };
        let tap = |window: usize, tap: usize| {
            let (y, x) = (
                place(0, window / result[3], tap / self.kernel[1])?,
                place(1, window % result[3], tap % self.kernel[1])?,
            );
            Some((tap, y * self.size[1] + x))
        };
        let window = |window| (0..self.kernel[0] * self.kernel[1]).filter_map(|at| tap(window, at)).collect();
        (0..result[2] * result[3]).map(window).collect()
    }
}

/// Small whole numbers, so that every sum is exact in f32 too. None is zero, which Winograd's method would refuse.
fn whole<T: Float>(shape: &[usize]) -> (Tensor<T>, Vec<f64>) {
    let values = Tensor::<i32>::randint(-3, 4, shape);
    let values = values.masked_fill(&values.eq(0), 4);
    (in_any_order(values.cast::<T>()).with_grad(), values.double().to_vec())
}

/// The same images with their channels first or last, or as a part of larger ones.
fn in_any_order<T: Float>(x: Tensor<T>) -> Tensor<T> {
    let last = |x: &Tensor<T>| x.permute([0, 2, 3, 1]).contiguous().permute([0, 3, 1, 2]);
    match if x.shape().len() == 4 { pick(&[0, 0, 1, 1, 2]) } else { 0 } {
        0 => x,
        1 => last(&x),
        _ => last(&x.repeat([1, 2, 1, 2])).narrow(1, x.shape()[1], x.shape()[1]).narrow(3, 0, x.shape()[3]),
    }
}

fn convolve<T: Float>([samples, groups, channels, filters]: [usize; 4], windows: Windows) {
    let Windows { size, kernel, stride, padding, dilation } = windows;
    let (x, xs) = whole::<T>(&[samples, groups * channels, size[0], size[1]]);
    let ((weight, ws), (bias, bs)) =
        (whole::<T>(&[groups * filters, channels, kernel[0], kernel[1]]), whole::<T>(&[groups * filters]));
    let (options, biased) =
        (ConvOptions::new().stride(stride).padding(padding).dilation(dilation).groups(groups), pick(&[0, 1]) == 1);
    let y = nn::conv2d(&x, &weight, biased.then_some(&bias), &options);
    let ((seed, seeds), taps) = (whole::<T>(y.shape()), windows.taps(y.shape()));
    y.backward_with(&seed);

    let [mut ys, mut dx, mut dw] = [y.numel(), xs.len(), ws.len()].map(|len| vec![0.0; len]);
    for (at, y) in ys.iter_mut().enumerate() {
        let (plane, filter) = (at / taps.len(), at / taps.len() % (groups * filters));
        *y = if biased { bs[filter] } else { 0.0 };
        for channel in 0..channels {
            let first = [
                (plane / filters * channels + channel) * size[0] * size[1],
                (filter * channels + channel) * kernel[0] * kernel[1],
            ];
            for &(tap, place) in &taps[at % taps.len()] {
                let (x, w) = (first[0] + place, first[1] + tap);
                *y += xs[x] * ws[w];
                dx[x] += seeds[at] * ws[w];
                dw[w] += seeds[at] * xs[x];
            }
        }
    }
    for (name, actual, expected) in
        [("result", y, ys), ("input", x.grad().unwrap(), dx), ("weight", weight.grad().unwrap(), dw)]
    {
        assert!(
            actual.equal(&Tensor::from_vec(expected, actual.shape()).cast::<T>()),
            "{name} of {} {:?}, {windows:?}",
            T::DTYPE,
            [samples, groups, channels, filters]
        );
    }
}

#[test]
fn convolutions_match_their_definition() {
    manual_seed(4);
    for round in 0..120 {
        // Some are large in their planes, and the others in their channels.
        let (size, most) = match round % 8 {
            0 => ([pick(&[1, 2]), pick(&[1700, 5000])], 5),
            1 => ([pick(&[40, 75]), pick(&[33, 64])], 5),
            _ => ([pick(&[1, 2, 7, 9]), pick(&[1, 3, 7, 18])], 270),
        };
        let filters = pick(&[1, 2, 4, 5, 5, 17, 37, 270]).min(most);
        let channels = pick(&[1, 1, 3, 5, 6, 70]).min(most).min(700 / filters);
        let sizes = [pick(&[1, 2, 7]).min(most / 2), pick(&[1, 1, 3]).min(most / 2), channels, filters];
        DTYPES[round % 5](sizes, Windows::random(size, false));
    }
}

const DTYPES: [fn([usize; 4], Windows); 5] =
    [convolve::<f32>, convolve::<f64>, convolve::<bf16>, convolve::<f32>, convolve::<f16>];

#[test]
fn depthwise_convolutions_match_their_definition() {
    manual_seed(8);
    for round in 0..40 {
        let (size, groups) = match round % 8 {
            0 => ([pick(&[1, 37]), pick(&[45, 300])], pick(&[8, 19])),
            _ => ([pick(&[1, 7, 14]), pick(&[2, 7, 17])], pick(&[8, 16, 21, 70])),
        };
        DTYPES[round % 5]([pick(&[1, 3]), groups, 1, 1], Windows::random(size, false));
    }
}

#[test]
fn the_phases_of_strided_convolutions_match_their_definition() {
    manual_seed(9);
    for round in 0..20 {
        let (kernel, stride) = ([pick(&[2, 3, 4]), pick(&[3, 4, 7])], [pick(&[1, 2]), pick(&[2, 3])]);
        let (size, padding) = ([pick(&[4, 9]), pick(&[19, 40])], [pick(&[0, 1]), pick(&[0, 1, 5])]);
        let sizes = [pick(&[1, 2]), pick(&[1, 2]), pick(&[5, 18]), pick(&[3, 11])];
        DTYPES[round % 5](sizes, Windows { size, kernel, stride, padding, dilation: [1; 2] });
    }
}

#[test]
fn a_transposed_convolution_is_the_gradient_of_an_input_plus_its_bias() {
    fn check<T: Float>([channels, filters, groups, kernel, stride]: [usize; 5]) {
        let options = ConvOptions::new().stride(stride).padding(1).groups(groups);
        let [x, weight, bias] = [&[2, channels, 6, 9][..], &[channels, filters / groups, kernel, kernel], &[filters]]
            .map(|shape| whole::<T>(shape).0.detach());
        let y = nn::conv_transpose2d(&x, &weight, Some(&bias), &options);
        let images = Tensor::<f64>::zeros(y.shape()).with_grad();
        nn::conv2d(&images, &weight.double(), None, &options).backward_with(&x.double());
        assert!(y.equal(&(images.grad().unwrap() + bias.double().reshape([filters, 1, 1])).cast::<T>()));
    }
    manual_seed(10);
    for sizes in [[9, 70, 1, 4, 2], [16, 12, 2, 3, 2], [20, 20, 20, 4, 2], [6, 3, 1, 3, 1], [7, 6, 1, 2, 3]] {
        check::<f32>(sizes);
        check::<bf16>(sizes);
    }
}

#[test]
fn a_gap_between_rows_brings_no_infinity_to_a_weight() {
    let (mut x, weight) = (Tensor::<f32>::ones([1, 1, 3, 3]), Tensor::ones([1, 1, 1, 2]).with_grad());
    x.slice_assign((0, 0, 0, 2), f32::INFINITY);
    nn::conv2d(&x, &weight, None, &ConvOptions::new()).sum(..).backward();
    assert_eq!(weight.grad().unwrap().to_vec(), [6.0, f32::INFINITY]);

    // Nor does the term that fills up a pair of bf16, after the last of three windows.
    let (mut x, weight) = (Tensor::<bf16>::ones([1, 16, 1, 4]), Tensor::ones([8, 16, 1, 2]).with_grad());
    x.slice_assign((0, .., 0, 3), f32::INFINITY);
    nn::conv2d(&x, &weight, None, &ConvOptions::new()).sum(..).backward();
    assert_eq!(weight.grad().unwrap().float().to_vec(), [3.0, f32::INFINITY].repeat(8 * 16));
}

#[test]
fn poolings_match_their_definition() {
    manual_seed(5);
    for round in 0..60 {
        let size =
            if round % 6 == 0 { [pick(&[1, 90]), pick(&[70, 130])] } else { [pick(&[3, 8, 13]), pick(&[4, 9, 30])] };
        let size = if size[0] == 1 { [1, 50 * size[1]] } else { size };
        let (mut windows, ceil) = (Windows::random(size, true), round % 2 == 0);
        let Windows { kernel, stride, padding, dilation, .. } = windows;
        let [samples, channels] = if round % 3 == 0 { [2, 1] } else { [pick(&[1, 2]), pick(&[5, 37])] };
        let x = in_any_order(Tensor::<i32>::randint(-2, 3, [samples, channels, size[0], size[1]]).float());
        let spoilt = x.masked_fill(&x.le(0), f32::NEG_INFINITY).masked_fill(&x.rand_like().lt(0.02), f32::NAN);
        let spoilt = in_any_order(spoilt).with_grad();
        let pool = MaxPool2d::new(kernel).stride(stride).padding(padding).dilation(dilation).ceil_mode(ceil);
        let (y, xs, len) = (pool.forward(&spoilt), spoilt.to_vec(), size[0] * size[1]);
        y.sum(..).backward();
        let (taps, mut dx) = (windows.taps(y.shape()), vec![0.0; xs.len()]);
        let maximum = |at: usize| {
            let places = taps[at % taps.len()].iter().map(|(_, place)| at / taps.len() * len + place);
            let best = places.reduce(|best, next| if xs[next] > xs[best] || xs[next].is_nan() { next } else { best });
            best.inspect(|&best| dx[best] += 1.0).map_or(f32::NEG_INFINITY, |best| xs[best])
        };
        let expected = format!("{:?}", (0..y.numel()).map(maximum).collect::<Vec<_>>());
        for y in [y, pool.forward(&spoilt.detach())] {
            assert!(format!("{:?}", y.to_vec()) == expected, "maxima of {windows:?}");
        }
        assert!(spoilt.grad().unwrap().to_vec() == dx, "places of {windows:?}");

        windows.dilation = [1, 1];
        let x = x.with_grad();
        let y =
            AvgPool2d::new(kernel).stride(stride).padding(padding).ceil_mode(ceil).count_include_pad(false).forward(&x);
        let (taps, xs) = (windows.taps(y.shape()), x.double().to_vec());
        let ((seed, seeds), mut dx) = (whole::<f32>(y.shape()), vec![0.0; xs.len()]);
        y.backward_with(&seed);
        for (at, seed) in seeds.iter().enumerate() {
            let own = &taps[at % taps.len()];
            own.iter().for_each(|(_, place)| dx[at / taps.len() * len + place] += seed / own.len() as f64);
        }
        assert_near(&format!("{windows:?}"), &x.grad().unwrap().double(), &Tensor::from_vec(dx, x.shape()), 1e-5);
        let mean = |at: usize| {
            let own = &taps[at % taps.len()];
            own.iter().map(|(_, place)| xs[at / taps.len() * len + place]).sum::<f64>() / own.len() as f64
        };
        assert_near(
            &format!("{windows:?}"),
            &y.double(),
            &Tensor::from_vec((0..y.numel()).map(mean).collect(), y.shape()),
            1e-7,
        );
    }
}

#[test]
fn a_global_average_is_the_same_with_the_channels_last() {
    manual_seed(11);
    let (x, xs) = whole::<f32>(&[2, 4, 8, 37]);
    let means = nn::adaptive_avg_pool2d(&x.contiguous().permute([0, 3, 1, 2]), 1);
    let mean = |at: usize| (0..32).map(|place| xs[(at / 37 * 32 + place) * 37 + at % 37]).sum::<f64>() / 32.0;
    assert_eq!((means.shape(), means.double().to_vec()), (&[2, 37, 1, 1][..], Vec::from_iter((0..74).map(mean))));
    means.sum(..).backward();
    assert!(x.grad().unwrap().eq(1.0 / 32.0).all(..).item());
}

#[test]
fn squares_and_patches_match_their_definition() {
    manual_seed(6);
    let square = |size, padding| Windows { size, kernel: [3; 2], stride: [1; 2], padding, dilation: [1; 2] };
    convolve::<f32>([1, 1, 27, 50], square([19, 21], [1, 1]));
    convolve::<f32>([5, 2, 24, 25], square([7, 9], [1, 0]));
    convolve::<f32>([2, 1, 300, 24], square([13, 18], [1, 1]));
    convolve::<f16>([1, 1, 25, 130], square([9, 8], [1, 1]));
    convolve::<f32>([1, 1, 24, 24], square([3, 531], [2, 1]));
    convolve::<f32>(
        [2, 2, 3, 6],
        Windows { size: [6, 8], kernel: [2, 4], stride: [2, 4], padding: [0; 2], dilation: [1; 2] },
    );

    // The transforms of a 3 by 3 kernel would make NaN of an infinity.
    let mut x = Tensor::<f32>::ones([1, 24, 16, 16]);
    x.slice_assign((0, 0, 5, 6), f32::INFINITY);
    let y = nn::conv2d(&x, &Tensor::ones([24, 24, 3, 3]), None, &ConvOptions::new());
    assert_eq!([y.eq(f32::INFINITY), y.eq(216)].map(|mask| mask.sum(..).item()), [24 * 9, 24 * (196 - 9)]);
}

#[test]
fn deep_filters_and_large_phases_match_their_definition() {
    manual_seed(7);
    let windows =
        |size, kernel, stride, padding| Windows { size, kernel: [kernel; 2], stride, padding, dilation: [1; 2] };
    // More channels than are transformed at a time, whatever the cache.
    convolve::<f32>([1, 1, 1030, 25], windows([7, 7], 3, [1, 1], [1, 1]));
    convolve::<f32>([1, 3, 25, 29], windows([8, 7], 3, [1, 1], [1, 1]));
    // The phases of the input's gradient are written together. In the second, some positions have none.
    convolve::<f32>([1, 5, 1, 1], windows([131, 134], 3, [2, 2], [1, 1]));
    convolve::<f32>([1, 7, 1, 1], windows([131, 134], 2, [2, 3], [5, 0]));
}

#[test]
fn an_infinite_weight_reaches_only_the_places_that_it_meets() {
    for (channels, groups) in [(1, 1), (24, 1), (24, 24)] {
        let x = Tensor::<f32>::ones([1, channels, 8, 8]).with_grad();
        let mut weight = Tensor::ones([channels, channels / groups, 3, 3]);
        weight.slice_assign((.., .., 0, 0), f32::INFINITY);
        let y = nn::conv2d(&x, &weight, None, &ConvOptions::new().padding(1).groups(groups));
        y.backward_with(&y.ones_like());
        // The first tap never meets the last row or column.
        let taps = |at: usize| if at.is_multiple_of(7) { 2 } else { 3 };
        let expected = (0..x.numel()).map(|i| match (i / 8 % 8, i % 8) {
            (row, column) if row < 7 && column < 7 => f32::INFINITY,
            (row, column) => (taps(row) * taps(column) * channels / groups) as f32,
        });
        assert_eq!(x.grad().unwrap().to_vec(), Vec::from_iter(expected), "{channels} channels in {groups} groups");
    }
}
