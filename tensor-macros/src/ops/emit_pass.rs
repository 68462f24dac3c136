//! Writes a formula's statements forwards, and backwards for its gradient.

use super::ir::{Callee, Formula, Statement, Variable};
use proc_macro2::{Literal, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::Ident;

/// The path of everything that generated code calls.
pub fn private(span: Span) -> TokenStream {
    quote_spanned!(span=> ::tensor_core::__private)
}

/// A name that the user's can't collide with, shown at the user's tokens.
fn temporary(prefix: &str, id: usize, span: Span) -> Ident {
    Ident::new(&format!("_{prefix}{id}"), Span::mixed_site().located_at(span))
}

pub fn value(id: usize) -> Ident {
    temporary("value", id, Span::call_site())
}

fn adjoint(id: usize) -> Ident {
    temporary("adjoint", id, Span::call_site())
}

pub fn mode(scope: usize) -> Ident {
    temporary("mode", scope, Span::call_site())
}

pub fn mention(value: &Variable) -> Ident {
    temporary("value", value.id, value.span)
}

/// The type that holds a callee's `forward`, `backward` and `READS`.
fn owner(callee: &Callee, span: Span) -> TokenStream {
    let private = private(span);
    match callee {
        Callee::Builtin(name) => quote_spanned!(span=> #private::built_in_ops::#name),
        Callee::User(path, _) => quote!(#path),
        Callee::Cast(to) => quote_spanned!(span=> #private::CastTo::<#to>),
        Callee::Gate => quote_spanned!(span=> #private::Gate),
    }
}

pub fn forward(formula: &Formula) -> TokenStream {
    let root = mode(0);
    let statements = formula.statements.iter().map(|statement| match statement {
        Statement::Integer { to, value } => {
            let (name, private, value) = (mention(to), private(to.span), Literal::i128_suffixed(*value));
            quote_spanned!(to.span=> let #name = #private::integer::<_, _, { #value }>(#root);)
        }
        Statement::Constant { to, value } => {
            let (name, private) = (mention(to), private(to.span));
            quote_spanned!(to.span=> let #name = #private::constant(#root, #value);)
        }
        Statement::Rounded { to, from } => {
            let (to, from) = (mention(to), mention(from));
            quote!(let #to = #from.rounded(#root);)
        }
        Statement::Ascribe { value, ty } => {
            let (name, private) = (mention(value), private(value.span));
            // Bound anew, so that a wrong dtype is reported here and not again at each later use.
            quote_spanned!(value.span=> let #name: #private::Value<_, #ty> = #name;)
        }
        Statement::Branch { id, parent, condition } => {
            let (inner, outer, private) = (mode(*id), mode(*parent), private(condition.span));
            let condition = mention(condition);
            quote!(let #inner = #private::Mode::within(#outer, #condition);)
        }
        Statement::Call { to, callee, args, scope, span } => {
            let (owner, mode) = (owner(callee, *span), mode(*scope));
            let (to, args) = (to.iter().map(mention), args.iter().map(mention));
            let turbofish = match callee {
                Callee::User(_, types) if !types.is_empty() => quote_spanned!(*span=> ::<_, #(#types),*>),
                _ => quote!(),
            };
            quote_spanned!(*span=> let (#(#to,)*) = #owner::forward #turbofish(#mode, (#(#args,)*));)
        }
    });
    statements.collect()
}

/// Follows [`forward`], and gives the gradient of each input from those of the results in `seeds`.
///
/// An adjoint is an `Option`, `None` where nothing flows. That is known once the calls are inlined,
/// so it costs nothing, and an unused value can't turn a zero into a NaN.
pub fn backward(formula: &Formula, inputs: usize, seeds: &[Ident]) -> (TokenStream, Vec<TokenStream>) {
    let mut pass = Reverse { code: TokenStream::new(), reached: vec![false; formula.sources.len()] };
    for (result, seed) in formula.results.iter().zip(seeds) {
        pass.add(result.id, seed);
    }
    for statement in formula.statements.iter().rev() {
        let Statement::Call { to, callee, args, scope, span } = statement else { continue };
        if !to.iter().any(|result| pass.reached[result.id]) {
            continue;
        }
        let (owner, mode) = (owner(callee, *span), mode(*scope));
        let parts: Vec<_> = (0..args.len()).map(|i| temporary("part", i, *span)).collect();
        let adjoints: Vec<_> = to.iter().map(|result| pass.get(result.id)).collect();
        let (results, values) = (to.iter().map(mention), args.iter().map(mention));
        pass.code.extend(quote_spanned! {*span=>
            let (#(#parts,)*) = #owner::backward(#mode, (#(#values,)*), (#(#results,)*), (#(#adjoints,)*));
        });
        args.iter().zip(&parts).for_each(|(arg, part)| pass.add(arg.id, part));
    }
    let gradients = (0..inputs).map(|id| pass.get(id)).collect();
    (pass.code, gradients)
}

struct Reverse {
    code: TokenStream,
    reached: Vec<bool>,
}

impl Reverse {
    fn get(&self, id: usize) -> TokenStream {
        let name = adjoint(id);
        if self.reached[id] { quote!(#name) } else { quote!(::core::option::Option::None) }
    }

    fn add(&mut self, id: usize, part: &Ident) {
        let (name, root, private) = (adjoint(id), mode(0), private(Span::call_site()));
        let value = value(id);
        let part = quote!(#private::adjoint_of(#value, #part));
        self.code.extend(if std::mem::replace(&mut self.reached[id], true) {
            quote!(let #name = #private::accumulate(#root, #name, #part);)
        } else {
            quote!(let #name = #part;)
        });
    }
}

/// A constant expression for the mask of the inputs that the derived gradient reads.
pub fn reads(formula: &Formula) -> TokenStream {
    let terms = formula.statements.iter().filter_map(|statement| {
        let Statement::Call { to, callee, args, span, .. } = statement else { return None };
        if matches!(callee, Callee::Cast(_)) {
            return None;
        }
        let (owner, private) = (owner(callee, *span), private(*span));
        let (args, result) = (args.iter().map(|arg| formula.sources[arg.id]), formula.sources[to.first()?.id]);
        Some(quote_spanned!(*span=> #private::reads_through(#owner::READS, &[#(#args),*], #result)))
    });
    quote!(0 #(| #terms)*)
}

/// The mask of the inputs and results that a stated gradient names.
pub fn names(formula: &Formula) -> u128 {
    formula.sources[formula.results[0].id]
}
