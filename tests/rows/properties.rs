//! Formulas against the same maths in plain tensor ops.

use crate::support::{SHAPES, assert_alike, leaf, on_device, order};
use tensor_core::{autograd::grad, prelude::*};

define_ops! {
    fn residual_norm<T: Float>(x: [T], residual: [T], weight: [T], eps: T) -> ([T], [T]) {
        let sum = x + residual;
        (sum * (sum.square().mean() + eps).rsqrt() * weight, sum)
    }

    fn distil<T: Float>(student: [T], teacher: [T], heat: T) -> T {
        let (log_q, log_p) = (student / heat - (student / heat).logsumexp(), (teacher / heat).log_softmax());
        (log_p.exp() * (log_p - log_q)).sum() * heat.pow(2)
    }

    fn span<T: Float>(x: [T], at: i32, shift: T) -> [T] {
        let tail = if x.positions() > at.long() { x * x.sum() } else { (x - shift).tanh() };
        tail * (x.max() - x.min() + x[at]) + x[x.len() - 1] / x.len()
    }

    fn either<T: Float>(x: [T], y: [T], choice: T) -> T {
        if choice > 0 { (x * y.softmax()).sum() } else if (x > 1).any() { x.exp().mean() } else { y[0] }
    }

    fn counts<T: Real>(x: [T], y: [T]) -> (T::Sum, T, T, bool, bool, i64) {
        (x.sum(), x.max(), (x + y).min(), (x > y).any(), x.all(), (x == y).sum())
    }

    fn centre<T: Differentiable>(z: [T], scale: T) -> [T] {
        (z - z.mean()) * scale + z.logsumexp()
    }

    fn gate<T: Float>(x: T, y: T, z: T) -> T {
        if x > 0 { x * y.tanh() } else { (x - z) * y }
    }
}

#[test]
fn a_norm_with_every_kind_of_broadcast() {
    on_device(|| {
        for (i, shape @ [a, b, len]) in SHAPES.into_iter().enumerate() {
            let weights: [&[usize]; 4] = [&[len], &[a, 1, len], &[b, 1], &[1]];
            for (k, weight) in weights.into_iter().enumerate().filter(|(k, _)| len < 2000 || (i + k) % 2 == 0) {
                let (x, residual, weight) = (leaf(&shape, i + k), leaf(&shape[k % 2..], k), leaf(weight, i));
                let eps = (Tensor::<f64>::rand([&[a, b][..], &[b], &[a, 1], &[]][k]) + 0.5).with_grad();
                let fused = || {
                    let (normal, sum) = residual_norm(&x, &residual, &weight, &eps);
                    if k == 0 { normal } else { normal * sum }
                };
                let plain = || {
                    let sum = &x + &residual;
                    let normal = &sum * (sum.square().mean(Keep(-1)) + eps.unsqueeze(-1)).rsqrt() * &weight;
                    if k == 0 { normal } else { normal * sum }
                };
                assert_alike(
                    &[&x, &residual, &weight, &eps],
                    if k == 0 { order(shape).min(2) } else { 1 },
                    [&fused, &plain],
                );
            }
        }
    });
}

#[test]
fn a_loss_of_two_rows() {
    on_device(|| {
        for (i, shape) in SHAPES.into_iter().enumerate() {
            let (student, teacher, heat) = (leaf(&shape, i), leaf(&shape[i % 3..], 0), Tensor::new(1.7).with_grad());
            let plain = || {
                let (log_q, log_p) =
                    [&student, &teacher].map(|x| x / &heat).map(|x| &x - x.exp().sum(Keep(-1)).log()).into();
                (log_p.exp() * (log_p - log_q)).sum(-1) * heat.square()
            };
            assert_alike(
                &[&student, &teacher, &heat],
                order(shape).min(2),
                [&|| distil(&student, &teacher, &heat), &plain],
            );
        }
    });
}

#[test]
fn extremes_positions_and_indices() {
    on_device(|| {
        for (i, shape @ [_, b, len]) in SHAPES.into_iter().enumerate() {
            // Whole numbers tie.
            let (x, shift) = ((leaf(&shape, i) * 2).round().detach().with_grad(), leaf(&[b], i));
            let at = Tensor::<i32>::randint(0, len, [shape[0], b]);
            let plain = || {
                let at = at.long().unsqueeze(-1);
                let after = Tensor::<i64>::arange(0, len, 1).gt(&at);
                let tail = after.if_else::<f64>(&x * x.sum(Keep(-1)), (&x - shift.unsqueeze(-1)).tanh());
                tail * (x.max(Keep(-1)) - x.min(Keep(-1)) + x.gather(-1, &at)) + x.narrow(-1, len - 1, 1) / len
            };
            assert_alike(&[&x, &shift], if len == 8 { 3 } else { 1 }, [&|| span(&x, &at, &shift), &plain]);
        }
    });
}

