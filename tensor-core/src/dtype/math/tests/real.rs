use super::{Format, Report, Worst, recorded};
use crate::backend::cpu::vectorize::Vectorized;
use crate::dtype::level::{Baseline, Isa, Level};
use crate::dtype::math::FloatMath;

struct Row {
    function: Function,
    name: &'static str,
    bound: f64,
    binary: bool,
    reference: fn(f64, f64) -> f64,
}

/// One function over two slices, of which a unary function ignores the second.
struct Map<'a, F>(Function, &'a [F], &'a [F]);

macro_rules! functions {
    (
        unary { $($name:ident: $bound:literal, $reference:path;)* }
        binary { $($binary:ident: $binary_bound:literal;)* }
    ) => {
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, PartialEq)]
        enum Function { $($name,)* $($binary,)* }

        const ROWS: &[Row] = &[
            $(Row {
                function: Function::$name,
                name: stringify!($name),
                bound: $bound,
                binary: false,
                reference: |x, _| $reference(x),
            },)*
            $(Row {
                function: Function::$binary,
                name: stringify!($binary),
                bound: $binary_bound,
                binary: true,
                reference: libm::$binary,
            },)*
        ];

        impl<F: FloatMath> Vectorized for Map<'_, F> {
            type Output = Vec<F>;

            #[inline(always)]
            fn run<I: Isa>(self) -> Vec<F> {
                let mut values = self.1.to_vec();
                match self.0 {
                    $(Function::$name => for x in &mut values { *x = x.$name::<I>() },)*
                    $(Function::$binary => for (x, &y) in values.iter_mut().zip(self.2) { *x = x.$binary::<I>(y) },)*
                }
                values
            }
        }
    };
}

functions! {
    unary {
        exp: 2.0, libm::exp;
        expm1: 4.0, libm::expm1;
        log: 2.0, libm::log;
        log1p: 4.0, libm::log1p;
        log2: 4.0, libm::log2;
        log10: 4.0, libm::log10;
        sin: 4.0, libm::sin;
        cos: 4.0, libm::cos;
        tan: 4.0, libm::tan;
        asin: 4.0, libm::asin;
        acos: 4.0, libm::acos;
        atan: 4.0, libm::atan;
        sinh: 4.0, libm::sinh;
        cosh: 4.0, libm::cosh;
        tanh: 4.0, libm::tanh;
        asinh: 4.0, libm::asinh;
        acosh: 4.0, acosh;
        atanh: 4.0, libm::atanh;
        erf: 4.0, libm::erf;
        sqrt: 0.5, libm::sqrt;
        floor: 0.0, libm::floor;
        ceil: 0.0, libm::ceil;
        trunc: 0.0, libm::trunc;
        round: 0.0, libm::rint;
    }
    binary {
        pow: 4.0;
        atan2: 4.0;
        hypot: 4.0;
    }
}

/// libm's gives numbers for some large negative arguments.
fn acosh(x: f64) -> f64 {
    if x < 1.0 { f64::NAN } else { libm::acosh(x) }
}

