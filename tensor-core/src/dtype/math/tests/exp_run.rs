use crate::backend::cpu::exp_run::exp_run;
use crate::backend::cpu::vectorize::{Vectorized, with_avx512};
use crate::dtype::level::{Isa, Level};

struct InPlace<'a>(&'a mut [f32]);

impl Vectorized for InPlace<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        let (at, len) = (self.0.as_mut_ptr(), self.0.len());
        // SAFETY: it runs only in `with_avx512`, on one slice.
        unsafe { exp_run(at, at, len) }
    }
}

/// The worst error in ULP. Special values must be exact, and the element after the run must stay.
fn worst(xs: &[f32]) -> f64 {
    let mut found = [xs, &[7.0]].concat();
    // SAFETY: the test stops early on a CPU without AVX-512.
    unsafe { with_avx512(InPlace(&mut found[..xs.len()])) };
    assert_eq!(found.pop(), Some(7.0));
    let error = |(&x, found): (&f32, f32)| {
        let exact = libm::exp(x.into());
        if !found.is_finite() || !(exact as f32).is_finite() || x.is_infinite() {
            assert!(found == exact as f32 || found.is_nan() && x.is_nan(), "exp({x}) is {found}");
            return 0.0;
        }
        let binade = f64::from_bits(exact.to_bits() & f64::INFINITY.to_bits()).max(f32::MIN_POSITIVE.into());
        (f64::from(found) - exact).abs() / (binade * f64::from(f32::EPSILON))
    };
    xs.iter().zip(found).map(error).fold(0.0, f64::max)
}

#[test]
#[ignore = "needs a CPU with avx512f"]
fn the_hand_written_exp_is_within_bounds_with_avx512f() {
    assert!(Level::available().contains(&Level::Avx512), "this CPU lacks AVX-512");
    assert_eq!(worst(&[0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX]), 0.0);
    let around = |x: f32| (x.to_bits() - 300..x.to_bits() + 300).map(f32::from_bits);
    let edges: Vec<f32> = [88.722_84, -87.336_55, -103.972_08, -104.0, 89.0].into_iter().flat_map(around).collect();
    let stride = std::env::var("MATH_STRIDE").map_or(29_989, |stride| stride.parse().expect("MATH_STRIDE is a number"));
    let (mut all, mut error) = ((0..=u32::MAX).step_by(stride).map(f32::from_bits).peekable(), worst(&edges));
    // Runs of many lengths, so that each kind of tail is met.
    for len in (1..200).cycle() {
        error = error.max(worst(&all.by_ref().take(len).collect::<Vec<_>>()));
        if all.peek().is_none() {
            break;
        }
    }
    println!("exp over a run: {error:.2} ULP");
    assert!(error <= 2.0);
}
