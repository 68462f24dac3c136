//! What `#[to_static]` refuses, and what it says.

use quote::ToTokens;

pub(super) enum Refusal {
    NotAFunction,
    Arguments,
    Const,
    Return,
    Question,
    Await,
    /// A write to a field, an element or through a reference.
    PartialWrite,
    /// A loop assigns a variable that has no value yet.
    Unset(String),
    LeavesPlainWhile,
    LeavesBlock,
    JumpInCondition,
    EndlessRange,
}

impl Refusal {
    pub(super) fn at(self, tokens: impl ToTokens) -> syn::Error {
        const INSIDE: &str = "can't be captured inside control flow that depends on a tensor";
        let message = match self {
            Self::NotAFunction => "`#[to_static]` goes on a function or method that has a body".into(),
            Self::Arguments => "`#[to_static]` takes no arguments; describe the inputs with `jit::Input`".into(),
            Self::Const => "a `const fn` can't be traced; remove `const`".into(),
            Self::Return => format!(
                "`return` {INSIDE}; make the result the value of an `if`/`else`, or assign it to a tensor and `break`"
            ),
            Self::Question => format!("`?` {INSIDE}; move the call out, or use the form of the op that panics"),
            Self::Await => format!("`.await` {INSIDE}; await the value first"),
            Self::PartialWrite => format!(
                "this write {INSIDE}; keep the tensor in a local variable, assign that, and store it back afterwards"
            ),
            Self::Unset(name) => {
                format!("`{name}` needs a value before the loop that assigns it; or write `let {name} = loop {{ .. }}`")
            }
            Self::LeavesPlainWhile => "this jump depends on a tensor, but its `while` does not; use a `for` over a \
                                       range, a `loop`, or a `while` whose condition ends in `.item()`"
                .into(),
            Self::LeavesBlock => {
                "a `break` that depends on a tensor can't leave a labelled block; use `if`/`else`".into()
            }
            Self::JumpInCondition => "a jump can't be captured inside a condition; move it into the body".into(),
            Self::EndlessRange => {
                "a `for` with a captured `break` is unrolled, so its range needs an end; or use `loop`".into()
            }
        };
        syn::Error::new_spanned(tokens, message)
    }
}
