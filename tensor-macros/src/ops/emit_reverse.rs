//! Writes the reverse pass of an elementwise formula.
//!
//! An adjoint is an `Option`, `None` where nothing flows. That is known once the calls are inlined, so it costs
//! nothing, and an unused value can't turn a zero into a NaN. An adjoint that has come through an arm of a select also
//! has a mask of the elements that took the arm. What it holds elsewhere is dropped before it is added to another.

use super::Home;
use super::emit_pass::{counted, mode, of_call, private, temporary, value};
use super::ir::{Callee, Formula, Statement};
use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::Ident;

/// Follows the forward pass, and gives the gradient of each input from those of the results in `seeds`.
pub fn backward(formula: &Formula, home: Home, inputs: usize, seeds: &[Ident]) -> (TokenStream, Vec<TokenStream>) {
    let (root, private) = (mode(0), private(Span::call_site()));
    let mut pass = Reverse { code: TokenStream::new(), flows: vec![Flow::Nothing; formula.sources.len()] };
    let ascribed = formula.statements.iter().filter_map(|statement| match statement {
        Statement::Ascribe { value, .. } | Statement::Assigned { value, .. } => Some(value.id),
        _ => None,
    });
    let ascribed: Vec<usize> = ascribed.collect();
    for (result, seed) in formula.results.iter().zip(seeds) {
        pass.add(result.id, seed, None);
    }
    for (index, statement) in formula.statements.iter().enumerate().rev() {
        let Statement::Call { to, callee, args, scope, span } = statement else { continue };
        let reached: Vec<usize> =
            to.iter().map(|result| result.id).filter(|&id| pass.flows[id] != Flow::Nothing).collect();
        // Results that different arms use go back one by one. Those of a call within an arm share that arm.
        let apart = *scope == 0 && reached.iter().any(|&id| pass.flows[id] == Flow::Masked);
        for together in reached.chunks(if apart { 1 } else { reached.len().max(1) }) {
            let (mode, [arguments, results]) = (mode(*scope), of_call(index, *span));
            let parts: Vec<_> = (0..args.len()).map(|k| temporary("part", k, *span)).collect();
            let seed = |id: usize| match together {
                _ if !together.contains(&id) => quote!(::core::option::Option::None),
                [_] => pass.adjoint(id),
                _ => pass.clean(id),
            };
            let seeds = to.iter().map(|result| {
                let seed = seed(result.id);
                // A wrong `let x: T` has changed the adjoint's dtype.
                if together.contains(&result.id) && ascribed.contains(&result.id) {
                    quote!(#private::retyped(#seed))
                } else {
                    seed
                }
            });
            let masks = together.iter().map(|&id| pass.mask(id)).collect::<Option<Vec<_>>>();
            let mask = masks.and_then(|all| all.into_iter().reduce(|a, b| quote!(#private::either(#root, #a, #b))));
            let function = counted(home, callee, quote_spanned!(*span=> backward), args.len(), *span);
            let code = quote_spanned! {*span=>
                let (#(#parts,)*) = #function(#mode, #arguments, #results, (#(#seeds,)*));
            };
            pass.code.extend(code);
            let selects = matches!(callee, Callee::Builtin(name) if name == "if_else");
            for (k, (arg, part)) in args.iter().zip(&parts).enumerate().skip(selects.into()) {
                let (outer, then) = (mask.clone().unwrap_or(quote!(::core::option::Option::None)), k == 1);
                let in_arm = quote!(#private::in_arm(#root, #outer, #arguments.0, #then));
                pass.add(arg.id, part, if selects { Some(in_arm) } else { mask.clone() });
            }
        }
    }
    let gradients = (0..inputs).map(|id| pass.clean(id)).collect();
    (pass.code, gradients)
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Nothing,
    Whole,
    Masked,
}

struct Reverse {
    code: TokenStream,
    /// What has reached each value.
    flows: Vec<Flow>,
}

fn names(id: usize) -> [Ident; 2] {
    ["adjoint", "mask"].map(|prefix| temporary(prefix, id, Span::call_site()))
}

impl Reverse {
    fn adjoint(&self, id: usize) -> TokenStream {
        let [name, _] = names(id);
        if self.flows[id] == Flow::Nothing { quote!(::core::option::Option::None) } else { quote!(#name) }
    }

    fn mask(&self, id: usize) -> Option<TokenStream> {
        let [_, mask] = names(id);
        (self.flows[id] == Flow::Masked).then(|| quote!(#mask))
    }

    /// The adjoint, with zeros outside its mask.
    fn clean(&self, id: usize) -> TokenStream {
        let (adjoint, root, private) = (self.adjoint(id), mode(0), private(Span::call_site()));
        self.mask(id).map_or(adjoint.clone(), |mask| quote!(#private::only(#root, #adjoint, #mask)))
    }

    fn add(&mut self, id: usize, part: &Ident, mask: Option<TokenStream>) {
        let ([name, own], root, private, value) = (names(id), mode(0), private(Span::call_site()), value(id));
        let part = quote!(#private::adjoint_of(#value, #part));
        let (code, flow) = match (self.flows[id], mask) {
            (Flow::Nothing, None) => (quote!(let #name = #part;), Flow::Whole),
            (Flow::Nothing, Some(mask)) => (quote!(let (#name, #own) = (#part, #mask);), Flow::Masked),
            (Flow::Whole, None) => (quote!(let #name = #private::accumulate(#root, #name, #part);), Flow::Whole),
            (_, mask) => {
                let [old, new] = [self.mask(id), mask].map(|mask| mask.unwrap_or(quote!(::core::option::Option::None)));
                (quote!(let (#name, #own) = #private::merge(#root, (#name, #old), (#part, #new));), Flow::Masked)
            }
        };
        self.code.extend(code);
        self.flows[id] = flow;
    }
}
