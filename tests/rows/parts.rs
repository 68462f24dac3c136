//! Rows in parts and in groups.

use crate::support::{SHAPES, assert_alike, assert_fails, leaf, on_device, order};
use tensor_core::{autograd::grad, prelude::*};

define_ops! {
    fn gated<T: Float>(x: [[T]; 2], scale: T) -> [T] {
        let [gate, up] = x;
        gate.silu() * up * scale
    }

    fn turn<T: Float>(x: [[T; 2]], angle: [T]) -> [[T; 2]] {
        let [a, b] = x;
        [a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()]
    }

    /// From thirds to triples, with the parts' means taken out.
    fn regroup<T: Float>(mut x: [[T]; 3], shift: [[T]; 3]) -> ([[T; 3]], T) {
        let mut total = 0;
        for i in 0..3 {
            total += x[i].sum() * (i + 1);
            x[i] = (x[i] - x[i].mean()) * shift[2 - i];
        }
        (x, total / x[0].len())
    }

    fn turn_and_gate<T: Float>(x: [[T; 2]], angle: [T], back: bool) -> [T] {
        let turned = turn(x, angle);
        let (chosen, _): ([[T]; 2], T) = if back { (turn(turned, -angle), 0) } else { (turned, 1) };
        gated(chosen, 2)
    }

    #[grad(x = [grad.0[1] * 2, grad.0[0] + grad.1], y = 0)]
    fn swapped<T: Float>(x: [[T]; 2], y: [[T; 2]]) -> ([[T]; 2], T) {
        ([x[1] + y[0], x[0] + y[1]], x[0].max())
    }

    /// The Walsh-Hadamard transform of each group, by butterflies.
    fn hadamard<T: Float>(mut x: [[T; 8]]) -> [[T; 8]] {
        for stage in 0..3 {
            let half = 1 << stage;
            for block in 0..4 >> stage {
                for i in 0..half {
                    let low = (block << (stage + 1)) | i;
                    let (a, b) = (x[low], x[low ^ half]);
                    x[low] = a + b;
                    x[low ^ half] = a - b;
                }
            }
        }
        x
    }

    fn shuffled(x: [[f32; 4]]) -> [[f32; 4]] {
        let mut y = x;
        for i in 0..8 / 2 {
            y[i] = 100 * x[(i - 1) % 4] + 10 * x[i / 2] + x[i & 2] + i / 2;
        }
        y
    }

    fn twice<T: Element>(x: [T]) -> [[T; 2]] { [x; 2] }
    fn packed(x: [[u8; 2]]) -> [u8] { x[0] | (x[1] << 4) }
    fn turn_in_place<T: Float>(x: &mut [[T; 2]], count: &mut T, angle: [T]) { *x = turn(*x, angle); *count += 1; }
    fn turn_twice<T: Float>(mut x: [[T; 2]], mut count: T) -> ([[T; 2]], T) {
        turn_in_place(&mut x, &mut count, 0.25);
        turn_in_place(&mut x, &mut count, 0.5);
        (x, count)
    }
}

fn turned<T: Float>(x: &Tensor<T>, angle: &Tensor<T>) -> Tensor<T> {
    let [a, b] = [0, 1].map(|k| x.unflatten(-1, [-1, 2]).select(-1, k));
    Tensor::stack(&[&a * angle.cos() - &b * angle.sin(), &b * angle.cos() + &a * angle.sin()], -1).flatten(-2, -1)
}

#[test]
fn halves_and_pairs_in_any_layout() {
    on_device(|| {
        for (i, shape @ [a, b, len]) in SHAPES.into_iter().enumerate() {
            let (x, scale, angle) = (leaf(&[a, b, 2 * len], i), leaf(&[b], i), leaf(&shape[i % 3..], i / 2));
            let plain = || x.narrow(-1, 0, len).silu() * x.narrow(-1, len, len) * scale.unsqueeze(-1);
            assert_alike(&[&x, &scale], order(shape).min(2), [&|| gated(&x, &scale), &plain]);
            assert_alike(&[&x, &angle], order(shape), [&|| turn(&x, &angle), &|| turned(&x, &angle)]);
        }
    });
}

#[test]
fn parts_broadcast_and_are_reduced() {
    on_device(|| {
        for (i, shape @ [a, b, len]) in SHAPES.into_iter().enumerate().take(7) {
            // The last has parts of one element, which are stretched.
            let shifts: [&[usize]; 3] = [&[3 * len], &[a, 1, 3 * len], &[b, 3]];
            let (x, shift) = (leaf(&[a, b, 3 * len], i), leaf(shifts[i % 3], i));
            let fused = || {
                let (triples, total) = regroup(&x, &shift);
                triples * total.unsqueeze(-1)
            };
            let plain = || {
                let [x, shift] = [&x, &shift].map(|all| all.unflatten(-1, [3, -1]));
                let total = (x.sum(-1) * Tensor::<f64>::new([1.0, 2.0, 3.0])).sum(Keep(-1)) / len;
                ((&x - x.mean(Keep(-1))) * shift.flip(-2)).transpose(-1, -2).flatten(-2, -1) * total
            };
            assert_alike(&[&x, &shift], order(shape).min(2), [&fused, &plain]);
        }
        // Pairs that the other input broadcasts.
        let (x, angle) = (leaf(&[10], 0), leaf(&[4, 5], 1));
        assert_alike(&[&x, &angle], 2, [&|| turn(&x, &angle), &|| turned(&x, &angle)]);
        assert_eq!(
            regroup(&Tensor::<f32>::new([1.0, 3.0, 0.0, 4.0, 5.0, 5.0]), 2).0.to_vec(),
            [-2., -4., 0., 2., 4., 0.]
        );
    });
}

