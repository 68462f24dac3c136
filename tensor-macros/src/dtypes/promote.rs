//! PyTorch's `promote_types`, as rules on families and widths.

use super::{Family, Row};

/// The dtype that `a` and `b` promote to, or `None` where PyTorch refuses the pair.
pub fn promote<'a>(rows: &'a [Row], a: &'a Row, b: &'a Row) -> Option<&'a Row> {
    if a.family == Family::Float8 || b.family == Family::Float8 {
        return None;
    }
    if a.variant == b.variant {
        return Some(a);
    }
    let (low, high) = if (a.family, a.bytes) <= (b.family, b.bytes) { (a, b) } else { (b, a) };
    let narrowest = |family, bytes| {
        rows.iter().filter(|row| row.family == family && row.bytes >= bytes).min_by_key(|row| row.bytes)
    };
    let wide_unsigned = |row: &Row| row.family == Family::Unsigned && row.bytes > 1;
    match (low.family, high.family) {
        _ if wide_unsigned(low) || wide_unsigned(high) => (high.family == Family::Float).then_some(high),
        (Family::Unsigned, Family::Signed) | (Family::Float, Family::Complex) => {
            narrowest(high.family, high.bytes.max(2 * low.bytes))
        }
        (Family::Float, Family::Float) if low.bytes == high.bytes => narrowest(Family::Float, 2 * low.bytes),
        _ => Some(high),
    }
}
