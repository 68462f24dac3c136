//! The gradients of half types add up in f32.

use tensor_core::optim::{self, Sgd};
use tensor_core::{autograd, nn, prelude::*};

/// 512 of these add up to 0.69921875, which bf16 and f16 hold. A running sum in bf16 stalls at 0.5.
const PART: f64 = 179.0 / 131072.0;
const TOTAL: f64 = 512.0 * PART;

fn part<T: Float>(x: &Tensor<T>) -> Tensor<f64> {
    x.double().sum(..) * PART
}

fn parts<T: Float>(term: impl Fn(usize) -> Tensor<T>) -> Tensor<f64> {
    (1..512).fold(part(&term(0)), |total, i| total + part(&term(i)))
}

fn each_way<T: Float>() {
    type Loss<T> = fn(&Tensor<T>) -> Tensor<f64>;
    let losses: [(&str, Loss<T>); 10] = [
        ("uses", |x| parts(|_| x.clone())),
        ("a result's uses", |x| {
            let y = x * 1;
            parts(|_| y.clone())
        }),
        ("one slice", |x| parts(|_| x.slice(..))),
        ("slices and the whole", |x| parts(|i| if i % 3 == 0 { x.clone() } else { x.slice(..) })),
        ("slices by turns", |x| parts(|_| x.slice(0)) + parts(|_| x.slice(1))),
        ("steps", |x| parts(|_| Tensor::cat(&[x.slice(Step(.., 2)), x.slice(Step(1.., 2))], 0))),
        ("writes", |x| {
            let y = x * 1;
            parts(|_| {
                let mut written = y.clone();
                written.slice_assign(..0, 0);
                written
            })
        }),
        ("rows", |x| part(&nn::Embedding::from_weights(x.clone()).forward(&(Tensor::<i64>::arange(0, 1024, 1) & 1)))),
        ("a broadcast", |x| part(&x.unsqueeze(0).expand([512, 2, 3])) * 0.5 + part(&x.repeat([512, 1])) * 0.5),
        ("checkpoints", |x| parts(|_| autograd::checkpoint(x, |x| x * 1))),
    ];
    for (name, loss) in losses {
        let x = Tensor::<T>::ones([2, 3]).with_grad();
        assert_eq!(autograd::grad(&loss(&x), &x).double().to_vec(), [TOTAL; 6], "{name}");
        loss(&x).backward();
        assert_eq!(x.grad().unwrap().double().to_vec(), [TOTAL; 6], "{name}");
    }
    let x = Tensor::<T>::ones([2]).with_grad();
    let y = x.reshape([2, 1]);
    y.retain_grad();
    (0..512).for_each(|_| part(&y).backward());
    assert_eq!([x.grad().unwrap().double().to_vec(), y.grad().unwrap().double().to_vec()], [[TOTAL; 2]; 2]);
    assert_eq!(x.gradients()[""].dtype(), T::DTYPE);
}

#[test]
fn many_small_gradients_are_rounded_once() {
    crate::device::chosen().scope(|| {
        each_way::<bf16>();
        each_way::<f16>();
    });
}

#[test]
fn ops_that_read_an_element_many_times_round_its_gradient_once() {
    fn gradients<T: Float>() -> Vec<(&'static str, Tensor<bf16>)> {
        let zeros = &Tensor::<i64>::zeros([700]);
        type Op<'a, T> = &'a dyn Fn(&Tensor<T>) -> Tensor<T>;
        let ops: [(&str, Op<T>); 14] = [
            ("unfold", &|x| x.unfold(0, 350, 1)),
            ("pad_replicate", &|x| x.unsqueeze(0).pad_replicate([700, 0])),
            ("repeat_interleave", &|x| x.slice(..2).repeat_interleave(700, 0)),
            ("index", &|x| x.index(zeros)),
            ("index by pairs", &|x| x.reshape([2, 350]).index((zeros, zeros))),
            ("gather", &|x| x.gather(0, zeros)),
            ("cat", &|x| Tensor::cat(&vec![x; 700], 0)),
            ("stack", &|x| Tensor::stack(&vec![x; 700], 0)),
            ("cumsum", &|x| x.cumsum(0)),
            ("cummax", &|x| x.cummax(0).0),
            ("outer", &|x| x.outer(x.ones_like())),
            ("max_pool1d", &|x| nn::MaxPool1d::new(350).stride(1).forward(&x.reshape([1, 1, 700]))),
            ("conv1d", &|x| {
                nn::conv1d(&x.reshape([1, 1, 700]), &Tensor::ones([1, 1, 350]), None, &nn::ConvOptions::new())
            }),
            ("interpolate", &|x| nn::interpolate(&x.slice(..2).reshape([1, 1, 2]), [1400], nn::Interpolation::Nearest)),
        ];
        let gradient = |op: Op<T>| {
            let x = Tensor::<i64>::arange(0, 700, 1).eq(349).cast::<T>().with_grad();
            part(&op(&x)).backward();
            x.grad().unwrap().cast()
        };
        ops.into_iter().map(|(name, op)| (name, gradient(op))).collect()
    }
    let (half, exact) = crate::device::chosen().scope(|| (gradients::<bf16>(), gradients::<f64>()));
    let wrong = Vec::from_iter(half.iter().zip(exact).filter(|(a, b)| !a.1.equal(&b.1)).map(|(a, _)| a.0));
    assert!(wrong.is_empty(), "{wrong:?}");
}

