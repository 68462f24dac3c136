//! The positions of extremes, and the bits of values.

use crate::support::{SHAPES, assert_fails, leaf, on_device};
use tensor_core::{Ordered, autograd::grad, f8e4m3, prelude::*};

define_ops! {
    fn extremes<T: Ordered>(x: [T]) -> (i64, i64) { (x.argmax(), x.argmin()) }
    fn best_or_none(x: [f32]) -> i64 { if x.len() > 0 { x.argmax() } else { -1 } }

    fn truncated(x: f32) -> f32 { x - (x.bitcast::<u32>() & 0xffff_0000).bitcast::<f32>() + x.bitcast::<f32>() }
    fn narrow(x: bf16, y: f16, z: f8e4m3) -> (i16, bf16, u8) { ((x * 3).bitcast(), y.bitcast(), z.bitcast()) }
    fn of_rows(x: [u16], y: [f64], z: [bool]) -> (f16, [Complex<f32>], [bool]) {
        (x.bitcast::<f16>().max(), y.bitcast(), (z.bitcast::<u8>() << 1).bitcast())
    }
}

#[test]
fn the_first_extreme_wins_and_nan_before_all() {
    fn check<T: Ordered>() {
        let x = Tensor::<i64>::randint(0, 4, [30, 5]).cast::<T>();
        let (most, least) = extremes(&x);
        assert!(most.equal(&x.long().argmax(-1)) && least.equal(&x.long().argmin(-1)), "{}", T::DTYPE);
    }
    on_device(|| {
        macro_rules! each { ($($t:ty),*) => { $(check::<$t>();)* } }
        each!(bool, u8, i16, u64, i64, f16, bf16, f32);
        for (i, shape) in SHAPES.into_iter().enumerate() {
            let x = (leaf(&shape, i) * 2).round();
            let (most, least) = extremes(&x);
            assert!(most.equal(&x.argmax(-1)) && least.equal(&x.argmin(-1)), "{shape:?}");
        }
        let (nan, low) = (f32::NAN, f32::NEG_INFINITY);
        let (most, least) = extremes(&Tensor::new([[1.0, nan, 9.0, nan], [low; 4], [-0.0, 0.0, -1.0, low]]));
        assert_eq!((most.to_vec(), least.to_vec()), (vec![1, 0, 0], vec![1, 0, 3]));
        assert_eq!(best_or_none(&Tensor::zeros([2, 0])).to_vec(), [-1, -1]);
        assert_fails(|| extremes(&Tensor::<f32>::zeros([2, 0])), &["extremes: ", "[2, 0]", "empty"]);
    });
}

#[test]
fn bits_are_those_of_the_stored_dtype_and_have_no_gradient() {
    on_device(|| {
        let x = Tensor::<f32>::randn([70]).with_grad();
        let expected = x.to_vec().into_iter().map(|x| x - f32::from_bits(x.to_bits() & 0xffff_0000) + x);
        assert_eq!(truncated(&x).to_vec(), Vec::from_iter(expected));
        truncated(&x).sum(..).backward();
        assert_eq!([x.grad().unwrap(), grad(&truncated(&x).sum(..), &x)].map(|all| all.to_vec()), [[1.0; 70]; 2]);

        let (x, y, z) = (x.detach().cast::<bf16>(), x.detach().half(), x.detach().cast::<f8e4m3>());
        let (a, b, c) = narrow(&x, &y, &z);
        assert!(a.equal(&(x * 3).bitcast()) && b.equal(&y.bitcast()) && c.equal(&z.bitcast()));

        let (wide, flags) = (Tensor::<f64>::new([1.0, -2.5]), Tensor::<bool>::new([true, false]));
        let (most, pairs, same) = of_rows(&Tensor::new([0x3c00, 0x4200]), &wide, &flags);
        assert_eq!(most.item(), f16::from_f32(3.0));
        assert!(pairs.equal(&wide.bitcast()) && same.equal(&flags));
    });
}
