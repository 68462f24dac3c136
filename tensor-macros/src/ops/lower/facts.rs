//! What the macro can tell of a value without knowing its dtype.

use super::Lowering;
use crate::ops::emit_pass::temporary;
use crate::ops::ir::{Callee, Variable};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Ident, parse_quote};

#[derive(Clone, Copy)]
pub struct Facts {
    pub precision: Precision,
    pub row: Row,
    /// For a number that has no dtype of its own.
    pub untyped: Option<Untyped>,
}

impl Facts {
    pub fn computed(row: Row) -> Facts {
        Facts { precision: Precision::Computed, row, untyped: None }
    }
}

/// How a value of a half type is held, which matters where it is compared.
#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    /// Rounded to its dtype.
    Stored,
    /// An input that is a tensor, and so stored, or a plain number.
    Operand,
    /// A plain number.
    Number,
    /// Computed in f32.
    Computed,
}

#[derive(Clone, Copy)]
pub struct Untyped {
    /// Whether a row's length or a loop's counter is part of it.
    pub counts: bool,
    /// Whether it may have a fraction.
    pub float: bool,
}

/// Whether a value is a row.
#[derive(Clone, Copy, PartialEq)]
pub enum Row {
    No,
    Yes,
    /// A callee's signature decides, and this variable of the formula's checks holds the answer.
    Checked(usize),
    /// It comes from a mistake that is reported already.
    Faulty,
}

impl From<bool> for Row {
    fn from(row: bool) -> Row {
        if row { Row::Yes } else { Row::No }
    }
}

impl ToTokens for Row {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        match *self {
            Row::Checked(id) => temporary("row", id, Span::call_site()).to_tokens(tokens),
            known => (known == Row::Yes).to_tokens(tokens),
        }
    }
}

impl Lowering<'_> {
    /// Of the result of an elementwise op.
    pub fn any_row(&mut self, args: &[Variable]) -> Row {
        let mut rows: Vec<Row> = args.iter().map(|arg| self.facts[arg.id].row).filter(|&row| row != Row::No).collect();
        rows.dedup();
        match rows[..] {
            [] => Row::No,
            [one] => one,
            _ if rows.contains(&Row::Faulty) => Row::Faulty,
            _ if rows.contains(&Row::Yes) => Row::Yes,
            _ => self.checked_row(quote!(#(#rows)|*)),
        }
    }

    pub fn checked_row(&mut self, is_row: TokenStream) -> Row {
        let row = Row::Checked(self.stand_in(Span::call_site()).id);
        self.formula.checks.extend(quote!(let #row = #is_row;));
        row
    }

    pub fn check(&mut self, holds: TokenStream, span: Span, message: &str) {
        self.formula.checks.extend(quote_spanned!(span=> ::core::assert!(#holds, #message);));
    }

    /// Reports `message` unless whether `value` is a row is as `wanted`. Returns false if it surely is not.
    pub fn expect_row(&mut self, value: Variable, wanted: bool, message: &str) -> bool {
        match self.facts[value.id].row {
            row @ Row::Checked(_) => self.check(quote!(#row == #wanted), value.span, message),
            Row::Faulty => return false,
            row if row != wanted.into() => {
                self.errors.at(value.span, message);
                return false;
            }
            _ => {}
        }
        true
    }

    /// The value as a row.
    pub fn spread(&mut self, value: Variable) -> Variable {
        let facts = Facts { row: Row::Yes, untyped: None, ..self.facts[value.id] };
        let row = self.call(Callee::Builtin(Ident::new("spread", value.span)), vec![value], vec![facts], value.span)[0];
        Variable { parts: value.parts, ..row }
    }

    /// What is known of a result that has the dtype of `args`, if none of them has one.
    pub fn untyped(&self, args: &[Variable]) -> Option<Untyped> {
        args.iter().try_fold(Untyped { counts: false, float: false }, |all, arg| {
            let own = self.facts[arg.id].untyped?;
            Some(Untyped { counts: all.counts | own.counts, float: all.float | own.float })
        })
    }

    /// Gives lengths and counters a dtype where nothing beside them does, as in `i == 0`.
    pub fn settle(&mut self, args: &[Variable]) {
        match self.untyped(args) {
            Some(Untyped { counts: true, float: true }) => self.ascribe(args[0], parse_quote!(::core::primitive::f64)),
            Some(Untyped { counts: true, .. }) => self.ascribe(args[0], parse_quote!(::core::primitive::i64)),
            _ => {}
        }
    }
}
