//! Where eager code tells a trace what it does.

use crate::ops::Primitive;
use crate::tensor::Raw;
use std::panic::Location;

/// Which value of which trace a tensor is.
#[derive(Clone)]
pub enum Traced {}

/// An op was applied, and one of its inputs is traced. Without a `primitive` it can't be kept.
pub fn record(
    _name: &'static str,
    _primitive: Option<Primitive>,
    _inputs: &[&Raw],
    _results: &mut [Raw],
    _at: &'static Location<'static>,
) {
}

/// The user read the size of one axis, or of all.
#[inline]
#[track_caller]
pub fn read_size(_op: &'static str, _tensor: &Raw, _axis: Option<usize>) {}

/// The user read a tensor's values.
#[inline]
#[track_caller]
pub fn read_values(_op: &'static str, _tensor: &Raw) {}

/// Something that no program can keep, such as a random draw, happened. Outside a trace that is fine.
#[inline]
#[track_caller]
pub fn refuse(_op: &'static str) {}

/// True while a branch that the example does not take is recorded. An op that meets a bad value, such as
/// a zero divisor or an index out of range, then gives any result of the right shape instead of an error.
pub fn tolerates_value_errors() -> bool {
    false
}
