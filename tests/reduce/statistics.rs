//! Variances and norms.

use crate::assert_panics;
use tensor_core::prelude::*;

#[test]
fn the_correction_sets_the_divisor() {
    let x = Tensor::new([2.0, 4.0, 4.0, 4.0, 5.0, 5.0, 7.0, 9.0]);
    assert_close!(x.var(..), 32.0 / 7.0);
    assert_close!(x.std_with(0, 0), 2);
    assert_close!(x.var_with(Keep(0), 1.5), [32.0 / 6.5]);
    assert_close!(x.var_with(.., 9), f64::INFINITY);
    assert!(Tensor::new([1f32]).std(..).item().is_nan());
}

#[test]
fn a_large_mean_does_not_cost_the_variance_its_digits() {
    assert_close!(Tensor::new([16_000_000f32, 16_000_001.0, 16_000_003.0]).var(..), 7.0 / 3.0);
    assert_eq!(Tensor::<f32>::full([1001], 0.1).var(..).item(), 0.0);
}

#[test]
fn half_types_round_once() {
    // The squares overflow f16.
    let x = to_tensor::<f16>([300, -400]);
    assert_eq!((x.norm(..).float().item(), x.std_with(.., 0).float().item()), (500.0, 350.0));
}

#[test]
fn complex_tensors_have_real_statistics() {
    let z = Tensor::new([Complex::new(3f32, 4.0), Complex::new(-3.0, -4.0)]);
    let (variance, norm): (Tensor<f32>, Tensor<f32>) = (z.var(..), z.norm_p(1, ..));
    assert_eq!((variance.item(), norm.item()), (50.0, 10.0));
}

#[test]
fn every_kind_of_p() {
    let x = Tensor::new([3.0, 0.0, -4.0]);
    let (infinity, cubic) = (f64::INFINITY, 91f64.cbrt());
    for (p, expected) in
        [(0.0, 2.0), (1.0, 7.0), (2.0, 5.0), (3.0, cubic), (infinity, 4.0), (-infinity, 0.0), (-1.0, 0.0)]
    {
        assert_close!(x.norm_p(p, ..), expected);
        assert_close!(x.with_grad().norm_p(p, ..), expected);
    }
    assert_close!(Tensor::new([f32::NAN, 0.0]).norm_p(0, ..), 1);
    assert_panics("norm: needs a real number, but got NaN", || x.norm_p(f64::NAN, ..));
}

#[test]
fn quantiles_reach_infinities() {
    const INF: f32 = f32::INFINITY;
    let shares = [0.0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0];
    let x = Tensor::new([INF, -INF, 1.0, INF, -INF]).with_grad();
    assert_eq!(x.quantile(shares, 0).to_vec(), [-INF, -INF, -INF, -INF, 1.0, INF, INF, INF, INF]);
    assert_eq!(x.bfloat16().quantile([0.0, 0.5, 1.0], 0).float().to_vec(), [-INF, 1.0, INF]);
    assert!(Tensor::new([-INF, INF]).quantile(0.5, 0).item().is_nan());
    x.quantile(0.5, 0).backward();
    assert_eq!(x.grad().unwrap().to_vec(), [0.0, 0.0, 1.0, 0.0, 0.0]);
}