#[test]
fn rows_take_different_arms() {
    on_device(|| {
        for (i, shape) in SHAPES.into_iter().enumerate() {
            let (x, y) = (leaf(&shape, i), leaf(&shape[2..], i));
            for offset in [0, 9, -9] {
                let choice = Tensor::<f64>::randn(&shape[..2]) + offset;
                let plain = || {
                    let otherwise = x.gt(1).any(-1).if_else::<f64>(x.exp().mean(-1), y.select(0, 0));
                    choice.gt(0).if_else((&x * y.exp() / y.exp().sum(..)).sum(-1), otherwise)
                };
                assert_alike(
                    &[&x, &y],
                    if offset == 0 { order(shape).min(2) } else { 1 },
                    [&|| either(&x, &y, &choice), &plain],
                );
            }
        }
    });
}

#[test]
fn a_condition_may_be_one_for_all_rows() {
    define_ops! {
        fn chosen(x: [f32], y: f32, sums: bool, scale: f32) -> (f32, f32) {
            (if sums { x.sum() } else { 0 } + if sums { scale } else { 1 }, if sums { y } else { scale })
        }
    }
    on_device(|| {
        let (x, y) = (Tensor::<f32>::ones([3, 700, 8]).narrow(1, 0, 650), Tensor::<f32>::rand([3, 650]));
        for sums in [Tensor::new(true), Tensor::new(false), Tensor::new([[true], [false], [false]])] {
            let (first, second) = chosen(&x, &y, &sums, 2);
            assert!(first.equal(&sums.if_else::<f32>(10, 1).expand([3, 650])) && second.equal(&sums.if_else(&y, 2)));
        }
    });
}

#[test]
fn reductions_in_every_real_dtype() {
    fn check<T: Real>() {
        for shape in [[20, 5], [3, 2200]] {
            let [x, y] = [&shape[..], &shape[1..]].map(|shape| Tensor::<i64>::randint(0, 4, shape).cast::<T>());
            let (sum, most, least, any, all, same) = counts(&x, &y);
            assert!(sum.equal(&x.sum(-1)) && most.equal(&x.max(-1)) && least.equal(&(&x + &y).min(-1)), "{}", T::DTYPE);
            assert!(any.equal(&x.gt(&y).any(-1)) && all.equal(&x.all(-1)) && same.equal(&x.eq(&y).sum(-1)));
        }
    }
    on_device(|| {
        macro_rules! each { ($($t:ty),*) => { $(check::<$t>();)* } }
        each!(u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64);
        let (sum, most, least, ..) = counts(&Tensor::<f32>::new([[1.0, f32::NAN, 3.0]]), 0);
        assert!([sum, most, least].iter().all(|x| x.item().is_nan()));
    });
}

#[test]
fn complex_rows() {
    on_device(|| {
        let (re, im) = (leaf(&[4, 9], 0), leaf(&[4, 9], 1));
        let (z, scale) = (|| re.cdouble() + im.cdouble() * Complex::new(0.0, 0.3), || im.select(1, 0).cdouble().exp());
        let plain = || ((z() - z().mean(Keep(-1))) * scale().unsqueeze(-1) + z().exp().sum(Keep(-1)).log()).abs();
        assert_alike(&[&re, &im], 2, [&|| centre(&z(), scale()).abs(), &plain]);
    });
}

#[test]
fn half_rows_are_rounded_once() {
    fn check<T: Float>() {
        for shape @ [.., len] in [SHAPES[1], SHAPES[5], SHAPES[7]] {
            let [x, weight] = [leaf(&shape, len), leaf(&[len], 0)].map(|x| x.detach().cast::<T>().with_grad());
            let [wide_x, wide_weight] = [&x, &weight].map(|x| x.detach().double().with_grad());
            let (ours, exact) =
                (residual_norm(&x, 1, &weight, 0.25).0, residual_norm(&wide_x, 1, &wide_weight, 0.25).0);
            let seed = ours.rand_like();
            ours.backward_with(&seed);
            exact.backward_with(&seed.double());
            for (ours, exact) in [
                (ours, exact),
                (x.grad().unwrap(), wide_x.grad().unwrap()),
                (weight.grad().unwrap(), wide_weight.grad().unwrap()),
            ] {
                assert_close!(ours.double(), exact, rtol = T::EPSILON.into() * 0.51, atol = 2e-5);
            }
        }
    }
    on_device(|| (check::<f16>(), check::<bf16>()).1);
}

