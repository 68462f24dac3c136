//! What float8 does besides casts. The values are exact, or PyTorch's.

use tensor_core::{Ordered, prelude::*};

define_ops! {
    fn decode<T: Float>(code: f8e4m3, scale: T) -> T {
        code.cast::<T>() * scale
    }

    fn encode<T: Float>(x: T, scale: T) -> f8e5m2 {
        (x / scale).cast()
    }

    fn round_trip<T: Float>(x: T) -> T {
        x.float8_e4m3fn().cast::<T>() * 0.3
    }
}

#[test]
fn one_value_converts_compares_and_prints() {
    assert_eq!([f8e4m3::MIN, f8e4m3::MAX, f8e4m3::EPSILON].map(f32::from), [-448.0, 448.0, 0.125]);
    assert_eq!([f8e5m2::MIN, f8e5m2::MAX, f8e5m2::EPSILON].map(f64::from), [-57344.0, 57344.0, 0.25]);
    assert_eq!((f8e4m3::from_f64(1.0625 + 1e-12).to_f32(), f8e4m3::from_f32(1.0625).to_f32()), (1.125, 1.0));
    assert!(f8e4m3::from_bits(0x80) == f8e4m3::from_bits(0) && f8e4m3::from_bits(0x7f) != f8e4m3::from_bits(0x7f));
    assert!(f8e5m2::from_f32(-2.0) < f8e5m2::from_f32(-1.0));
    assert_eq!(format!("{0} {0:?} {0:.1}", f8e4m3::from_f32(1.3)), "1.25 1.25 1.2");
    assert_eq!(to_tensor::<f8e4m3>([1.3, -2.0]).to_string(), "Tensor([2], float8_e4m3fn)\n[ 1.2500, -2.0000]");
}

#[test]
fn tensors_move_compare_and_sum_in_f32() {
    fn check<T: Ordered<Sum = f32>>()
    where
        f64: tensor_core::Operand<T>,
    {
        let x = to_tensor::<T>([[1.5, -2.0, 0.25], [384.0, 0.0, -0.5]]);
        let values = |x: Tensor<T>| x.float().to_vec();
        assert_eq!(
            values(Tensor::cat(&[x.t().select(0, 0), x.flip([1]).select(0, 0)], 0)),
            [1.5, 384.0, 0.25, -2.0, 1.5]
        );
        assert_eq!(values(x.masked_fill(&x.lt(0.0), 3.0).clamp(1.0, 4.0)), [1.5, 3.0, 1.0, 4.0, 1.0, 3.0]);
        assert_eq!(x.eq(1.52).to_vec(), [true, false, false, false, false, false]);
        assert_eq!((values(x.max(1)), x.argmin(1).to_vec()), (vec![1.5, 384.0], vec![1, 2]));
        assert_eq!(values(x.sort(1).0), [-2.0, 0.25, 1.5, -0.5, 0.0, 384.0]);
        assert_eq!((x.sum(..).item(), x.prod(1).to_vec()), (383.25, vec![-0.75, 0.0]));
        assert_eq!(x.cumsum(0).to_vec(), [1.5, -2.0, 0.25, 385.5, -2.0, -0.25]);
        assert_eq!(Tensor::<T>::ones([100_001]).sum(..).item(), 100_001.0);
        // One at a time, the sum would stop growing at 16 or before.
        let counted = Tensor::<T>::zeros([1]).index_add(0, &Tensor::<i64>::zeros([64]), Tensor::<T>::ones([64]));
        assert_eq!(values(counted), [64.0]);
    }
    check::<f8e4m3>();
    check::<f8e5m2>();
    assert_eq!(to_tensor::<f8e4m3>([1, 2]).gt(1).to_vec(), [false, true]);
}

#[test]
fn a_gradient_is_rounded_to_float8_on_every_way_through_it() {
    type Way = fn(&Tensor<f8e4m3>) -> Tensor<f32>;
    let ways: [(Way, [f32; 2]); 12] = [
        (|x| x.float(), [0.3125; 2]),
        (|x| x.float() + x.double().float(), [0.625; 2]),
        (|x| x.expand([3, 2]).float(), [0.9375; 2]),
        (|x| x.repeat([2]).flip([0]).float(), [0.625; 2]),
        (|x| x.index_select(0, &Tensor::new([1, 1, 1])).float(), [0.0, 0.9375]),
        (|x| x.sum(..), [0.3125; 2]),
        (|x| x.prod(..), [0.625, 0.375]),
        (|x| x.cumsum(0), [0.625, 0.3125]),
        (|x| x.max(..).float(), [0.0, 0.3125]),
        (|x| x.maximum(x.unsqueeze(1)).float(), [0.3125, 0.9375]),
        (|x| x.float8_e5m2().float(), [0.3125; 2]),
        (|x| decode::<f32>(x, 4), [1.25; 2]),
    ];
    for (i, (way, expected)) in ways.into_iter().enumerate() {
        let x = Tensor::<f32>::new([1.3, 2.0]).with_grad();
        (way(&x.float8_e4m3fn()) * 0.3).sum(..).backward();
        assert_eq!(x.grad().unwrap().to_vec(), expected, "way {i}");
    }
}

