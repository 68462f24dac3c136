//! What the dtype table yields.

use super::Family::{Bool, Complex, Float, Float8, Signed, Unsigned};
use super::{Family, Row, promote::promote};
use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};

/// Each class, with the families in it.
const CLASSES: [(&str, &[Family]); 9] = [
    ("Element", &[Bool, Unsigned, Signed, Float8, Float, Complex]),
    ("Number", &[Unsigned, Signed, Float, Complex]),
    ("Differentiable", &[Float, Complex]),
    ("Ordered", &[Bool, Unsigned, Signed, Float8, Float]),
    ("Bitwise", &[Bool, Unsigned, Signed]),
    ("Real", &[Unsigned, Signed, Float]),
    ("Integer", &[Unsigned, Signed]),
    ("Float", &[Float]),
    ("Mask", &[Bool]),
];

pub fn table(rows: &[Row]) -> TokenStream {
    let mut out = TokenStream::from_iter([
        dtype_enum(rows),
        table_macro(rows),
        dispatch(rows),
        conversions(rows),
        promotions(rows),
    ]);
    out.extend(rows.iter().map(classes));
    out
}

fn dtype_enum(rows: &[Row]) -> TokenStream {
    let count = rows.len();
    let variants: Vec<_> = rows.iter().map(|row| &row.variant).collect();
    let docs = rows.iter().map(|Row { docs, .. }| quote!(#(#docs)*));
    let facts =
        rows.iter().map(|Row { methods, spellings, family, ty, bytes, compute, part, codes, precision, .. }| {
            let precision = precision.as_ref().map_or(quote!(None), ToTokens::to_token_stream);
            let names = methods.iter().map(ToString::to_string);
            let family = format_ident!("{}", format!("{family:?}"));
            quote!(Facts {
                names: &[#(#names,)* #(#spellings),*],
                family: Family::#family,
                size: #bytes,
                compute: <#compute as Element>::DTYPE,
                part: <#part as Element>::DTYPE,
                sum: <<#ty as Element>::Sum as Element>::DTYPE,
                codes: #codes,
                precision: #precision,
            })
        });
    quote! {
        /// The run-time name of a dtype.
        ///
        /// It prints as PyTorch names it, and parses from PyTorch's, Paddle's, NumPy's, safetensors' and
        /// Rust's spellings in any letter case. `u8` and `i8` are Rust's, not NumPy's byte counts.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType { #(#docs #variants),* }

        impl DType {
            /// Every dtype.
            pub const ALL: &'static [DType] = &[#(DType::#variants),*];
        }

        pub(crate) const COUNT: usize = #count;
        pub(super) const FACTS: &[Facts; COUNT] = &[#(#facts),*];
    }
}

fn classes(row: &Row) -> TokenStream {
    let Row { variant, ty, family, bytes, compute, part, .. } = row;
    let own_or = |own: bool, other: TokenStream| if own { ty.to_token_stream() } else { other };
    let wider = if *family == Float8 { compute.to_token_stream() } else { quote!(i64) };
    let sum = own_or(*family >= Float || (*family, *bytes) == (Unsigned, 8), wider);
    let (as_float, as_differentiable) = (own_or(*family == Float, quote!(f32)), own_or(*family >= Float, quote!(f32)));
    let impls = CLASSES.iter().filter(|(_, families)| families.contains(family)).map(|&(class, _)| {
        let items = match class {
            "Element" => quote! {
                const DTYPE: DType = DType::#variant;
                type Sum = #sum;
                type Compute = #compute;
                type Wide = #compute;
                type Bytes = [u8; #bytes];
                type AsFloat = #as_float;
                type AsDifferentiable = #as_differentiable;
            },
            "Number" => quote!(type Part = #part;),
            "Differentiable" if *family == Complex => {
                quote!(type FloatPart = #part; const UNIT: Self = Self::new(0.0, 1.0);)
            }
            "Differentiable" if *bytes < 4 => quote!(
                type FloatPart = Self;
                const UNIT: Self = Self::ZERO;
            ),
            "Differentiable" => quote!(
                type FloatPart = Self;
                const UNIT: Self = 0.0;
            ),
            "Float" => quote! {
                const MIN: Self = Self::MIN;
                const MAX: Self = Self::MAX;
                const EPSILON: Self = Self::EPSILON;
                type WideFloat = #compute;
                type Complex = ::num_complex::Complex<#compute>;
            },
            _ => quote!(),
        };
        let class = format_ident!("{class}");
        quote!(#[diagnostic::do_not_recommend] impl #class for #ty { #items })
    });
    quote! {
        const _: () = assert!(size_of::<#ty>() == #bytes);
        #(#impls)*
    }
}

fn table_macro(rows: &[Row]) -> TokenStream {
    let arms = CLASSES.iter().map(|(class, families)| {
        let class = format_ident!("{class}");
        let entries = rows.iter().map(|Row { ty, family, .. }| {
            if families.contains(family) { quote!(Some({ type $T = #ty; $entry })) } else { quote!(None) }
        });
        quote!((#class, |$T:ident| $entry:expr) => { $crate::dtype::Table::new([#(#entries),*]) };)
    });
    quote! {
        /// `table!(Class, |T| entry)`: a `Table` with one entry for each dtype `T` of a class.
        macro_rules! table { #(#arms)* }
        pub(crate) use table;
    }
}

/// What `with_dtype!` expands to, in its user's crate.
fn dispatch(rows: &[Row]) -> TokenStream {
    let arms = CLASSES.iter().map(|(name, families)| {
        let class = format_ident!("{name}");
        let members: Vec<_> =
            rows.iter().filter(|row| families.contains(&row.family)).map(|row| &row.variant).collect();
        quote!((#class, $dtype:expr, $T:ident, $body:expr) => {
            match $dtype {
                #($crate::DType::#members => {
                    type $T = $crate::__private::types::#members;
                    ::core::result::Result::Ok($body)
                })*
                other => ::core::result::Result::Err(
                    $crate::__private::outside_class(other, #name, &[#($crate::DType::#members),*]),
                ),
            }
        };)
    });
    let types = rows.iter().map(|Row { variant, ty, .. }| quote!(pub type #variant = #ty;));
    quote! {
        #[doc(hidden)]
        #[macro_export]
        macro_rules! __match_dtype { #(#arms)* }
        pub use __match_dtype as match_dtype;

        /// Each dtype under the name of its `DType`.
        #[allow(missing_docs)]
        pub mod types { #(#types)* }
    }
}

fn conversions(rows: &[Row]) -> TokenStream {
    let pairs = || rows.iter().flat_map(|row| row.methods.iter().map(move |method| (method, row)));
    let methods = pairs().map(|(method, Row { ty, methods, .. })| {
        let doc = format!("Casts to {}, by the rules of [`cast`](Self::cast).", methods[0]);
        quote! {
            #[doc = #doc]
            #[track_caller]
            pub fn #method(&self) -> crate::Tensor<#ty> { self.cast() }
        }
    });
    let ops = pairs().map(|(method, Row { ty, .. })| quote!(pub type #method = crate::formula::CastTo<#ty>;));
    let own =
        rows.iter().filter(|row| row.family == Complex || row.family >= Float8 && row.bytes < 4).map(|row| &row.ty);
    quote! {
        /// Writes the conversion methods. They belong to a later layer than the table.
        macro_rules! conversions {
            () => {
                impl<T: Element> crate::Tensor<T> { #(#methods)* }

                /// The conversion methods, as the body of an op calls them.
                #[allow(non_camel_case_types, missing_docs)]
                pub mod conversions { #(#ops)* }
            };
        }
        pub(crate) use conversions;

        /// Calls a macro with some tokens and then the dtypes that are not Rust's own numbers.
        macro_rules! with_own_types {
            ($call:ident!($($first:tt)*)) => { $call!($($first)* #(#own),*); };
        }
        pub(crate) use with_own_types;
    }
}

fn promotions(rows: &[Row]) -> TokenStream {
    let pairs = rows.iter().flat_map(|a| rows.iter().map(move |b| (a, b)));
    let impls = pairs.filter_map(|(a, b)| {
        let (to, a, b) = (&promote(rows, a, b)?.ty, &a.ty, &b.ty);
        Some(quote!(#[diagnostic::do_not_recommend] impl Promote<#b> for #a { type Output = #to; }))
    });
    impls.collect()
}
