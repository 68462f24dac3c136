//! Writes calls of the run-time half, `tensor_core::jit::control`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Block, Expr, Ident, Pat};

/// A captured construct whose bodies are already rewritten.
pub(super) struct Construct {
    /// Of its keyword, which becomes the origin of its nodes.
    pub span: Span,
    pub form: Form,
    /// Outer variables that it assigns.
    pub carried: Vec<Ident>,
    /// Outer variables that it gives their first value.
    pub unset: Vec<Ident>,
    /// Whether a jump may leave it for an enclosing loop.
    pub left: bool,
}

pub(super) enum Form {
    If { condition: TokenStream, then: Block, otherwise: Block },
    Loop { body: Block },
    For { pattern: Box<Pat>, items: Box<Expr>, body: Block },
}

fn runtime(span: Span) -> TokenStream {
    quote_spanned!(span=> ::tensor_core::__private::control)
}

fn hidden(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

impl ToTokens for Construct {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let Self { span, form, carried, unset, left } = self;
        let (control, here) = (runtime(Span::call_site()), runtime(*span));
        let [frame, outcome, result, value, item] = ["frame", "outcome", "result", "value", "item"].map(hidden);
        let codecs: Vec<_> = (0..carried.len()).map(|i| format_ident!("codec{i}", span = Span::mixed_site())).collect();
        let declare = carried.iter().map(|name| {
            let control = runtime(name.span());
            quote_spanned!(name.span()=> #control::variable(&#name))
        });
        let state = quote!(#control::State::default() #(.with(#codecs, &#carried))*);
        // A `macro_rules!` resolves variables where it is defined, so a jump finds the carried ones
        // even where the user has shadowed their names.
        let closure_body = |item: TokenStream, body: &Block| {
            quote!({
                #(let mut #carried = #frame.take(#codecs);)*
                #(let mut #unset;)*
                macro_rules! __carried { () => { #state } }
                #item
                let #value = #body;
                #control::Exit::end(__carried!(), #result, (#value, #(#unset,)*))
            })
        };
        let call = match form {
            Form::If { condition, then, otherwise } => {
                let [then, otherwise] = [then, otherwise].map(|body| closure_body(quote!(), body));
                quote_spanned!(*span=> #here::branch(#condition, #state, &|#frame| #then, &|#frame| #otherwise))
            }
            Form::Loop { body } => {
                let body = closure_body(quote!(), body);
                quote_spanned!(*span=> #here::repeat(#state, &|#frame| #body))
            }
            Form::For { pattern, items, body } => {
                let body = closure_body(quote!(let #pattern = #item;), body);
                quote_spanned!(*span=> #here::unroll(#items, #state, &|#frame, #item| #body))
            }
        };
        let result_codec = match form {
            Form::If { .. } => quote_spanned!(*span=> #here::result()),
            _ => quote!(#control::result::<((),)>()),
        };
        let resume = left.then(|| {
            quote! {
                if let ::core::option::Option::Some(#value) = #frame.resume(&#outcome, __carried!()) {
                    return #value;
                }
            }
        });
        tokens.extend(quote!({
            #(let #codecs = #declare;)*
            let #result = #result_codec;
            let mut #outcome = #call;
            #(#outcome.store(#codecs, &mut #carried);)*
            #resume
            let #value;
            (#value, #(#unset,)*) = #outcome.value(#result);
            #value
        }));
    }
}

/// The user's own tokens outside a trace. They also raise each warning, so the copy raises none.
pub(super) fn both_modes(eager: &Expr, traced: &TokenStream) -> TokenStream {
    let control = runtime(Span::call_site());
    quote! {
        match #control::is_tracing() {
            false => #eager,
            #[allow(unused, clippy::all, clippy::pedantic, clippy::nursery, clippy::restriction)]
            true => #traced,
        }
    }
}

/// Every token takes the place's span, so that an operator around it keeps its line and column.
pub(super) fn reuse(place: &Expr) -> TokenStream {
    let control = runtime(place.span());
    quote_spanned!(place.span()=> #control::reuse(&#place))
}

/// A `break` or `continue` that first leaves `loops` captured loops.
pub(super) fn jump(loops: usize, is_break: bool) -> TokenStream {
    let control = runtime(Span::call_site());
    quote!(return #control::Exit::jump(__carried!(), #loops, #is_break))
}

pub(super) fn store_break_value(result: &Ident, value: &TokenStream) -> TokenStream {
    let control = runtime(value.span());
    quote_spanned!(value.span()=> #result = #control::Late::new(#value))
}

pub(super) fn loop_with_value(result: &Ident, repeat: &TokenStream) -> TokenStream {
    let control = runtime(Span::call_site());
    quote!({
        let mut #result = #control::Late::unset();
        #repeat;
        #result.get()
    })
}

pub(super) fn tensor_condition(tensor: &Expr, span: Span) -> TokenStream {
    let control = runtime(span);
    quote_spanned!(span=> #control::Condition::tensor(&#tensor))
}

pub(super) fn plain_condition(test: &Expr) -> TokenStream {
    let control = runtime(Span::call_site());
    quote!(#control::Condition::plain(#test))
}
