//! Reads definitions into [`Op`]s, keeping every span.

use super::{Errors, Home};
use proc_macro2::TokenStream;
use syn::parse::{ParseStream, Parser};
use syn::{
    Attribute, Block, Expr, FnArg, GenericParam, Ident, Meta, Pat, Path, ReturnType, Signature, Token, Type,
    TypeParamBound, Visibility, WherePredicate,
};

/// A definition as written.
pub struct Item {
    attrs: Vec<Attribute>,
    vis: Visibility,
    sig: Signature,
    body: Option<Block>,
}

pub struct Op {
    pub home: Home,
    /// Docs and the like, for the function that users call.
    pub attrs: Vec<Attribute>,
    pub cfgs: Vec<Attribute>,
    pub vis: Visibility,
    pub sig: Signature,
    pub generics: Vec<Generic>,
    pub inputs: Vec<Input>,
    pub results: Vec<Type>,
    pub body: Option<Block>,
    pub stated: Vec<Stated>,
    /// `#[grad(where T: Class, ..)]`: the narrower class that the stated gradients are written for.
    pub gradient_class: Option<Ident>,
    pub flags: Flags,
}

pub struct Generic {
    pub name: Ident,
    pub classes: Vec<Path>,
}

pub struct Input {
    pub name: Ident,
    pub ty: Type,
}

pub struct Stated {
    pub input: Ident,
    pub formula: Expr,
}

/// The attributes that only built-in ops take.
#[derive(Default)]
pub struct Flags {
    /// The body is plain Rust on one element of each input, with the `Mode` as `mode`.
    pub primitive: bool,
    /// The primitive is one instruction on two floats.
    pub basic: bool,
    /// A `const` method that each kernel passes through, and that may replace a loop.
    pub tuned: Option<Ident>,
    /// The primitive refuses some values.
    pub partial: bool,
    /// The primitive is the identity on all but complex numbers.
    pub complex_only: bool,
    /// A plain number is rounded to the tensor's dtype first.
    pub compares: bool,
}

pub fn items(input: TokenStream, errors: &mut Errors) -> Vec<Item> {
    let mut items = Vec::new();
    let parser = |input: ParseStream| {
        while !input.is_empty() {
            let (attrs, vis) = (input.call(Attribute::parse_outer)?, input.parse()?);
            let sig = input.parse().map_err(|error| {
                let hint = "an op is written `fn name<T: Float>(x: T) -> T { .. }`";
                syn::Error::new(error.span(), format!("{error}; {hint}"))
            })?;
            let body = if input.parse::<Option<Token![;]>>()?.is_some() { None } else { Some(input.parse()?) };
            items.push(Item { attrs, vis, sig, body });
        }
        Ok(())
    };
    errors.0.extend(parser.parse2(input).err());
    items
}

/// `None` if not even a signature can be made of the item.
pub fn op(Item { attrs, vis, sig, body }: Item, home: Home, errors: &mut Errors) -> Option<Op> {
    let (generics, inputs, results) = (generics(&sig, errors), inputs(&sig, errors), results(&sig, errors));
    let mut op = Op {
        home,
        attrs: Vec::new(),
        cfgs: Vec::new(),
        vis,
        sig,
        generics: generics?,
        inputs: inputs?,
        results: results?,
        body,
        stated: Vec::new(),
        gradient_class: None,
        flags: Flags::default(),
    };
    for attr in attrs {
        let name = attr.path().get_ident().map(Ident::to_string).unwrap_or_default();
        match (name.as_str(), home) {
            ("grad", _) => errors.0.extend(gradients(&attr, &mut op).err()),
            ("cfg", _) => op.cfgs.push(attr),
            ("primitive", Home::Builtin) => op.flags.primitive = true,
            ("tuned", Home::Builtin) => op.flags.tuned = Some(attr.parse_args().expect("`tuned` names a method")),
            ("basic", Home::Builtin) => op.flags.basic = true,
            ("partial", Home::Builtin) => op.flags.partial = true,
            ("complex_only", Home::Builtin) => op.flags.complex_only = true,
            ("compares", Home::Builtin) => op.flags.compares = true,
            _ => op.attrs.push(attr),
        }
    }
    Some(op)
}

