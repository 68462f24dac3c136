//! Tensors that are too large for the processor's caches, whose loops are cut up among threads.

use tensor_core::prelude::*;

const ROWS: usize = 2_203;
const COLUMNS: usize = 1_031;

fn values(step: usize) -> Vec<i32> {
    (0..ROWS * COLUMNS).map(|i| (i * step % 61) as i32).collect()
}

#[test]
fn every_route_gives_each_element_its_own_result() {
    fn check<T: Float>(a: &[i32], b: &[i32]) {
        let tensor = |values: &[i32]| Tensor::from_vec(values.to_vec(), [values.len()]).cast::<T>();
        let (x, y) = (tensor(a), tensor(b));
        // The offset moves the cuts off the start of the result.
        let mut z = (x.slice(1..) + y.slice(..-1)) * 2;
        z -= x.slice(..-1);
        let expected = (0..a.len() - 1).map(|i| (a[i + 1] + b[i]) * 2 - a[i]);
        assert!(z.int().to_vec().into_iter().eq(expected), "{}", T::DTYPE);

        let biased = x.reshape([ROWS, COLUMNS]) + y.slice(..COLUMNS);
        let spread = biased.slice((.., 1..)) - y.slice(..ROWS).unsqueeze(1);
        let places = (0..ROWS).flat_map(|row| (1..COLUMNS).map(move |column| (row, column)));
        let expected = places.map(|(row, column)| a[row * COLUMNS + column] + b[column] - b[row]);
        assert!(spread.int().to_vec().into_iter().eq(expected), "{}", T::DTYPE);
    }
    let (a, b) = (values(7), values(11));
    check::<f32>(&a, &b);
    check::<f16>(&a, &b);
}

#[test]
fn a_zero_divisor_is_found_anywhere() {
    let len = ROWS * COLUMNS;
    for place in [0, len / 2, len - 1] {
        let mut divisors = vec![1i32; len];
        divisors[place] = 0;
        let divisors = Tensor::from_vec(divisors, [len]);
        crate::checks::assert_panics(&["division by zero"], || divisors.floor_divide(&divisors));
    }
}

#[test]
fn large_parts_of_a_join_keep_their_places() {
    // Uneven widths and a small part between large ones, in runs both short and long.
    for (rows, widths) in [(3001, [33, 1, 70, 6]), (20_001, [1, 1, 0, 1]), (17, [1500, 0, 2001, 1100])] {
        let total: usize = widths.iter().sum();
        let (all, mut start) = (Tensor::<i32>::arange(0, rows * total, 1).reshape([rows, total]), 0);
        let mut parts = widths.map(|width| {
            start += width;
            all.narrow(1, start - width, width).contiguous()
        });
        parts[2] = parts[2].t().contiguous().t();
        assert!(Tensor::cat(&parts, 1).to_vec().into_iter().eq(0..(rows * total) as i32), "{widths:?}");
    }
}

#[test]
fn a_value_for_each_channel_meets_its_own_elements() {
    for [samples, channels, side] in [[12, 131, 7], [5, 40, 13], [6, 3001, 2]] {
        let shape = [samples, channels, side, side];
        let x = Tensor::<i32>::arange(0, shape.iter().product::<usize>(), 1).reshape(shape);
        let shifts = Tensor::<i32>::arange(0, channels, 1).reshape([channels, 1, 1]) * 7;
        let expected = (0..x.numel()).map(|i| (i + 7 * (i / (side * side) % channels)) as i32);
        assert!((&x + shifts).to_vec().into_iter().eq(expected), "{shape:?}");
    }
}

#[test]
fn rows_of_any_length_and_layout_give_each_element_its_own_result() {
    fn check<T: Differentiable>(shape: [usize; 3]) {
        let pick = |end: usize| Tensor::<i64>::randint(0, end, ()).item() as usize;
        let operand = || {
            let own = shape.map(|size| if pick(4) == 0 { 1 } else { size });
            let values = Tensor::<i32>::randint(-50, 50, own);
            let stored = |x: Tensor<i32>| x.cast::<T>().contiguous();
            let laid = match pick(4) {
                0 => stored(values.transpose(1, 2)).transpose(1, 2),
                1 => stored(values.pad([0, 3], 0)).narrow(2, 0, own[2]),
                _ => stored(values.clone()),
            };
            let values = values.to_vec();
            let at = move |i: usize| {
                let index = [i / shape[2] / shape[1], i / shape[2] % shape[1], i % shape[2]];
                values[(0..3).fold(0, |at, axis| at * own[axis] + index[axis] % own[axis])]
            };
            (laid, at)
        };
        let [(x, xs), (y, ys), (z, zs)] = [(); 3].map(|()| operand());
        let mut result = x.expand(shape) + &y;
        result -= &z;
        let expected = (0..result.numel()).map(|i| xs(i) + ys(i) - zs(i));
        assert!(result.int().to_vec().into_iter().eq(expected), "{} {shape:?}", T::DTYPE);
    }
    manual_seed(3);
    for columns in [3, 49, 63, 64, 257, 600, 900, 1023, 1024, 1500] {
        for [samples, rows] in [[1, 40], [6, 3], [2, 9]] {
            check::<f32>([samples, rows, columns]);
            check::<f16>([samples, rows, columns]);
            check::<Complex<f64>>([samples, rows, columns]);
        }
    }
}
