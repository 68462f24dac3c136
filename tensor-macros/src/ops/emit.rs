//! Writes the items of one op.

use super::Home;
use super::emit_pass::{self as pass, mention, mode, value};
use super::ir::Lowered;
use super::parse::{Flags, Generic, Op};
use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::{Ident, Type, Visibility};

/// Without `lowered`, the op had a mistake, and its functions are left with no bodies to speak of.
pub fn op(op: &Op, lowered: Option<&Lowered>) -> TokenStream {
    let emitter = Emitter::new(op);
    let Emitter { private, name, params, .. } = &emitter;
    let cfgs = &op.cfgs;
    let vis = if op.home == Home::Builtin { syn::parse_quote!(pub) } else { op.vis.clone() };
    let (forward, backward, reads) = match lowered {
        Some(lowered) => (emitter.forward(lowered), emitter.backward(lowered), emitter.reads(lowered)),
        None => (quote!(::core::unreachable!()), quote!(::core::unreachable!()), vec![]),
    };
    let (root, inputs, results) = (mode(0), emitter.input_names(), emitter.result_names());
    let (input_types, result_types) = (emitter.values(emitter.input_types()), emitter.values(&op.results));
    let seeds = emitter.seed_names();
    let option = quote!(::core::option::Option);
    let (formula, callers) = (emitter.formula(lowered, &reads), emitter.callers());
    let table = emitter.table();
    quote! {
        #(#cfgs)*
        #[doc(hidden)]
        #[allow(non_camel_case_types, dead_code)]
        #[derive(::core::fmt::Debug, ::core::clone::Clone, ::core::marker::Copy)]
        #vis struct #name {}

        #(#cfgs)*
        #[doc(hidden)]
        #[allow(dead_code, unused_braces, clippy::all, clippy::pedantic)]
        impl #name {
            #vis const READS: ::core::primitive::u128 = 0 #(| #reads)*;

            #[inline(always)]
            #vis fn forward<__M: #private::Mode, #params>(#root: __M, (#(#inputs,)*): (#(#input_types,)*))
                -> (#(#result_types,)*)
            {
                #forward
            }

            #[inline(always)]
            #vis fn backward<__M: #private::Mode, #params>(
                #root: __M,
                (#(#inputs,)*): (#(#input_types,)*),
                (#(#results,)*): (#(#result_types,)*),
                (#(#seeds,)*): (#(#option<#result_types>,)*),
            ) -> (#(#option<#input_types>,)*) {
                #backward
            }

            #table
        }

        #(#cfgs)*
        #[allow(clippy::all, clippy::pedantic)]
        #formula

        #(#cfgs)*
        #callers
    }
}

/// Lists the built-in ops of one table, so that a tape or a saved program can find them by name.
pub fn registry(names: &[Ident]) -> TokenStream {
    let labels = names.iter().map(Ident::to_string);
    quote! {
        #[allow(dead_code, reason = "a table of ops that no trace sees is in no registry")]
        pub(crate) static OPS: crate::ops::elementwise::Registry = &[#((#labels, #names::kernels)),*];
    }
}

struct Emitter<'a> {
    op: &'a Op,
    private: TokenStream,
    name: &'a Ident,
    /// `T: Float, U: Integer,`
    params: TokenStream,
    /// `T, U,`
    args: TokenStream,
}

impl<'a> Emitter<'a> {
    fn new(op: &'a Op) -> Self {
        let params = op.generics.iter().map(|Generic { name, classes }| quote!(#name: #(#classes)+*,)).collect();
        let args = op.generics.iter().map(|Generic { name, .. }| quote!(#name,)).collect();
        Emitter { op, private: pass::private(Span::call_site()), name: &op.sig.ident, params, args }
    }

    fn input_types(&self) -> Vec<&'a Type> {
        self.op.inputs.iter().map(|input| &input.ty).collect()
    }

    fn values<'t>(&self, types: impl IntoIterator<Item = &'t Type>) -> Vec<TokenStream> {
        let private = &self.private;
        types.into_iter().map(|ty| quote!(#private::Value<__M, #ty>)).collect()
    }

    fn input_names(&self) -> Vec<Ident> {
        (0..self.op.inputs.len()).map(value).collect()
    }

    fn result_names(&self) -> Vec<Ident> {
        (0..self.op.results.len()).map(|i| Ident::new(&format!("_result{i}"), Span::mixed_site())).collect()
    }

    fn seed_names(&self) -> Vec<Ident> {
        (0..self.op.results.len()).map(|i| Ident::new(&format!("_seed{i}"), Span::mixed_site())).collect()
    }

    fn forward(&self, lowered: &Lowered) -> TokenStream {
        if let Some(body) = &lowered.body {
            let (statements, results) = (pass::forward(body), body.results.iter().map(mention));
            let whole = (!self.op.stated.is_empty()).then(|| self.whole());
            return quote!(#whole #statements (#(#results,)*));
        }
        let Emitter { op, private, .. } = self;
        let (root, inputs, body) = (mode(0), self.input_names(), &op.body);
        let names = op.inputs.iter().map(|input| &input.name);
        let (first, dtype) = (&inputs[0], &op.generics[0].name);
        let (label, partial) = (self.name.to_string(), op.flags.partial);
        let identity = op.flags.complex_only.then(|| quote!(if !#dtype::IS_COMPLEX { return (#first,); }));
        quote! {
            #identity
            if __M::SYMBOLIC {
                (#private::Value::called(#root, #label, #partial, &[#(#inputs.slot()),*]),)
            } else {
                #[allow(unused_variables)]
                let (mode, #(#names),*) = (#root, #(#inputs.get()),*);
                (#private::Value::computed(#body),)
            }
        }
    }

    /// Keeps the op in one piece where its stated gradient would otherwise be lost.
    fn whole(&self) -> TokenStream {
        let Emitter { op, private, name, args, .. } = self;
        let (root, inputs, results) = (mode(0), self.input_names(), 0..op.results.len());
        let kernel = match (op.home, &op.generics[..]) {
            (Home::Builtin, [Generic { name, .. }]) => quote!(Self::kernel::<<#name as #private::Element>::Compute>()),
            _ => quote!(#private::kernel::<#name, (#args)>()),
        };
        let slots = quote!(&[#(#inputs.slot()),*]);
        quote! {
            if __M::SYMBOLIC && #root.keeps_ops_whole() {
                return (#(#private::Value::whole(#root, #kernel, #slots, #results),)*);
            }
        }
    }

    fn backward(&self, lowered: &Lowered) -> TokenStream {
        let Emitter { op, private, .. } = self;
        let (root, inputs, results, seeds) = (mode(0), self.input_names(), self.result_names(), self.seed_names());
        let (count, none) = (inputs.len(), quote!(::core::option::Option::None));
        let nones = vec![&none; count];
        let (derived, mut gradients) = match &lowered.body {
            Some(body) if lowered.stated.iter().any(Option::is_none) => {
                let (mut code, (reverse, gradients)) = (pass::forward(body), pass::backward(body, count, &seeds));
                // The results' dtypes may be all that an inferred cast has to go by.
                let (types, values) = (self.values(&op.results), body.results.iter().map(mention));
                code.extend(quote!(let _: (#(#types,)*) = (#(#values,)*); #reverse));
                (code, gradients)
            }
            _ => (quote!(), vec![none.clone(); count]),
        };
        let outs = (0..results.len()).map(|i| value(count + i));
        let grads = (0..results.len()).map(|i| value(count + results.len() + i));
        let bindings = quote! {
            let (#(#outs,)* #(#grads,)*) = (#(#results,)* #(#private::or_zero(#root, #seeds),)*);
        };
        let mut stated = TokenStream::new();
        for (i, formula) in lowered.stated.iter().enumerate() {
            let Some(formula) = formula else { continue };
            let (statements, result, ty) = (pass::forward(formula), mention(&formula.results[0]), &op.inputs[i].ty);
            let name = Ident::new(&format!("_stated{i}"), Span::mixed_site());
            stated.extend(quote!(let #name: #private::Value<__M, #ty> = { #bindings #statements #result };));
            gradients[i] = quote!(#private::if_differentiable(#name));
        }
        let code = quote! {
            if #(#seeds.is_none())&&* {
                return (#(#nones,)*);
            }
            #stated
            #derived
            (#(#gradients,)*)
        };
        let Some(class) = &op.gradient_class else { return code };
        // The formulas need a narrower class than the op has. They are checked for that class, and called
        // at a dtype that is the op's own wherever a gradient can flow.
        let (dtype, narrowed) = (&op.generics[0].name, format_ident!("As{class}"));
        let (input_types, result_types) = (self.values(self.input_types()), self.values(&op.results));
        quote! {
            #[inline(always)]
            fn narrowed<__M: #private::Mode, #dtype: #private::#class>(
                #root: __M, #(#inputs: #input_types,)* #(#results: #result_types,)* #(#seeds: Option<#result_types>,)*
            ) -> (#(Option<#input_types>,)*) {
                #code
            }
            if const { !#dtype::DTYPE.is_differentiable() } {
                return (#(#nones,)*);
            }
            let (#(#inputs,)*) = narrowed::<__M, #dtype::#narrowed>(
                #root, #(#inputs.retyped(),)* #(#results.retyped(),)* #(#private::retyped(#seeds),)*
            );
            (#(#private::retyped(#inputs),)*)
        }
    }

    /// For each input, the mask of what its gradient reads.
    fn reads(&self, lowered: &Lowered) -> Vec<TokenStream> {
        let derived = lowered.body.as_ref().map_or(quote!(0), pass::reads);
        let mask = |stated: &Option<_>| match stated.as_ref().map(pass::names) {
            Some(mask) => quote!(#mask),
            None => derived.clone(),
        };
        lowered.stated.iter().map(mask).collect()
    }

    fn formula(&self, lowered: Option<&Lowered>, reads: &[TokenStream]) -> TokenStream {
        let Emitter { op, private, name, params, args } = self;
        let nest = |items: Vec<TokenStream>| items.into_iter().rfold(quote!(()), |rest, item| quote!((#item, #rest)));
        let nested = |names: &[Ident]| nest(names.iter().map(|name| quote!(#name)).collect());
        let list = |types: &[&Type]| nest(types.iter().map(|ty| quote!(#ty)).collect());
        let (root, inputs, results, seeds) = (mode(0), self.input_names(), self.result_names(), self.seed_names());
        let (nested_inputs, nested_results, nested_seeds) = (nested(&inputs), nested(&results), nested(&seeds));
        let (input_types, result_types) = (self.input_types(), op.results.iter().collect::<Vec<_>>());
        let (input_list, result_list) = (list(&input_types), list(&result_types));
        // `x = grad` needs no kernel.
        let stated = lowered.iter().flat_map(|lowered| &lowered.stated).enumerate();
        let passes = stated.fold(0u128, |mask, (i, formula)| {
            let is_grad = formula.as_ref().is_some_and(|formula| formula.results[0].id == inputs.len() + 1);
            mask | u128::from(is_grad && results.len() == 1) << i
        });
        let label = name.to_string();
        let Flags { basic, partial, compares, .. } = op.flags;
        let list = quote!(#private::List);
        quote! {
            impl<#params> #private::Formula<(#args)> for #name {
                type Inputs = #input_list;
                type Results = #result_list;
                const INFO: &'static #private::Info = &#private::Info {
                    name: #label,
                    inputs: &[#(#private::kind::<#input_types>()),*],
                    results: &[#(#private::kind::<#result_types>()),*],
                    reads: &[#(#reads),*],
                    passes: #passes,
                    basic: #basic,
                    partial: #partial,
                    compares: #compares,
                };

                #[inline(always)]
                fn apply<__M: #private::Mode>(#root: __M, #nested_inputs: <#input_list as #list>::Values<__M>)
                    -> <#result_list as #list>::Values<__M>
                {
                    let (#(#results,)*) = #name::forward::<__M, #args>(#root, (#(#inputs,)*));
                    #nested_results
                }

                #[inline(always)]
                fn reverse<__M: #private::Mode>(
                    #root: __M,
                    #nested_inputs: <#input_list as #list>::Values<__M>,
                    #nested_results: <#result_list as #list>::Values<__M>,
                    #nested_seeds: <#result_list as #list>::Adjoints<__M>,
                ) -> <#input_list as #list>::Adjoints<__M> {
                    let (#(#inputs,)*) =
                        #name::backward::<__M, #args>(#root, (#(#inputs,)*), (#(#results,)*), (#(#seeds,)*));
                    #nested_inputs
                }
            }
        }
    }

    /// A built-in op's kernels, and `run`, which takes any operand anywhere and so can reuse buffers.
    fn table(&self) -> TokenStream {
        let Emitter { op, private, name, params, .. } = self;
        let ([Generic { name: dtype, classes }], Home::Builtin) = (&op.generics[..], op.home) else { return quote!() };
        let (class, tuned) = (&classes[0], op.flags.tuned.iter());
        let (names, types) = (op.inputs.iter().map(|input| &input.name), self.input_types());
        let (result, call) = self.call(quote!(Self::kernel::<#dtype>()));
        quote! {
            #[inline(always)]
            pub fn kernels() -> &'static #private::Table<#private::Kernel> {
                static KERNELS: #private::Table<#private::Kernel> = crate::dtype::table!(#class, |T| {
                    #private::Kernel::of::<#name, (T,), (<T as #private::Element>::Compute,)>()#(.#tuned())*
                });
                &KERNELS
            }

            #[inline(always)]
            pub fn kernel<T: #private::Element>() -> &'static #private::Kernel {
                Self::kernels().of::<T>()
            }

            #[track_caller]
            pub(crate) fn run<#params>(#(#names: impl #private::Operand<#types>),*) -> #result { #call }
        }
    }

    /// The result type and the body of a function that runs `kernel` on the inputs.
    fn call(&self, kernel: TokenStream) -> (TokenStream, TokenStream) {
        let Emitter { op, private, .. } = self;
        let (names, types, raws) = (op.inputs.iter().map(|input| &input.name), self.input_types(), self.result_names());
        let results = &op.results;
        let args = quote!(#kernel, &mut [#(#private::argument::<#types>(#names)),*]);
        match &results[..] {
            [ty] => (quote!(#private::Tensor<#ty>), quote!(#private::tensor(#private::apply(#args)))),
            _ => (
                quote!((#(#private::Tensor<#results>),*)),
                quote!(let [#(#raws),*] = #private::apply_all(#args); (#(#private::tensor(#raws)),*)),
            ),
        }
    }

    /// The function or method that users call.
    fn callers(&self) -> TokenStream {
        let Emitter { op, private, name, params, args } = self;
        let Op { attrs, vis, inputs, .. } = op;
        let (first, first_type) = (&inputs[0].name, &inputs[0].ty);
        let (rest, rest_types): (Vec<_>, Vec<_>) = inputs[1..].iter().map(|input| (&input.name, &input.ty)).unzip();
        let (result, call) = self.call(quote!(#private::kernel::<#name, (#args)>()));
        let header = quote! {
            #(#attrs)*
            #[track_caller]
            #[allow(clippy::too_many_arguments, clippy::type_complexity, clippy::needless_pass_by_value)]
            #[must_use = "an op returns its result, and leaves its inputs as they are"]
        };
        let rest_params = quote!(#(#rest: impl #private::Operand<#rest_types>),*);
        match (op.home, vis) {
            (Home::User, _) => quote! {
                #header
                #vis fn #name<#params>(#first: &#private::Tensor<#first_type>, #rest_params) -> #result { #call }
            },
            (Home::Builtin, Visibility::Inherited) => quote!(
                const _: () = ();
            ),
            (Home::Builtin, _) => quote! {
                impl<#first_type: #private::Element> #private::Tensor<#first_type> {
                    #header
                    #vis fn #name(&self, #rest_params) -> #result where #params { #name::run::<#args>(self, #(#rest),*) }
                }
            },
        }
    }
}
