//! `#[derive(Module)]`: reads the fields, checks their names, and writes the two visits.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Attribute, Data, DeriveInput, Error, Fields, GenericArgument, Generics, Ident, LitStr, Member, Token, Type};

/// A struct, or one variant of an enum.
struct Variant<'a> {
    path: TokenStream,
    /// Those that are not skipped.
    fields: Vec<Field<'a>>,
}

struct Field<'a> {
    member: Member,
    ty: &'a Type,
    /// Its part of a key, which may be empty.
    key: LitStr,
}

pub fn expand(input: TokenStream) -> TokenStream {
    let input: DeriveInput = match syn::parse2(input) {
        Ok(input) => input,
        Err(error) => return error.into_compile_error(),
    };
    let mut errors = Vec::new();
    let mut variants = parse(&input, &mut errors);
    variants.iter().for_each(|variant| keys_differ(variant, &mut errors));
    // A faulty type still gets an impl, so that its users add no errors of their own.
    if !errors.is_empty() {
        variants.clear();
    }
    let mut out = emit(&input, &variants);
    out.extend(errors.into_iter().map(Error::into_compile_error));
    out
}

fn parse<'a>(input: &'a DeriveInput, errors: &mut Vec<Error>) -> Vec<Variant<'a>> {
    only_on_fields(&input.attrs, errors);
    match &input.data {
        Data::Struct(data) => vec![Variant { path: quote!(Self), fields: fields(&data.fields, false, errors) }],
        Data::Enum(data) => {
            let variant = |syn::Variant { attrs, ident, fields: all, .. }: &'a _| {
                only_on_fields(attrs, errors);
                Variant { path: quote!(Self::#ident), fields: fields(all, all.len() == 1, errors) }
            };
            data.variants.iter().map(variant).collect()
        }
        Data::Union(data) => {
            errors.push(Error::new_spanned(data.union_token, "a union can't be a module; use a struct or an enum"));
            Vec::new()
        }
    }
}

fn ours(attrs: &[Attribute]) -> impl Iterator<Item = &Attribute> {
    attrs.iter().filter(|attr| attr.path().is_ident("module"))
}

fn only_on_fields(attrs: &[Attribute], errors: &mut Vec<Error>) {
    errors.extend(ours(attrs).map(|attr| Error::new_spanned(attr, "`#[module(..)]` goes on a field")));
}

/// An unnamed field that `wraps` adds nothing to the keys.
fn fields<'a>(all: &'a Fields, wraps: bool, errors: &mut Vec<Error>) -> Vec<Field<'a>> {
    let mut kept = Vec::new();
    for (field, member) in all.iter().zip(all.members()) {
        let mut options = Options::default();
        errors.extend(ours(&field.attrs).filter_map(|attr| attr.parse_nested_meta(|meta| options.read(&meta)).err()));
        let key = match (options.skip, options.rename, &member) {
            (true, rename, _) => {
                let message = "a skipped field has no key to rename; remove `skip` or `rename`";
                errors.extend(rename.map(|name| Error::new_spanned(name, message)));
                continue;
            }
            (_, Some(name), _) => name,
            (_, _, Member::Named(name)) => LitStr::new(&name.unraw().to_string(), name.span()),
            (_, _, Member::Unnamed(_)) if wraps => LitStr::new("", field.span()),
            (_, _, Member::Unnamed(position)) => LitStr::new(&position.index.to_string(), field.span()),
        };
        kept.push(Field { member, ty: &field.ty, key });
    }
    kept
}

#[derive(Default)]
struct Options {
    skip: bool,
    rename: Option<LitStr>,
}

