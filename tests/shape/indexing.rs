//! Gathers and scatters against plain loops, on any strides and thread counts.

use crate::support::{Random, flat, for_positions};
use tensor_core::cpu::set_num_threads;
use tensor_core::prelude::*;

/// Floats whose sum depends on its order.
fn uneven(random: &mut Random, shape: &[usize]) -> Tensor<f32> {
    random.integers(shape, 1 << 20).float() * 0.001 - 500
}

/// `index` addresses single elements, or whole positions of the axis if it is a `list`.
fn check(random: &mut Random, shape: &[usize], axis: usize, reach: &[usize], list: bool, threads: &[usize]) {
    let (x, source) = (uneven(random, shape), uneven(random, reach));
    let index = random.integers(if list { &reach[axis..=axis] } else { reach }, shape[axis]);
    let (base, from, at) = (x.to_vec(), source.to_vec(), index.to_vec());
    let (mut picked, mut replaced, mut added) = (Vec::new(), base.clone(), base.clone());
    for_positions(reach, |position| {
        let i = picked.len();
        let target = flat(shape, position, axis, at[if list { position[axis] } else { i }] as usize);
        picked.push(base[target]);
        replaced[target] = from[i];
        added[target] += from[i];
    });
    for &count in threads {
        set_num_threads(count);
        let case = format!("{shape:?} along {axis} by {reach:?} on {count} threads");
        let mut stored = |x: &Tensor<f32>| if random.below(2) == 0 { x.clone() } else { random.scrambled(x) };
        let (x, source) = (stored(&x), stored(&source));
        let index = random.scrambled(&index.int());
        if list {
            assert!(x.index_select(axis, &index).to_vec() == picked, "index_select of {case}");
            assert!(x.index_add(axis, &index, &source).to_vec() == added, "index_add of {case}");
        } else {
            assert!(x.gather(axis, &index).to_vec() == picked, "gather of {case}");
            assert!(x.scatter(axis, &index, &source).to_vec() == replaced, "scatter of {case}");
            assert!(x.scatter_add(axis, &index, &source).to_vec() == added, "scatter_add of {case}");
        }
    }
}

#[test]
fn indexing_matches_plain_loops_on_any_thread_count() {
    let mut random = Random(2);
    for case in 0..600 {
        let shape: Vec<_> = (0..=random.below(4)).map(|_| random.pick(&[1, 2, 3, 5])).collect();
        let (axis, list) = (random.below(shape.len()), case % 2 == 0);
        let mut reach: Vec<_> = shape.iter().map(|&size| if list { size } else { size - random.below(2) }).collect();
        reach[axis] = random.below(8);
        check(&mut random, &shape, axis, &reach, list, &[1]);
    }
    let large: [(&[usize], usize, usize); 5] =
        [(&[37, 67], 0, 1300), (&[7, 11, 33], 1, 310), (&[301, 5], 1, 170), (&[61, 7, 3], 1, 290), (&[900], 0, 40_000)];
    for (shape, axis, len) in large {
        let mut reach = shape.to_vec();
        reach[axis] = len;
        for list in [true, false] {
            check(&mut random, shape, axis, &reach, list, &[1, 2, 5]);
        }
    }
    set_num_threads(0);
}

#[test]
fn every_dtype_moves_and_every_integer_indexes() {
    fn check<T: Element, I: Integer>() {
        let (x, index) = (to_tensor::<T>([[0, 1], [1, 1], [1, 0]]), to_tensor::<I>([2, 0]));
        let rows = x.index_select(0, &index);
        assert_eq!(rows.long().to_vec(), [1, 0, 0, 1]);
        assert_eq!(x.zeros_like().index_add(0, &index, &rows).long().to_vec(), [0, 1, 0, 0, 1, 0]);
        assert_eq!(x.scatter(0, &index.unsqueeze(0), &rows).flip(0).tril(0).long().to_vec(), [1, 0, 1, 1, 0, 0]);
    }
    macro_rules! pairs {
        ($($element:ty: $index:ty),*) => {$(check::<$element, $index>();)*};
    }
    pairs!(bool: u8, u8: u16, u16: u32, u32: u64, u64: i8, i8: i16, i16: i32, i32: i64, i64: u8, f16: u16, bf16: u32);
    pairs!(f32: u64, f64: i8, Complex<f32>: i16, Complex<f64>: i32);
}

#[test]
fn an_expanded_index_acts_as_its_copy_does() {
    manual_seed(6);
    let (x, source) = (Tensor::<i32>::randint(-9, 9, [3, 5, 20]), Tensor::<i32>::randint(-9, 9, [3, 70, 20]));
    for shape in [[1, 70, 1], [3, 70, 1], [3, 1, 1], [1, 70, 20]] {
        let index = Tensor::<u8>::randint(0, 5, shape).expand([3, 70, 20]);
        let copy = index.contiguous();
        assert!(x.gather(1, &index).equal(&x.gather(1, &copy)));
        assert!(x.scatter(1, &index, &source).equal(&x.scatter(1, &copy, &source)));
        assert!(x.scatter_add(1, &index, &source).equal(&x.scatter_add(1, &copy, &source)));
        let error = x.try_gather(1, &index.full_like(5).narrow(2, 0, 1).expand([3, 70, 20])).unwrap_err();
        assert_eq!(error.to_string(), "gather: index 5 is out of range for axis 1 of shape [3, 5, 20]");
    }
}
