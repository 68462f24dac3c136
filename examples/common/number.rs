//! Checks a number on the command line.

/// A rate or a temperature.
pub fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0).ok_or("expected a number, 0 or more")
}
