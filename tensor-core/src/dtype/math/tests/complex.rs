use super::{Format, Report, Worst, recorded};
use crate::dtype::level::Baseline;
use crate::dtype::math::Analytic;
use num_complex::{Complex, c32, c64};
use std::f64::consts::PI;

const BOUND: f64 = 8.0;
const INF: f64 = f64::INFINITY;

type Unary<F> = fn(Complex<F>) -> Complex<F>;

fn functions<F>() -> [(&'static str, Unary<F>); 19]
where
    Complex<F>: Analytic,
{
    macro_rules! named {
        ($($name:ident)*) => { [$((stringify!($name), Analytic::$name::<Baseline> as Unary<F>)),*] };
    }
    named!(exp expm1 log log1p log2 log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh)
}

fn pow(z: Complex<f64>, exponent: Complex<f64>) -> Complex<f64> {
    Analytic::pow::<Baseline>(z, exponent)
}

/// The larger error of the two parts, each in its own ULP.
fn error_by_part<F: Format>(got: Complex<F>, exact: Complex<f64>) -> f64 {
    // mpmath has no negative zero.
    let part = |got: F, exact: f64| if exact == 0.0 { got.into().abs() / F::LEAST } else { got.error(exact, 0.0) };
    part(got.re, exact.re).max(part(got.im, exact.im))
        + if got.re.into().is_nan() || got.im.into().is_nan() { INF } else { 0.0 }
}

/// The same in ULP of the larger part, for functions in which one part can cancel to nothing.
fn error_by_size(got: Complex<f64>, exact: Complex<f64>) -> f64 {
    if !(exact.is_finite() && got.is_finite()) {
        return if got.re.is_finite() == exact.re.is_finite() && got.im.is_finite() == exact.im.is_finite() {
            0.0
        } else {
            INF
        };
    }
    ((got - exact) / f64::ulp(exact.re.abs().max(exact.im.abs()))).norm()
}

#[test]
fn finite_values_are_within_bounds_of_mpmath() {
    let mut report = Report::default();
    for name in functions::<f64>().map(|(name, _)| name).into_iter().chain(["divide", "pow"]) {
        let unary = functions::<f64>().into_iter().find(|row| row.0 == name);
        let mut worst = Worst::default();
        for case in recorded(&format!("complex {name}")) {
            let numbers: Vec<_> = case.chunks(2).map(|parts| c64(parts[0], parts[1])).collect();
            let (z, w, exact) = (numbers[0], numbers[1], numbers[numbers.len() - 1]);
            let got = unary.map_or_else(|| if name == "pow" { pow(z, w) } else { z.divide(w) }, |row| row.1(z));
            let error = match name {
                "pow" => error_by_size(got, exact) / (w * z.ln()).norm().max(w.norm()).max(1.0),
                "divide" | "expm1" => error_by_size(got, exact),
                _ => error_by_part(got, exact),
            };
            worst.note(error, || format!("{case:?}: {got:?}"));
        }
        report.add(format!("complex {name}"), BOUND, worst);
    }
    report.finish();
}

fn special_failures<F: Format>() -> Vec<String>
where
    Complex<F>: Analytic,
{
    let mut failures = Vec::new();
    for (name, function) in functions::<F>().into_iter().filter(|row| !matches!(row.0, "expm1" | "log1p")) {
        for case in recorded(&format!("special {name}")) {
            let got = function(Complex::new(F::nearest(case[0]), F::nearest(case[1])));
            // C99 leaves open the sign of a zero or an infinity that depends on the sign of a NaN, or stands beside one.
            let signed = !case.iter().any(|part| part.is_nan());
            let wrong = |got: F, exact: f64| {
                let got = if signed { got } else { F::nearest(got.into().copysign(exact)) };
                got.error(exact, 0.0) > BOUND
            };
            if wrong(got.re, case[2]) || wrong(got.im, case[3]) {
                failures.push(format!("{name}{:?} is {got:?}, not {:?}", &case[..2], &case[2..]));
            }
        }
    }
    failures
}

#[test]
fn zeros_infinities_and_cuts_follow_c99() {
    let failures = [special_failures::<f64>(), special_failures::<f32>()].concat();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn log1p_and_expm1_keep_signed_zeros_and_limits() {
    let (log1p, expm1): (Unary<f64>, Unary<f64>) = (Analytic::log1p::<Baseline>, Analytic::expm1::<Baseline>);
    let cases = [
        (log1p(c64(-2.0, 0.0)), c64(0.0, PI)),
        (log1p(c64(-2.0, -0.0)), c64(0.0, -PI)),
        (log1p(c64(-1.0, 0.0)), c64(-INF, 0.0)),
        (log1p(c64(0.0, -0.0)), c64(0.0, -0.0)),
        (log1p(c64(1.0, INF)), c64(INF, PI / 2.0)),
        (expm1(c64(0.0, -0.0)), c64(0.0, -0.0)),
        (expm1(c64(-INF, 1.0)), c64(-1.0, 0.0)),
        (expm1(c64(INF, 0.0)), c64(INF, 0.0)),
    ];
    for (got, exact) in cases {
        assert_eq!(format!("{got:?}"), format!("{exact:?}"));
    }
}

#[test]
fn powers_of_whole_numbers_are_exact() {
    let cases = [
        (c64(0.0, 0.0), 0.0, c64(1.0, 0.0)),
        (c64(0.0, 0.0), 2.5, c64(0.0, 0.0)),
        (c64(0.0, 0.0), 3.0, c64(0.0, 0.0)),
        (c64(0.0, 1.0), 2.0, c64(-1.0, 0.0)),
        (c64(1.0, 2.0), 3.0, c64(-11.0, -2.0)),
        (c64(1.0, 1.0), -2.0, c64(0.0, -0.5)),
        (c64(-4.0, -0.0), 0.5, c64(0.0, -2.0)),
        (c64(2.0, 0.0), 100.0, c64(2f64.powi(100), 0.0)),
    ];
    for (z, exponent, exact) in cases {
        assert_eq!(pow(z, c64(exponent, 0.0)), exact, "{z} to the {exponent}");
    }
    assert_eq!(pow(c64(0.0, 0.0), c64(-1.0, 0.0)).re, INF);
}

#[test]
fn division_survives_the_ends_of_the_range() {
    for size in [f64::from_bits(1), 1e-200, 1e200, f64::MAX] {
        assert_eq!(c64(size, size).divide(c64(size, -size)), c64(0.0, 1.0));
    }
    for size in [f32::from_bits(1), f32::MAX] {
        assert_eq!(c32(size, size).divide(c32(size, -size)), c32(0f32, 1f32));
    }
    assert_eq!(c64(1.0, -2.0).divide(c64(-0.0, 0.0)), c64(INF, -INF));
    assert_eq!(c64(1.0, 2.0).divide(c64(INF, 1.0)), c64(0.0, 0.0));
    assert!(c64(0.0, 0.0).divide(c64(0.0, 0.0)).is_nan());
}