#[test]
fn ops_hand_parts_to_each_other() {
    on_device(|| {
        let (x, angle, back) = (leaf(&[2, 6], 0), leaf(&[3], 0), Tensor::<bool>::new([true, false]));
        let plain = || {
            let chosen = back.unsqueeze(-1).if_else::<f64>(&x, turned(&x, &angle)).unflatten(-1, [3, 2]);
            chosen.select(-1, 0).silu() * chosen.select(-1, 1) * 2
        };
        assert_alike(&[&x, &angle], 2, [&|| turn_and_gate(&x, &angle, &back), &plain]);
    });
}

#[test]
fn a_stated_gradient_has_parts() {
    on_device(|| {
        let [x, y] = [[1.0, 2.0, 3.0, 4.0], [0.0, 10.0, 20.0, 30.0]].map(|all| Tensor::<f32>::new(all).with_grad());
        let (both, most) = swapped(&x, &y);
        assert_eq!(both.to_vec(), [3.0, 24.0, 11.0, 32.0]);
        ((both * x.detach()).sum(..) + most * 100).backward();
        assert_eq!((x.grad().unwrap().to_vec(), y.grad().unwrap().to_vec()), (vec![6., 8., 101., 102.], vec![0.; 4]));
    });
}

#[test]
fn parts_of_every_size_of_dtype() {
    fn check<T: Element>() {
        let x = Tensor::<i64>::randint(0, 4, [3, 70]).cast::<T>();
        assert!(twice(&x).equal(&Tensor::stack(&[&x, &x], -1).flatten(1, 2)), "{}", T::DTYPE);
    }
    fn rounded_once<T: Float>() {
        let [x, angle] = [&[5, 66][..], &[33]].map(|shape| Tensor::<T>::randn(shape).with_grad());
        let (ours, exact) = (turn(&x, &angle), turned(&x.double(), &angle.double()));
        let of_angle = [ours.double(), exact.clone()].map(|y| grad(&y.sum(..), &angle).double());
        assert_close!(ours.double(), exact, rtol = T::EPSILON.into() * 0.51, atol = 1e-5);
        assert_close!(of_angle[0], of_angle[1], rtol = T::EPSILON.into(), atol = 1e-5);
    }
    on_device(|| {
        macro_rules! each { ($($t:ty),*) => { $(check::<$t>();)* } }
        each!(bool, u8, i16, f16, bf16, f32, i64, Complex<f32>, Complex<f64>);
        rounded_once::<bf16>();
        rounded_once::<f32>();
        assert_eq!(packed(&Tensor::new([1, 2, 15, 0])).to_vec(), [0x21, 0x0f]);
    });
}

#[test]
fn parts_are_written_in_place() {
    on_device(|| {
        let (old, mut count) = (Tensor::<f64>::randn([3, 8]), Tensor::<f64>::zeros([3]));
        let (mut x, angle) = (old.clone(), Tensor::<f64>::randn([4]));
        turn_in_place(&mut x, &mut count, &angle);
        turn_in_place(&mut x, &mut count, &angle);
        assert_close!(x, turned(&old, &(&angle * 2)));
        let (again, count) = turn_twice(&old, count);
        assert_close!(again, turned(&old, &Tensor::new(0.75)));
        assert_eq!(count.to_vec(), [4.0; 3]);
        let wider = Tensor::<f64>::zeros([2, 3, 4]);
        assert_fails(|| turn_in_place(&mut x, &mut count.clone(), &wider), &["[2, 3, 8]", "[3, 8]"]);
    });
}

#[test]
fn empty_parts_and_shapes_that_do_not_divide() {
    on_device(|| {
        for shape @ [rows, len] in [[0, 4], [3, 0]] {
            let (x, angle) = (leaf(&shape, 0), leaf(&[len / 2], 0));
            assert_eq!((turn(&x, &angle).shape(), gated(&x, 1).shape()), (&shape[..], &[rows, len / 2][..]));
            turn(&x, &angle).sum(..).backward();
            assert_eq!((x.grad().unwrap().shape(), angle.grad().unwrap().to_vec()), (&shape[..], vec![0.0; len / 2]));
        }
        let ones = |shape: &[usize]| Tensor::<f32>::ones(shape);
        assert_fails(|| gated(&ones(&[2, 5]), 1), &["gated: ", "[2, 5]", "2 equal parts"]);
        assert_fails(|| turn(&ones(&[1]), 0), &["turn: ", "groups of 2"]);
        assert_fails(|| turn(&ones(&[]), ones(&[3])), &["turn: ", "no axes"]);
        assert_fails(|| turn(&ones(&[6]), ones(&[6])), &["turn: ", "shape [6] is 2 parts of shape [3]"]);
    });
}

#[test]
fn an_index_of_a_part_takes_the_integer_operators() {
    on_device(|| {
        let sign = |at: u32| if ((at / 8) & (at % 8)).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        let (matrix, x) = (Tensor::<f64>::from_vec((0..64).map(sign).collect(), [8, 8]), leaf(&[3, 16], 1));
        assert_alike(&[&x], 2, [&|| hadamard(&x), &|| x.reshape([6, 8]).matmul(&matrix).reshape([3, 16])]);
        // Outside an index, `i / 2` is a float.
        assert_eq!(shuffled(&Tensor::new([1.0, 2.0, 3.0, 4.0])).to_vec(), [411.0, 111.5, 224.0, 324.5]);
    });
}
