//! The special functions against exact values, which `scripts/special_reference.py` writes.

use crate::seeded::tests;
use tensor_core::{io, prelude::*};

/// In epsilons of the exact value, or of `floor` if that is larger.
fn worst<T: Float>(name: &str, floor: f64, function: fn(&Tensor<T>) -> Tensor<T>) -> f64 {
    let file = io::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/math/special.safetensors")).unwrap();
    let [x, exact] = ["x", "y"].map(|part| file[format!("{name}.{part}").as_str()].cast::<f64>());
    let got = function(&x.cast::<T>().to(Device::current())).cpu().double();
    let least = if T::DTYPE == DType::Float64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    ((got - &exact).abs() / exact.abs().clamp_min(floor.max(least))).max(..).item() / T::EPSILON.into()
}

tests! {
    fn whole_powers_of_two_are_exact() {
        let (narrow, wide) = (Tensor::<f32>::arange(-151, 130, 1).exp2(), Tensor::<f64>::arange(-1076, 1026, 1).exp2());
        let exact = |n: i32| 2f64.powi(n / 2) * 2f64.powi(n - n / 2);
        assert!(narrow.iter().eq((-151..130).map(|n| exact(n) as f32)) && wide.iter().eq((-1076..1026).map(exact)));
    }

    fn special_functions_keep_their_bounds() {
        macro_rules! check {
            ($($name:literal: $method:ident, $floor:literal, $bound:literal;)*) => {$(
                let errors = [worst::<f32>($name, $floor, Tensor::$method), worst::<f64>($name, $floor, Tensor::$method)];
                println!("{}: {errors:.2?}", $name);
                assert!(errors.iter().all(|&error| error <= $bound), "{} is off by {errors:?}", $name);
            )*};
        }
        check! {
            "erfc": erfc, 0.0, 8.0;
            "exp2": exp2, 0.0, 2.0;
            "erfinv": erfinv, 0.0, 8.0;
            "lgamma": lgamma, 0.0, 8.0;
            "lgamma/negative": lgamma, 1.0, 16.0;
            "digamma": digamma, 1.0, 8.0;
            "digamma/negative": digamma, 1.0, 16.0;
        }
    }
}