#[test]
fn a_formula_takes_gives_and_crosses_float8() {
    assert_eq!(decode::<bf16>(&to_tensor([1.5, -2.0]), 4).float().to_vec(), [6.0, -8.0]);
    let x = Tensor::<f64>::new([2.6, -1e6]).with_grad();
    let codes = encode(&x, 2);
    assert_eq!(codes.double().to_vec(), [1.25, f64::NEG_INFINITY]);
    codes.double().backward_with(&Tensor::new([0.3, 1.0]));
    assert_eq!(x.grad().unwrap().to_vec(), [0.15625, 0.5]);

    let x = Tensor::<f32>::new(1.3).with_grad();
    let y = round_trip(&x);
    assert_eq!((y.item(), tensor_core::autograd::grad(&y, &x).item()), (0.375, 0.3125));
    y.backward();
    assert_eq!(x.grad().unwrap().item(), 0.3125);
}

/// The values and the gradients are small whole numbers, so no dtype rounds them.
#[test]
fn every_op_that_takes_float8_agrees_with_f32() {
    fn results<T: Ordered>() -> Vec<(Vec<f32>, Option<Vec<f32>>)> {
        fn at() -> Tensor<i64> {
            Tensor::new([[1, 1, 0], [0, 2, 2]])
        }
        fn written<T: Element>(x: &Tensor<T>, write: impl Fn(&mut Tensor<T>)) -> Tensor<T> {
            let mut copy = x.flip([0]);
            write(&mut copy);
            copy
        }
        type Op<T> = fn(&Tensor<T>) -> Tensor<T>;
        let ops: &[Op<T>] = &[
            |x| x.movedim([0], [1]).contiguous(),
            |x| x.repeat_interleave(2, 1),
            |x| x.repeat_interleave_with(&Tensor::new([2, 1]), 0),
            |x| Tensor::meshgrid([&x.select(0, 0), &x.select(0, 1)])[1].clone(),
            |x| Tensor::stack(&x.unstack(1), 0),
            |x| x.pad([1, -1], 2).pad_circular([1, 2]).tril(2),
            |x| x.select(0, 0).diag(1).diagonal(1, 0, 1).diag_embed(0),
            |x| x.trace().cast(),
            |x| x.cumprod(0).cast(),
            |x| x.unfold(1, 2, 1),
            |x| x.index((.., &at())),
            |x| x.gather(1, &at()).take_along_dim(&at(), 1),
            |x| x.scatter_add(1, &at(), x),
            |x| x.masked_select(&at().eq(1)),
            |x| x.masked_scatter(&at().eq(1), x),
            |x| at().eq(1).if_else(x, x.select(0, 0)),
            |x| written(x, |copy| copy.slice_assign((.., 1..), x.slice((0, ..2)))),
            |x| written(x, |copy| copy.index_put((&Tensor::new([1]),), x.select(0, 1))),
            |x| x.cummax(1).0.minimum(x.cummin(0).0),
            |x| x.topk(2, 1).0,
            |x| x.detach().unique_counts().0,
            |x| x.sort(1).0.searchsorted(x).cast(),
            |x| x.isin(&x.select(0, 0)).logical_or(x.is_nan()).cast(),
            |x| x.nonzero().cast(),
        ];
        let result = |op: &Op<T>| {
            let x = Tensor::<f32>::new([[1.0, -2.0, 3.0], [2.0, 0.0, -1.0]]).with_grad();
            let y = op(&x.cast()).float();
            y.requires_grad().then(|| y.sum(..).backward());
            (y.to_vec(), x.grad().map(Tensor::into_vec))
        };
        ops.iter().map(result).collect()
    }
    assert_eq!(results::<f8e4m3>(), results::<f32>());
    assert_eq!(results::<f8e5m2>(), results::<f32>());
    assert_eq!(tensor_core::with_dtype!(DType::Float8E5M2, |T: Ordered| T::DTYPE).unwrap(), DType::Float8E5M2);
    assert!(tensor_core::with_dtype!(DType::Float8E4M3, |T: Float| T::DTYPE).is_err());
}