/// Runs at `level` without forcing it on the tests that run alongside.
fn apply<F: FloatMath>(level: Level, function: Function, xs: &[F], ys: &[F]) -> Vec<F> {
    assert!(Level::available().contains(&level));
    let map = Map(function, xs, ys);
    let mut values = match level {
        // SAFETY: the CPU has the level, as asserted above.
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => unsafe { crate::backend::cpu::vectorize::with_avx2(map) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => unsafe { crate::backend::cpu::vectorize::with_avx512(map) },
        #[cfg(target_arch = "aarch64")]
        Level::Neon => map.run::<crate::dtype::level::Neon>(),
        _ => map.run::<Baseline>(),
    };
    if level != Level::Baseline && matches!(function, Function::sin | Function::cos | Function::tan) {
        for (value, &x) in values.iter_mut().zip(xs).filter(|(_, x)| x.is_huge_angle()) {
            *value = Map(function, &[x], &[x]).run::<Baseline>()[0];
        }
    }
    values
}

/// Arguments, with the exact results and their offsets as [`Format::error`] takes them.
struct Batch<F> {
    xs: Vec<F>,
    ys: Vec<F>,
    exact: Vec<(f64, f64)>,
}

impl<F: Format> Batch<F> {
    fn from_libm(row: &Row, pairs: impl Iterator<Item = (F, F)>) -> Self {
        let (xs, ys): (Vec<F>, Vec<F>) = pairs.unzip();
        let exact = xs.iter().zip(&ys).map(|(&x, &y)| ((row.reference)(x.into(), y.into()), 0.0)).collect();
        Batch { xs, ys, exact }
    }
}

fn measure<F: Format + FloatMath>(report: &mut Report, row: &Row, batches: impl IntoIterator<Item = Batch<F>>) {
    let mut levels: Vec<_> = Level::available().into_iter().map(|level| (level, Worst::default())).collect();
    for Batch { xs, ys, exact } in batches {
        for (level, worst) in &mut levels {
            for (i, got) in apply(*level, row.function, &xs, &ys).into_iter().enumerate() {
                let (exact, offset) = exact[i];
                worst.note(got.error(exact, offset), || {
                    format!("{:?}: {got:?} for {exact:?}", &[xs[i], ys[i]][..1 + usize::from(row.binary)])
                });
            }
        }
    }
    for (level, worst) in levels {
        report.add(format!("{} {} {level}", row.name, std::any::type_name::<F>()), row.bound, worst);
    }
}

/// A well-mixed number in `[0, 1)` for each index.
fn scatter(index: u64) -> f64 {
    (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 11) as f64 / (1u64 << 53) as f64
}

/// A second argument for `x` that keeps the result in range and makes both arguments matter.
fn partner(function: Function, x: f32) -> f32 {
    let spread = scatter(x.to_bits().into()) as f32;
    let exponent = (290.0 * spread - 155.0) / x.abs().log2();
    match function {
        Function::pow if x < 0.0 => exponent.round(),
        Function::pow => exponent,
        _ => x * (8.0 * spread - 4.0).powi(3),
    }
}

/// Measures every `stride`th bit pattern of f32.
fn sweep(report: &mut Report, row: &Row, stride: u64) {
    const BATCH: u64 = 4096;
    let count = (1u64 << 32).div_ceil(stride);
    let batches = (0..count).step_by(BATCH as usize).map(|start| {
        let xs = (start..count.min(start + BATCH)).map(|i| f32::from_bits((i * stride) as u32));
        Batch::from_libm(row, xs.map(|x| (x, if row.binary { partner(row.function, x) } else { x })))
    });
    measure(report, row, batches);
}

#[test]
#[ignore = "takes minutes for each function, in a release build"]
fn every_f32_is_within_bounds() {
    let stride = std::env::var("MATH_STRIDE").map_or(1, |stride| stride.parse().expect("MATH_STRIDE is a number"));
    let only = std::env::var("MATH_ONLY").ok();
    let chosen = |row: &&Row| only.as_ref().is_none_or(|names| names.split(',').any(|name| name == row.name));
    assert!(ROWS.iter().any(|row| chosen(&row)), "MATH_ONLY names no function");
    let mut report = Report::default();
    ROWS.iter().filter(chosen).for_each(|row| sweep(&mut report, row, stride));
    report.finish();
}

#[test]
fn f32_is_within_bounds_across_its_range() {
    let mut report = Report::default();
    for row in ROWS {
        sweep(&mut report, row, 299_993);
        // Few bit patterns lie where the functions bend.
        let near = (0..8000).map(|i| ((scatter(i) - 0.5) * [2.0, 4.0, 20.0, 210.0][i as usize % 4]) as f32);
        measure(&mut report, row, [Batch::from_libm(row, near.map(|x| (x, partner(row.function, x))))]);
    }
    report.finish();
}

#[test]
fn f64_is_within_bounds_of_mpmath() {
    let mut report = Report::default();
    for row in ROWS.iter().filter(|row| row.bound > 0.5) {
        let (table, last) = (recorded(row.name), usize::from(row.binary));
        let column = |at: usize| table.iter().map(move |case| case[at]);
        let exact = column(last + 1).zip(column(last + 2)).collect();
        measure(&mut report, row, [Batch { xs: column(0).collect(), ys: column(last).collect(), exact }]);
    }
    report.finish();
}

/// Zeros, infinities, NaN, the ends of the range, ties, and the points where a method or a result changes kind.
fn edges<F: Format>() -> Vec<F> {
    let (whole, overflow) = (1.0 / F::EPSILON, libm::log(F::MAX));
    let plain = [0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 6.0, 20.0, 40.0, 177.0, 1419.0, 1e10];
    let wholes = [whole / 2.0 + 0.5, whole, whole + 1.0, 2.0 * whole];
    let ends = [F::LEAST, F::LEAST * whole, F::MAX.sqrt(), F::MAX / 2.0, F::MAX, f64::INFINITY, f64::NAN];
    let turns = [overflow, overflow + libm::log(2.0), libm::log(F::LEAST), 2f64.powi(20), 2f64.powi(40)];
    let points = plain.into_iter().chain(wholes).chain(ends).chain(turns).chain([libm::acos(0.0), libm::acos(-1.0)]);
    let neighbours = |x: f64| if x.is_finite() { vec![x - F::ulp(x), x, x + F::ulp(x)] } else { vec![x] };
    points.flat_map(neighbours).flat_map(|x| [x, -x]).map(F::nearest).collect()
}

fn edges_match_libm<F: Format + FloatMath>() {
    let (mut report, edges) = (Report::default(), edges::<F>());
    for row in ROWS {
        let seconds = if row.binary { &edges[..] } else { &edges[..1] };
        let pairs = edges.iter().flat_map(|&x| seconds.iter().map(move |&y| (x, y)));
        measure(&mut report, row, [Batch::from_libm(row, pairs)]);
    }
    report.finish();
}

#[test]
fn edges_follow_c99() {
    edges_match_libm::<f32>();
    edges_match_libm::<f64>();
}

/// Cases whose result is representable, or is the limit that a function must reach and not pass.
fn exact_cases<F: Format>() -> Vec<(Function, f64, f64, f64)> {
    use Function::*;
    use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, PI};
    let infinity = f64::INFINITY;
    let mut cases = vec![(atan2, 0.0, -1.0, PI), (atan2, 3.0, 3.0, FRAC_PI_4), (hypot, 3.0, 4.0, 5.0)];
    let mut unary = vec![(exp, 0.0, 1.0), (exp, -infinity, 0.0), (expm1, -infinity, -1.0), (cos, PI, -1.0)];
    unary.extend([(cos, 0.0, 1.0), (cosh, 0.0, 1.0), (sin, FRAC_PI_2, 1.0), (acos, -1.0, PI), (acos, 0.0, FRAC_PI_2)]);
    unary.extend([(asin, 1.0, FRAC_PI_2), (atan, infinity, FRAC_PI_2), (tanh, 20.0, 1.0), (erf, 6.0, 1.0)]);
    unary.extend([(tanh, -infinity, -1.0), (erf, -infinity, -1.0), (cos, 1e-9, 1.0)]);
    unary.extend([log, log2, log10, acos, acosh].map(|function| (function, 1.0, 0.0)));
    for odd in [expm1, log1p, sin, tan, asin, atan, sinh, tanh, asinh, atanh] {
        unary.extend([0.0, -0.0, 1e-30].map(|x| (odd, x, x)));
    }
    let representable = |x: f64| x > 0.0 && x.is_finite() && F::nearest(x).into() == x;
    for (n, power) in (-1074..1024).map(|n| (f64::from(n), libm::ldexp(1.0, n))).filter(|&(_, x)| representable(x)) {
        unary.push((log2, power, n));
        cases.push((pow, 2.0, n, power));
    }
    for base in 2..200u128 {
        let powers = (0..).map_while(|n| Some((n, base.checked_pow(n).filter(|&power| power < 1 << 120)?)));
        for (n, power) in powers.filter(|&(_, power)| F::nearest(power as f64).into() as u128 == power) {
            let (base, exponent, power) = (base as f64, f64::from(n), power as f64);
            cases.extend([
                (pow, base, exponent, power),
                (pow, -base, exponent, if n % 2 == 0 { power } else { -power }),
            ]);
            if n.is_power_of_two() {
                cases.push((pow, power, 1.0 / exponent, base));
            }
            if base == 10.0 {
                unary.push((log10, power, exponent));
            }
        }
    }
    let anywhere = (0..2000).map(|i| F::nearest(libm::exp((scatter(i) - 0.5) * [1.0, 160.0][i as usize % 2])).into());
    cases.extend(anywhere.flat_map(|x| [(pow, x, 1.0, x), (pow, x, 0.0, 1.0), (pow, x, 2.0, x * x)]));
    cases.extend(unary.into_iter().map(|(function, x, exact)| (function, x, 0.0, exact)));
    cases
}