#[test]
fn a_broadcast_half_gradient_is_summed_before_it_is_rounded() {
    on_device(|| {
        let [x, y] = [&[3, 1][..], &[2, 1, 50]].map(|shape| Tensor::<bf16>::randn(shape).with_grad());
        let exact = grad(&gate(&x.double(), y.double(), 0.5).sum(..), &x).double();
        gate(&x, &y, 0.5).sum(..).backward();
        for ours in [x.grad().unwrap(), grad(&gate(&x, &y, 0.5).sum(..), &x)] {
            assert_close!(ours.double(), exact, rtol = 0.0, atol = 1e-5);
        }
    });
}

#[test]
fn empty_tensors() {
    on_device(|| {
        for shape @ [rows, len] in [[0, 4], [3, 0], [0, 0]] {
            let (x, weight, eps) = (leaf(&shape, 0), leaf(&[len], 0), Tensor::<f64>::new(1.0).with_grad());
            let normal = residual_norm(&x, 0, &weight, &eps).0;
            normal.sum(..).backward();
            assert_eq!((normal.shape(), x.grad().unwrap().shape()), (&shape[..], &shape[..]));
            assert_eq!(weight.grad().unwrap().to_vec(), vec![0.0; len]);
            assert_eq!(distil(&x, &weight, 2).to_vec(), vec![0.0; rows]);
        }
        define_ops! {
            fn of_nothing(x: [f32]) -> (f32, f32, f32, bool, bool, f32) {
                (x.sum(), x.mean(), x.logsumexp(), x.any(), x.all(), if x.len() > 0 { x.max() + x[0] } else { 7 })
            }
        }
        let (sum, mean, log, any, all, most) = of_nothing(&Tensor::zeros([1, 0]));
        assert_eq!(
            (sum.item(), log.item(), any.item(), all.item(), most.item()),
            (0.0, f32::NEG_INFINITY, false, true, 7.0)
        );
        assert!(mean.item().is_nan());
    });
}

#[test]
fn a_row_of_one_is_stretched_before_it_is_reduced() {
    on_device(|| {
        let (sum, .., same) = counts(&Tensor::<i32>::new([[3], [4]]), Tensor::<i32>::new([3, 3, 4]));
        assert_eq!((sum.to_vec(), same.to_vec()), (vec![9, 12], vec![2, 1]));
    });
}

#[test]
fn elementwise_gradients_are_summed_as_they_are_computed() {
    on_device(|| {
        let all: [[&[usize]; 3]; 6] = [
            [&[300, 1], &[200], &[]],
            [&[20_000], &[], &[1]],
            [&[5, 7, 24, 24], &[7, 1, 1], &[5, 1, 1, 24]],
            [&[6000, 3], &[3], &[6000, 1]],
            [&[2, 40_000], &[40_000], &[2, 1]],
            [&[131, 2, 67], &[131, 1, 67], &[2, 1]],
        ];
        for (i, shapes) in all.into_iter().enumerate() {
            let [x, y, z] =
                shapes.map(|shape| if shape.is_empty() { Tensor::new(0.4).with_grad() } else { leaf(shape, i) });
            // Expanding first sums the gradients by a reduction.
            let plain = || {
                let shape = gate(&x, &y, &z).shape().to_vec();
                gate(&x.expand(&shape[..]), y.expand(&shape[..]), z.expand(&shape[..]))
            };
            assert_alike(&[&x, &y, &z], 1, [&|| gate(&x, &y, &z), &plain]);
        }
    });
}

#[test]
fn a_rows_result_depends_on_nothing_else() {
    on_device(|| {
        for shape @ [_, b, _] in SHAPES {
            let (x, y) = (leaf(&shape, 0).detach().float(), leaf(&shape[2..], 0).detach().float());
            let all = distil(&x, &y, 2);
            assert_eq!(all.slice((0, b - 1)).item(), distil(&x.slice((0, b - 1)), &y, 2).item());
        }
    });
}

#[test]
fn long_strided_rows_may_overlap() {
    on_device(|| {
        let windows = Tensor::<f64>::randn([10240, 2]).narrow(1, 0, 1).unfold(0, 4096, 2048);
        let powers = windows.exp();
        assert_close!(windows.softmax(-1) * powers.sum(-1).unsqueeze(-1), powers);
    });
}
