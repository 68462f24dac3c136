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
    /// How many values from this one on stand in brackets together, as the parts of a row do. 0 for no brackets.
    pub parts: usize,
}

pub enum Callee {
    /// An operator or a method.
    Builtin(Ident),
    /// A function, with its turbofish.
    User(Path, Vec<Type>),
    /// `.cast::<T>()` or `.bitcast::<T>()`, with the name of the library's type for it.
    Cast(Ident, Type),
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
    /// Random numbers with the dtype of `like`. They are a row if that is, or one of those `beside` it.
    Draw {
        to: Variable,
        like: Variable,
        beside: Vec<Variable>,
        normal: bool,
    },
    /// A loop whose bounds the macro can't see, so that Rust runs it.
    Loop {
        id: usize,
        range: TokenStream,
        carried: Vec<Carried>,
        body: Vec<Statement>,
    },
    /// The counter of loop `id`.
    Counter {
        to: Variable,
        id: usize,
    },
}

/// A variable that a loop assigns.
pub struct Carried {
    /// What a turn starts with, and what the loop leaves.
    pub value: Variable,
    pub first: Variable,
    pub next: Variable,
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

impl Formula {
    /// The statements, and those in their loops.
    pub fn all(&self) -> Vec<&Statement> {
        let (mut all, mut done) = (Vec::from_iter(&self.statements), 0);
        while let Some(statement) = all.get(done) {
            if let Statement::Loop { body, .. } = statement {
                all.extend(body);
            }
            done += 1;
        }
        all
    }

    /// The users' ops that it calls.
    pub fn callees(&self) -> impl Iterator<Item = &Path> {
        self.all().into_iter().filter_map(|statement| match statement {
            Statement::Call { callee: Callee::User(path, _), .. } => Some(path),
            _ => None,
        })
    }

    pub fn draws(&self) -> bool {
        self.all().iter().any(|statement| matches!(statement, Statement::Draw { .. }))
    }

    /// Whether the macro can write its reverse pass, as far as it can see.
    pub fn is_reversible(&self) -> bool {
        !self.draws() && !self.statements.iter().any(|statement| matches!(statement, Statement::Loop { .. }))
    }
}

pub struct Lowered {
    /// `None` for a primitive.
    pub body: Option<Formula>,
    /// One entry per input, or part of one.
    pub stated: Vec<Option<Formula>>,
}