fn exact_cases_are_exact<F: Format + FloatMath>() {
    let (mut failures, cases) = (Vec::new(), exact_cases::<F>());
    for row in ROWS {
        let cases: Vec<_> = cases.iter().filter(|case| case.0 == row.function).collect();
        let (xs, ys): (Vec<F>, Vec<F>) = cases.iter().map(|case| (F::nearest(case.1), F::nearest(case.2))).unzip();
        for level in Level::available() {
            for (got, (_, x, y, exact)) in apply(level, row.function, &xs, &ys).into_iter().zip(&cases) {
                if got.error(F::nearest(*exact).into(), 0.0) != 0.0 {
                    failures.push(format!("{}({x:?}, {y:?}) is {got:?} at {level}, not {exact:?}", row.name));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}:\n{}", std::any::type_name::<F>(), failures.join("\n"));
}

#[test]
fn representable_results_are_exact() {
    exact_cases_are_exact::<f32>();
    exact_cases_are_exact::<f64>();
}

fn stays_within_one<F: Format + FloatMath>() {
    let xs: Vec<F> = (0..10_000).map(|i| F::nearest(3.0 + scatter(i) * [3.0, 17.0][i as usize % 2])).collect();
    for level in Level::available() {
        for function in [Function::erf, Function::tanh, Function::sin, Function::cos] {
            assert!(apply(level, function, &xs, &xs).into_iter().all(|value| value.into().abs() <= 1.0));
        }
    }
}

#[test]
fn bounded_functions_never_pass_one() {
    stays_within_one::<f32>();
    stays_within_one::<f64>();
}

#[test]
fn fmod_is_exact_and_keeps_the_dividends_sign() {
    // 2^100 leaves 1 when divided by 3, as every even power of two does.
    assert_eq!([2f32.powi(100).fmod(3.0), (-5.5).fmod(2.0), 5.5.fmod(f32::INFINITY)], [1.0, -1.5, 5.5]);
    assert_eq!((-4f64).fmod(2.0).to_bits(), (-0f64).to_bits());
    assert!(1f64.fmod(0.0).is_nan());
}
