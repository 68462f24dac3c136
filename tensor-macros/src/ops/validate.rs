//! The rules that a definition must meet, one function each.

use super::ir::{Formula, Lowered, MAX_INPUTS, MAX_RESULTS};
use super::parse::Op;
use super::{Errors, listed};
use syn::{Ident, Type};

pub fn op(op: &Op, errors: &mut Errors) {
    let rules = [
        is_a_plain_function,
        fits_the_masks,
        rows_come_from_rows,
        gradients_name_inputs_once,
        inputs_do_not_hide_gradient_names,
        stated_inputs_can_have_gradients,
        every_gradient_is_derivable_or_stated,
    ];
    for rule in rules {
        rule(op, errors);
    }
}

/// Refuses each body that leads back to itself through the ops of this block, and drops it. That breaks the circle.
pub fn no_recursion(ops: &mut [(Op, Option<Lowered>)], errors: &mut Errors) {
    fn callees(lowered: &Option<Lowered>) -> impl Iterator<Item = &Ident> {
        lowered.iter().flat_map(|lowered| &lowered.body).flat_map(Formula::callees).filter_map(syn::Path::get_ident)
    }
    for at in 0..ops.len() {
        let leads_back = |first: &&Ident| {
            let (mut reached, mut done) = (vec![*first], 0);
            while let Some(&name) = reached.get(done) {
                for next in ops.iter().filter(|(op, _)| op.sig.ident == *name).flat_map(|(_, lowered)| callees(lowered))
                {
                    if !reached.contains(&next) {
                        reached.push(next);
                    }
                }
                done += 1;
            }
            reached.contains(&&ops[at].0.sig.ident)
        };
        let call = callees(&ops[at].1).find(leads_back).cloned();
        if let Some(call) = call {
            let name = &ops[at].0.sig.ident;
            errors.on(call, format!("this makes `{name}` call itself, which an op can't; repeat with a `for` loop"));
            ops[at].1 = None;
        }
    }
}

fn is_a_plain_function(Op { sig, .. }: &Op, errors: &mut Errors) {
    if sig.constness.is_some() || sig.asyncness.is_some() || sig.abi.is_some() || sig.unsafety.is_some() {
        errors.on(&sig.ident, "an op is a plain `fn`: remove `const`, `async`, `unsafe` or `extern`");
    }
}

fn fits_the_masks(op: &Op, errors: &mut Errors) {
    if op.flat_inputs().len() > MAX_INPUTS || op.flat_results().len() > MAX_RESULTS {
        let parts = if op.has_parts() { ", and each part counts" } else { "" };
        let message = format!("an op has at most {MAX_INPUTS} inputs and {MAX_RESULTS} results{parts}; split this one");
        errors.on(&op.sig.ident, message);
    }
}

fn rows_come_from_rows(op: &Op, errors: &mut Errors) {
    if let Some(row) = op.results.iter().find(|result| result.row && !op.has_rows()) {
        errors.on(&row.ty, "a result can be a row only if an input is, which gives it a length: write `x: [T]`");
    }
}

fn gradients_name_inputs_once(op: &Op, errors: &mut Errors) {
    for (i, stated) in op.stated.iter().enumerate() {
        let name = &stated.input;
        if !op.inputs.iter().any(|input| input.name == *name) {
            let are = if op.inputs.len() == 1 { "input is" } else { "inputs are" };
            let inputs = listed(op.inputs.iter().map(|input| &input.name));
            errors.on(name, format!("`{name}` is not an input of `{}`; its {are} {inputs}", op.sig.ident));
        } else if op.stated[..i].iter().any(|earlier| earlier.input == *name) {
            errors.on(name, format!("the gradient of `{name}` is stated twice; keep one"));
        }
    }
}

fn inputs_do_not_hide_gradient_names(op: &Op, errors: &mut Errors) {
    for input in op.inputs.iter().filter(|input| input.name == "grad" || input.name == "out") {
        if !op.stated.is_empty() {
            errors.on(&input.name, format!("`#[grad]` has its own `{}`; rename this input", input.name));
        }
    }
}

fn stated_inputs_can_have_gradients(op: &Op, errors: &mut Errors) {
    for stated in &op.stated {
        let name = &stated.input;
        if op.inputs.iter().any(|input| input.name == *name && !may_be_differentiable(op, &input.port.ty)) {
            errors.on(name, format!("`{name}` is an integer or bool, which has no gradient; remove this formula"));
        }
    }
}

fn every_gradient_is_derivable_or_stated(op: &Op, errors: &mut Errors) {
    let name = &op.sig.ident;
    if op.body.is_none() {
        errors.on(name, format!("`{name}` has no body, so neither its value nor its gradient can be derived; give it a formula in braces"));
    }
    if !op.flags.primitive || !op.results.iter().any(|result| may_be_differentiable(op, &result.ty)) {
        return;
    }
    for input in op.inputs.iter().filter(|input| may_be_differentiable(op, &input.port.ty)) {
        if !op.stated.iter().any(|stated| stated.input == input.name) {
            let input = &input.name;
            errors.on(input, format!("a primitive's gradient can't be derived; add `#[grad({input} = ..)]`"));
        }
    }
}

/// False only for what is spelled as an integer or bool: the macro can't see through an alias.
fn may_be_differentiable(op: &Op, ty: &Type) -> bool {
    const EXACT: [&str; 12] =
        ["bool", "u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64", "Integer", "Bitwise", "Mask"];
    let exact = |path: &syn::Path| path.segments.last().is_some_and(|last| EXACT.iter().any(|name| last.ident == name));
    let Type::Path(ty) = ty else { return true };
    match op.generics.iter().find(|generic| ty.path.is_ident(&generic.name)) {
        Some(generic) => !generic.classes.iter().any(exact),
        None => !exact(&ty.path),
    }
}