impl Options {
    fn read(&mut self, meta: &syn::meta::ParseNestedMeta) -> syn::Result<()> {
        let name = meta.path.to_token_stream().to_string();
        let repeated = match name.as_str() {
            "skip" if meta.input.is_empty() || meta.input.peek(Token![,]) => std::mem::replace(&mut self.skip, true),
            "skip" => return Err(Error::new_spanned(&meta.path, "`skip` takes no value")),
            "rename" => {
                let key = meta.value().and_then(|value| value.parse());
                let hint = "`rename` takes a string, as in `rename = \"ln_1\"`";
                self.rename.replace(key.map_err(|_| Error::new_spanned(&meta.path, hint))?).is_some()
            }
            _ => return Err(meta.error(format!("`{name}` is not an option of a field; they are `skip` and `rename`"))),
        };
        if repeated { Err(Error::new_spanned(&meta.path, format!("`{name}` is given twice"))) } else { Ok(()) }
    }
}

fn keys_differ(variant: &Variant, errors: &mut Vec<Error>) {
    for (i, field) in variant.fields.iter().enumerate() {
        let key = field.key.value();
        if let Some(first) = variant.fields[..i].iter().find(|other| !key.is_empty() && other.key.value() == key) {
            let first = first.member.to_token_stream();
            errors.push(Error::new(
                field.key.span(),
                format!("field `{first}` has the key `{key}` too; rename one of them"),
            ));
        }
    }
}

/// Whether `ty` is the parameter, or a standard container of it. As in `Linear<T>`, anything else may take a dtype.
fn holds(ty: &Type, parameter: &Ident) -> bool {
    match ty {
        Type::Array(array) => holds(&array.elem, parameter),
        Type::Group(group) => holds(&group.elem, parameter),
        Type::Tuple(tuple) => tuple.elems.iter().any(|ty| holds(ty, parameter)),
        Type::Path(path) if path.path.is_ident(parameter) => true,
        Type::Path(path) => path.path.segments.last().is_some_and(|last| {
            let syn::PathArguments::AngleBracketed(arguments) = &last.arguments else { return false };
            ["Vec", "Box", "Option", "BTreeMap"].iter().any(|container| last.ident == container)
                && matches!(arguments.args.last(), Some(GenericArgument::Type(ty)) if holds(ty, parameter))
        }),
        _ => false,
    }
}

fn with_bounds(generics: &Generics, variants: &[Variant]) -> Generics {
    let mut bounded = generics.clone();
    for name in generics.type_params().map(|parameter| &parameter.ident) {
        if variants.iter().flat_map(|variant| &variant.fields).any(|field| holds(field.ty, name)) {
            bounded.make_where_clause().predicates.push(syn::parse_quote!(#name: ::tensor_core::__private::Module));
        }
    }
    bounded
}

fn emit(input: &DeriveInput, variants: &[Variant]) -> TokenStream {
    let (name, generics) = (&input.ident, with_bounds(&input.generics, variants));
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let visitor = Ident::new("__visitor", Span::mixed_site());
    let body = |method: &str| {
        let arms = variants.iter().map(|Variant { path, fields }| {
            let members = fields.iter().map(|field| &field.member);
            // Placed on the field's type, where the compiler then reports one that is no module.
            let binding = |(i, field): (usize, &Field)| Ident::new(&format!("__field{i}"), Span::mixed_site().located_at(field.ty.span()));
            let bindings: Vec<_> = fields.iter().enumerate().map(binding).collect();
            let calls = fields.iter().zip(&bindings).map(|(Field { ty, key, .. }, binding)| {
                let method = Ident::new(method, ty.span());
                quote_spanned!(ty.span()=> <#ty as ::tensor_core::__private::Field<_>>::#method(#binding, #key, #visitor);)
            });
            quote!(#path { #(#members: #bindings,)* .. } => { #(#calls)* })
        });
        if variants.is_empty() { quote!() } else { quote!(match self { #(#arms)* }) }
    };
    let (visit, visit_mut) = (body("visit_field"), body("visit_field_mut"));
    quote! {
        #[automatically_derived]
        impl #parameters ::tensor_core::__private::Module for #name #arguments #bounds {
            fn visit(&self, #visitor: &mut ::tensor_core::__private::Visitor) {
                #visit
            }

            fn visit_mut<'__module>(&'__module mut self, #visitor: &mut ::tensor_core::__private::VisitorMut<'__module>) {
                #visit_mut
            }
        }
    }
}