#[test]
fn random_slices_give_the_sum_in_f64_rounded_once() {
    manual_seed(0);
    for round in 0..100 {
        let picks = Tensor::<i64>::randint(0, 6, [1 + round % 14, 4]).to_vec();
        let weights = (Tensor::<f64>::rand([picks.len()]) + 1).bfloat16().double().to_vec();
        fn gradient<T: Float>(picks: &[i64], weights: &[f64]) -> Tensor<bf16> {
            let x = Tensor::<T>::ones([6, 6]).with_grad();
            let term = |(pick, weight): (&[i64], &f64)| {
                let slice = match *pick {
                    [0, offset, ..] => x.diagonal(offset - 3, 0, 1),
                    [1, a, b, _] => x.slice((.., Step(a.., b as usize + 1))),
                    [2, a, b, _] => x.slice((a, b)),
                    [3, 0, ..] => x.clone(),
                    [_, a, b, c] => x.slice((a..a + 1, b..c)),
                    _ => unreachable!(),
                };
                slice.double().sum(..) * *weight
            };
            picks.chunks(4).zip(weights).map(term).reduce(|a, b| a + b).unwrap().backward();
            x.grad().unwrap().cast()
        }
        assert!(gradient::<bf16>(&picks, &weights).equal(&gradient::<f64>(&picks, &weights)), "{picks:?}");
    }
}

#[test]
fn a_sum_of_halves_has_a_second_derivative() {
    let x = Tensor::<bf16>::new([bf16::from_f32(1.5)]).with_grad();
    let y = (&x * &x + &x * &x + x.slice(..) * x.slice(..)).sum(..);
    let slope = autograd::grad(&y, &x);
    assert_eq!([slope.float().item(), autograd::grad(&slope.sum(..), &x).float().item()], [9.0, 6.0]);
}

#[test]
fn float8_gradients_add_up_in_f32() {
    let x = Tensor::<f32>::ones([1]).with_grad();
    let narrow = x.cast::<f8e4m3>();
    (1..64).fold(narrow.float(), |total, _| total + narrow.float()).sum(..).backward();
    assert_eq!(x.grad().unwrap().item(), 64.0);
}

#[test]
fn optimizers_and_clipping_read_the_unrounded_sum() {
    const SMALL: f64 = 1.0 / 1024.0;
    for passes in [&[&[1.0, SMALL][..]][..], &[&[1.0], &[SMALL]]] {
        let (mut x, mut optimizer) = (Tensor::<bf16>::zeros([1]).with_grad(), Sgd::new(1.0));
        for factors in passes {
            factors.iter().map(|&factor| x.double().sum(..) * factor).reduce(|a, b| a + b).unwrap().backward();
        }
        assert_eq!((x.grad().unwrap().float().item(), optim::clip_grad_norm(&x, 9.0)), (1.0, 1.0 + SMALL));
        optimizer.step(&mut x);
        assert_eq!(optimizer.state_dict()["state..master"].cast::<f64>().item(), -1.0 - SMALL);
    }
}

#[test]
fn a_sum_past_the_range_of_f16_comes_back() {
    let x = Tensor::<f16>::ones([1]).with_grad();
    [60000, 60000, -60000].into_iter().for_each(|factor| (&x * factor).sum(..).backward());
    assert_eq!(x.grad().unwrap().float().item(), 60000.0);
}
