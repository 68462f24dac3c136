//! Whether, and to where, a body jumped.

use super::current;
use crate::tensor::Tensor;
use crate::tensor::trace::Place;

/// A code: 0 for none, 1 and 2 to continue and break the innermost loop, 3 and 4 for the loop around
/// it, and so on.
#[derive(Clone)]
pub(super) struct Jump {
    /// A bit for each code that it may have.
    possible: u128,
    /// Needed only if there are several.
    code: Option<Tensor<i64>>,
}

impl Jump {
    pub const NONE: Jump = Jump { possible: 1, code: None };

    pub fn new(loops: usize, is_break: bool) -> Jump {
        Jump { possible: 2 << (2 * loops + usize::from(is_break)), code: None }
    }

    fn is_known(&self) -> bool {
        self.possible.is_power_of_two()
    }

    pub fn code(&self) -> Tensor<i64> {
        match &self.code {
            Some(code) if !self.is_known() => code.clone(),
            _ => Tensor::number(i64::from(self.possible.trailing_zeros())),
        }
    }

    /// The same possibilities, told apart by another tensor.
    pub fn with_code(&self, code: Tensor<i64>) -> Jump {
        Jump { code: Some(code), ..*self }
    }

    /// One jump or the other. Unless it is known, it still needs its code.
    pub fn either(&self, other: &Jump) -> (Jump, JumpCode) {
        let jump = Jump { possible: self.possible | other.possible, code: None };
        let needs = match () {
            _ if jump.is_known() => JumpCode::Nothing,
            _ if self.is_known() && other.is_known() => JumpCode::Selection,
            _ => JumpCode::Output,
        };
        (jump, needs)
    }

    pub fn may_be_none(&self) -> bool {
        self.possible & 1 == 1
    }

    /// `None` if it is known.
    pub fn is_none(&self, place: Place) -> Option<Tensor<bool>> {
        (!self.is_known()).then(|| current().at(place, || self.code().eq(0)))
    }

    /// This jump, where it is known that there is one.
    pub fn taken(&self) -> Jump {
        self.without(0b1)
    }

    /// This jump, where it is known to end the innermost loop.
    pub fn ending(&self) -> Jump {
        self.without(0b11)
    }

    fn without(&self, codes: u128) -> Jump {
        Jump { possible: self.possible & !codes, code: self.code.clone() }
    }

    pub fn may_end_loop(&self) -> bool {
        self.possible > 0b11
    }

    pub fn may_go_on(&self) -> bool {
        self.possible & 0b11 != 0
    }

    /// Whether the innermost loop has another round.
    pub fn goes_on(&self, place: Place) -> Tensor<bool> {
        if self.may_go_on() && self.may_end_loop() {
            current().at(place, || self.code().le(1))
        } else {
            Tensor::number(self.may_go_on())
        }
    }

    /// Whether what is left of it after the innermost loop depends on a tensor.
    pub fn outlives_loop(&self) -> bool {
        !self.codes_after_loop().is_power_of_two()
    }

    fn codes_after_loop(&self) -> u128 {
        self.possible >> 2 | u128::from(self.may_go_on())
    }

    /// What is left of it after the innermost loop.
    pub fn after_loop(&self, place: Place) -> Jump {
        let code = self.outlives_loop().then(|| current().at(place, || (self.code() - 2).maximum(0)));
        Jump { possible: self.codes_after_loop(), code }
    }
}

/// Where the code of a jump after an `if` comes from.
#[derive(PartialEq)]
pub(super) enum JumpCode {
    Nothing,
    /// A choice between two numbers.
    Selection,
    /// An output of the branches.
    Output,
}
