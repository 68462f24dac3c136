//! `#[to_static]`: control flow that depends on tensor values, in a form that a trace can record.
//!
//! Each outermost captured construct appears twice in the output. Outside a trace the user's own
//! tokens run. In a trace its bodies run as `Fn` closures, which take the outer variables that they
//! assign as arguments, so the compiler itself refuses any other mutation.

mod capture;
mod changes;
mod emit;
mod refusal;
mod rewrite;
mod scope;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use refusal::Refusal;
use syn::ItemFn;

pub(crate) fn expand(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let errors = match syn::parse2::<ItemFn>(item.clone()) {
        Err(_) => vec![Refusal::NotAFunction.at(item.clone().into_iter().next())],
        Ok(_) if !arguments.is_empty() => vec![Refusal::Arguments.at(arguments)],
        Ok(function) if function.sig.constness.is_some() => vec![Refusal::Const.at(function.sig.constness)],
        Ok(mut function) => match rewrite::function(&mut function) {
            Ok(()) => return function.into_token_stream(),
            Err(errors) => errors,
        },
    };
    // The item stays as it was written, so that its callers report nothing more.
    let errors = errors.iter().map(syn::Error::to_compile_error);
    quote!(#(#errors)* #item)
}
