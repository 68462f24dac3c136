//! A formula as a straight line of statements, each value assigned once.

use proc_macro2::{Span, TokenStream};
use syn::{Ident, Path, Type};

/// A mask has one bit per input, and from here on one per result.
pub const MAX_INPUTS: usize = 96;
pub const MAX_RESULTS: usize = 32;

/// A mention of a value, with the tokens that errors about it point to.
#[derive(Clone, Copy)]
pub struct Variable {
    pub id: usize,
    pub span: Span,
}

pub enum Callee {
    /// An operator or a method.
    Builtin(Ident),
    /// A function, with its turbofish.
    User(Path, Vec<Type>),
    /// `.cast::<T>()`.
    Cast(Type),
}

pub enum Statement {
    Integer {
        to: Variable,
        value: i128,
    },
    /// A float or bool literal, or a path to a `const`.
    Constant {
        to: Variable,
        value: TokenStream,
    },
    /// A literal or an input that is about to be compared, rounded to its dtype.
    Rounded {
        to: Variable,
        from: Variable,
    },
    /// `let x: T = ..`.
    Ascribe {
        value: Variable,
        ty: Type,
    },
    /// A condition or an index, of this dtype.
    Typed {
        to: Variable,
        from: Variable,
        ty: Type,
    },
    /// What is assigned to a variable has the dtype of its old value.
    Assigned {
        value: Variable,
        old: Variable,
    },
    /// Opens scope `id`, which counts only where `condition` holds.
    Branch {
        id: usize,
        parent: usize,
        condition: Variable,
    },
    Call {
        to: Vec<Variable>,
        callee: Callee,
        args: Vec<Variable>,
        scope: usize,
        span: Span,
    },
}

/// Values `0..inputs` are the inputs. In a stated gradient the results and their gradients follow.
#[derive(Default)]
pub struct Formula {
    pub statements: Vec<Statement>,
    pub results: Vec<Variable>,
    /// For each value, the mask of the inputs and results that it is computed from.
    pub sources: Vec<u128>,
    /// Constant code that checks what only the callees' signatures tell: which values are rows.
    pub checks: TokenStream,
}

pub struct Lowered {
    /// `None` for a primitive.
    pub body: Option<Formula>,
    /// One entry per input.
    pub stated: Vec<Option<Formula>>,
}
