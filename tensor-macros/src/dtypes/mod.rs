//! `define_dtypes!`: one row per dtype.

mod emit;
mod promote;

use proc_macro2::TokenStream;
use syn::parse::{Parse, ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::{Attribute, Expr, Ident, LitInt, LitStr, Token, Type, bracketed};

pub fn expand(input: TokenStream) -> syn::Result<TokenStream> {
    let rows: Vec<Row> = Punctuated::<Row, Token![;]>::parse_terminated.parse2(input)?.into_iter().collect();
    Ok(emit::table(&rows))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Family {
    Bool,
    Unsigned,
    Signed,
    Float8,
    Float,
    Complex,
}

/// `Variant: type, Family, bytes, [methods], ["spellings"]` , `codes = ..` and, where they apply,
/// `compute = type`, `part = type` and `precision = ..`.
struct Row {
    docs: Vec<Attribute>,
    variant: Ident,
    ty: Type,
    family: Family,
    bytes: usize,
    /// The conversion methods. The first is also the dtype's name.
    methods: Vec<Ident>,
    spellings: Vec<LitStr>,
    compute: Type,
    part: Type,
    /// Expressions for the fields of `Facts` with these names.
    codes: Option<Expr>,
    precision: Option<Expr>,
}

impl Parse for Row {
    fn parse(input: ParseStream) -> syn::Result<Row> {
        let docs = input.call(Attribute::parse_outer)?;
        let variant = input.parse()?;
        input.parse::<Token![:]>()?;
        let ty: Type = input.parse()?;
        let family: Ident = after_comma(input)?;
        let family = match family.to_string().as_str() {
            "Bool" => Family::Bool,
            "Unsigned" => Family::Unsigned,
            "Signed" => Family::Signed,
            "Float8" => Family::Float8,
            "Float" => Family::Float,
            "Complex" => Family::Complex,
            _ => {
                return Err(syn::Error::new(
                    family.span(),
                    "expected Bool, Unsigned, Signed, Float8, Float or Complex",
                ));
            }
        };
        let bytes = after_comma::<LitInt>(input)?.base10_parse()?;
        let (methods, spellings) = (list(input)?, list(input)?);
        let mut row = Row {
            docs,
            variant,
            family,
            bytes,
            methods,
            spellings,
            compute: ty.clone(),
            part: ty.clone(),
            ty,
            codes: None,
            precision: None,
        };
        while input.peek(Token![,]) {
            let key: Ident = after_comma(input)?;
            input.parse::<Token![=]>()?;
            match key.to_string().as_str() {
                "compute" => row.compute = input.parse()?,
                "part" => row.part = input.parse()?,
                "codes" => row.codes = Some(input.parse()?),
                "precision" => row.precision = Some(input.parse()?),
                _ => return Err(syn::Error::new(key.span(), "expected `codes`, `compute`, `part` or `precision`")),
            }
        }
        if row.methods.is_empty() {
            return Err(syn::Error::new(row.variant.span(), "a dtype needs a conversion method, which names it"));
        }
        if row.codes.is_none() || row.precision.is_some() != matches!(family, Family::Float8 | Family::Float) {
            return Err(syn::Error::new(row.variant.span(), "a dtype needs `codes`, and a float a `precision` too"));
        }
        Ok(row)
    }
}

fn after_comma<T: Parse>(input: ParseStream) -> syn::Result<T> {
    input.parse::<Token![,]>()?;
    input.parse()
}

fn list<T: Parse>(input: ParseStream) -> syn::Result<Vec<T>> {
    input.parse::<Token![,]>()?;
    let items;
    bracketed!(items in input);
    Ok(Punctuated::<T, Token![,]>::parse_terminated(&items)?.into_iter().collect())
}