fn gradients(attr: &Attribute, op: &mut Op) -> syn::Result<()> {
    const FORM: &str = "state gradients as `#[grad(input = formula, ..)]`";
    if !matches!(&attr.meta, Meta::List(list) if !list.tokens.is_empty()) {
        return Err(syn::Error::new_spanned(attr, FORM));
    }
    attr.parse_args_with(|input: ParseStream| {
        if op.home == Home::Builtin && input.parse::<Option<Token![where]>>()?.is_some() {
            let _: (Ident, Token![:]) = (input.parse()?, input.parse()?);
            op.gradient_class = Some(input.parse()?);
            input.parse::<Token![,]>()?;
        }
        while !input.is_empty() {
            if !(input.peek(Ident) && input.peek2(Token![=])) {
                return Err(input.error(FORM));
            }
            let (name, _, formula) = (input.parse()?, input.parse::<Token![=]>()?, input.parse()?);
            op.stated.push(Stated { input: name, formula });
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        Ok(())
    })
}

fn generics(sig: &Signature, errors: &mut Errors) -> Option<Vec<Generic>> {
    fn classes<'a>(bounds: impl IntoIterator<Item = &'a TypeParamBound>) -> Vec<Path> {
        let path = |bound: &_| if let TypeParamBound::Trait(bound) = bound { Some(bound.path.clone()) } else { None };
        bounds.into_iter().filter_map(path).collect()
    }
    let before = errors.0.len();
    let mut generics = Vec::new();
    for param in &sig.generics.params {
        match param {
            GenericParam::Type(ty) => generics.push(Generic { name: ty.ident.clone(), classes: classes(&ty.bounds) }),
            _ => errors.on(param, "an op is generic over dtypes only, as in `T: Float`; pass a number as an input"),
        }
    }
    for predicate in sig.generics.where_clause.iter().flat_map(|clause| &clause.predicates) {
        if let WherePredicate::Type(bound) = predicate
            && let Type::Path(ty) = &bound.bounded_ty
            && let Some(generic) = generics.iter_mut().find(|generic| ty.path.is_ident(&generic.name))
        {
            generic.classes.extend(classes(&bound.bounds));
        } else {
            errors.on(predicate, "a `where` clause may only give a dtype parameter its class, as in `T: Float`");
        }
    }
    for Generic { name, .. } in generics.iter().filter(|generic| generic.classes.is_empty()) {
        errors.on(name, format!("`{name}` needs a dtype class, as in `{name}: Float`"));
    }
    (errors.0.len() == before).then_some(generics)
}

fn inputs(sig: &Signature, errors: &mut Errors) -> Option<Vec<Input>> {
    if sig.inputs.is_empty() {
        errors.on(&sig.ident, format!("`{}` needs an input, which gives its result a shape", sig.ident));
        return None;
    }
    let mut names = Vec::new();
    let input = |arg: &FnArg| {
        if let FnArg::Typed(arg) = arg
            && let Pat::Ident(pat) = &*arg.pat
            && pat.by_ref.is_none()
            && pat.subpat.is_none()
        {
            if names.contains(&pat.ident) {
                errors.on(&pat.ident, format!("`{}` has two inputs named `{}`; rename one", sig.ident, pat.ident));
                return None;
            }
            names.push(pat.ident.clone());
            return Some(Input { name: pat.ident.clone(), ty: dtype(&arg.ty, errors)? });
        }
        errors.on(arg, "an input is a name and a dtype, as in `x: T`");
        None
    };
    sig.inputs.iter().map(input).collect::<Vec<_>>().into_iter().collect()
}

fn results(sig: &Signature, errors: &mut Errors) -> Option<Vec<Type>> {
    let types: Vec<&Type> = match &sig.output {
        ReturnType::Default => Vec::new(),
        ReturnType::Type(_, ty) => match &**ty {
            Type::Tuple(tuple) => tuple.elems.iter().collect(),
            ty => vec![ty],
        },
    };
    if types.is_empty() {
        errors.on(&sig.ident, format!("`{}` needs a result, as in `-> T` or `-> (T, T)`", sig.ident));
        return None;
    }
    types.into_iter().map(|ty| dtype(ty, errors)).collect::<Vec<_>>().into_iter().collect()
}

fn dtype(ty: &Type, errors: &mut Errors) -> Option<Type> {
    match ty {
        Type::Group(group) => dtype(&group.elem, errors),
        Type::Paren(paren) => dtype(&paren.elem, errors),
        Type::Path(path) if path.path.segments.last().is_some_and(|last| last.ident != "Tensor") => Some(ty.clone()),
        _ => {
            errors.on(ty, "an op is written for one element: put a dtype here, such as `T` or `i8`");
            None
        }
    }
}
