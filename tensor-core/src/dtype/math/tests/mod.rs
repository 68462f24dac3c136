//! Asserts the bounds in `docs/accuracy.md` at every level that this CPU has.

mod complex;
#[cfg(target_arch = "x86_64")]
mod exp_run;
mod real;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

/// A table that `scripts/math_reference.py` recorded. `MATH_REFERENCE` names a file to use instead of ours.
fn recorded(name: &str) -> &'static [Vec<f64>] {
    static TABLES: LazyLock<BTreeMap<String, Vec<Vec<f64>>>> = LazyLock::new(|| {
        let committed = concat!(env!("CARGO_MANIFEST_DIR"), "/src/dtype/math/tests/reference.bin");
        let path = std::env::var_os("MATH_REFERENCE").map_or(committed.into(), PathBuf::from);
        let bytes = std::fs::read(&path).unwrap_or_else(|error| panic!("can't read {}: {error}", path.display()));
        let (mut rest, mut tables) = (&bytes[..], BTreeMap::new());
        while let Some((header, body)) = rest.split_at_checked(24) {
            let [rows, columns] = [16, 20].map(|at| u32::from_le_bytes(*header[at..].first_chunk().unwrap()) as usize);
            let (table, next) = body.split_at(8 * rows * columns);
            let values: Vec<f64> = table.as_chunks().0.iter().copied().map(f64::from_le_bytes).collect();
            let name = String::from_utf8_lossy(&header[..16]).trim_end().to_owned();
            tables.insert(name, values.chunks(columns).map(<[f64]>::to_vec).collect());
            rest = next;
        }
        tables
    });
    &TABLES[name]
}

/// The spacing and range of a float type, in `f64`.
trait Format: Copy + Into<f64> + std::fmt::Debug {
    const EPSILON: f64;
    const LEAST: f64;
    const MAX: f64;

    fn nearest(value: f64) -> Self;

    /// The distance between neighbours at `value`.
    fn ulp(value: f64) -> f64 {
        (f64::from_bits(value.to_bits() & f64::INFINITY.to_bits()) * Self::EPSILON).max(Self::LEAST)
    }

    /// The error in ULP against `exact`, which is `offset` ULP short of the true value.
    ///
    /// It is infinite for a wrong sign, even of zero, and for a NaN or an infinity on one side only.
    fn error(self, exact: f64, offset: f64) -> f64 {
        let (got, rounded): (f64, f64) = (self.into(), Self::nearest(exact).into());
        if got.is_nan() || exact.is_nan() {
            if got.is_nan() == exact.is_nan() { 0.0 } else { f64::INFINITY }
        } else if got.is_sign_negative() != exact.is_sign_negative() {
            f64::INFINITY
        } else if got.is_infinite() || rounded.is_infinite() {
            if got == rounded { 0.0 } else { f64::INFINITY }
        } else {
            ((got - exact) / Self::ulp(exact) - offset).abs()
        }
    }
}

macro_rules! format_of {
    ($($float:ty)*) => {$(
        impl Format for $float {
            const EPSILON: f64 = <$float>::EPSILON as f64;
            const LEAST: f64 = <$float>::from_bits(1) as f64;
            const MAX: f64 = <$float>::MAX as f64;

            fn nearest(value: f64) -> Self {
                value as Self
            }
        }
    )*};
}
format_of!(f32 f64);

/// The largest error of each function, so that one run shows every failure. `--nocapture` prints them all.
#[derive(Default)]
struct Report(Vec<(String, bool)>);

impl Report {
    fn add(&mut self, what: String, bound: f64, worst: Worst) {
        let line = format!("{what}: {:.2} ULP at {}", worst.error, worst.case);
        println!("{line}");
        self.0.push((line, worst.error <= bound && !worst.case.is_empty()));
    }

    #[track_caller]
    fn finish(self) {
        let failures: Vec<String> = self.0.into_iter().filter(|(_, passed)| !passed).map(|(line, _)| line).collect();
        assert!(failures.is_empty(), "over the bound:\n{}", failures.join("\n"));
    }
}

#[derive(Default)]
struct Worst {
    error: f64,
    case: String,
}

impl Worst {
    fn note(&mut self, error: f64, case: impl FnOnce() -> String) {
        if error.total_cmp(&self.error).is_gt() || error.is_nan() || self.case.is_empty() {
            *self = Worst { error: error.abs(), case: case() };
        }
    }
}

#[test]
fn the_error_measure_tells_wrong_values_apart() {
    assert_eq!(1f32.next_up().error(1.0, 0.0), 1.0);
    assert_eq!(1f64.next_up().error(1.0, 0.25), 0.75);
    assert_eq!(f32::from_bits(7).error(0.0, 0.0), 7.0);
    for (got, exact) in [(0.0, -0.0), (f32::NAN, 1.0), (1.0, f64::NAN), (f32::MAX, 1e39), (f32::INFINITY, 1e38)] {
        assert_eq!(got.error(exact, 0.0), f64::INFINITY, "{got} for {exact}");
    }
}
