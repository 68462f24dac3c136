//! Operators, methods and calls of other ops.

use super::Lowering;
use super::facts::{Facts, Precision, Row, Untyped};
use super::names::inner;
use super::parts::bracketed;
use crate::ops::ir::{Callee, Statement, Variable};
use crate::ops::parse::Port;
use proc_macro2::Span;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{
    BinOp, Expr, ExprBinary, ExprCall, ExprMethodCall, GenericArgument, Ident, PathArguments, Type, parse_quote,
};

/// Methods of Rust's numbers that have another name here.
const RUST_NAMES: [(&str, &str); 10] = [
    ("max", "maximum"),
    ("min", "minimum"),
    ("ln", "log"),
    ("ln_1p", "log1p"),
    ("exp_m1", "expm1"),
    ("powi", "pow"),
    ("powf", "pow"),
    ("recip", "reciprocal"),
    ("signum", "sign"),
    ("is_infinite", "is_inf"),
];

/// Methods that people reach for, and what to write in their place.
const INSTEAD: [(&str, &str); 3] = [
    ("to_bits", "`x.bitcast::<u32>()`, with a dtype of the same size"),
    ("dropout", "`if x.rand_like() < p { 0 } else { x / (1 - p) }`"),
    ("bernoulli", "`p.rand_like() < p`"),
];

const NO_DRAW: &str = "a stated gradient draws no new random numbers; draw in a `let` of the body, and name that here";

/// Whether a method's result has a dtype of its own, as that of `float()` has.
fn converts(method: &str) -> bool {
    let sized = ["int", "uint", "float", "bfloat", "complex"].iter().any(|family| method.starts_with(family));
    sized || ["bool", "byte", "char", "short", "long", "half", "double", "cfloat", "cdouble"].contains(&method)
}

fn dtypes(turbofish: Option<&syn::AngleBracketedGenericArguments>) -> Vec<Type> {
    let dtype = |arg: &_| if let GenericArgument::Type(ty) = arg { Some(ty.clone()) } else { None };
    turbofish.iter().flat_map(|list| &list.args).filter_map(dtype).collect()
}

impl Lowering<'_> {
    pub fn unary(&mut self, name: &str, span: Span, operand: &Expr) -> Vec<Variable> {
        let operand = self.value(operand);
        vec![self.builtin(name, span, vec![operand])]
    }

    pub fn binary(&mut self, binary: &ExprBinary) -> Vec<Variable> {
        let name = match binary.op {
            BinOp::Add(_) | BinOp::AddAssign(_) => "add",
            BinOp::Sub(_) | BinOp::SubAssign(_) => "sub",
            BinOp::Mul(_) | BinOp::MulAssign(_) => "mul",
            BinOp::Div(_) | BinOp::DivAssign(_) => "div",
            BinOp::Rem(_) | BinOp::RemAssign(_) => "remainder",
            BinOp::And(_) | BinOp::BitAnd(_) | BinOp::BitAndAssign(_) => "bitwise_and",
            BinOp::Or(_) | BinOp::BitOr(_) | BinOp::BitOrAssign(_) => "bitwise_or",
            BinOp::BitXor(_) | BinOp::BitXorAssign(_) => "bitwise_xor",
            BinOp::Shl(_) | BinOp::ShlAssign(_) => "shift_left",
            BinOp::Shr(_) | BinOp::ShrAssign(_) => "shift_right",
            BinOp::Eq(_) => "eq",
            BinOp::Ne(_) => "ne",
            BinOp::Lt(_) => "lt",
            BinOp::Le(_) => "le",
            BinOp::Gt(_) => "gt",
            BinOp::Ge(_) => "ge",
            _ => return self.refuse(binary.op, super::ALLOWED, 1),
        };
        let (op, before) = (binary.op, self.errors.0.len());
        let (span, mut left) = (op.span(), self.value(&binary.left));
        // `&&` and `||` guard their right side, as they do in Rust: `b != 0 && a % b == 0` can't fail.
        let right = if matches!(op, BinOp::And(_) | BinOp::Or(_)) {
            left = self.condition(left);
            let guard = if name == "bitwise_or" { self.builtin("bitwise_not", span, vec![left]) } else { left };
            self.arm(guard, |this| this.value(&binary.right))
        } else {
            self.value(&binary.right)
        };
        let result = vec![self.builtin(name, span, vec![left, right])];
        if name.len() == 2 || !quote!(#op).to_string().ends_with('=') {
            return result;
        }
        if self.errors.0.len() == before {
            self.assign(&binary.left, result);
        }
        Vec::new()
    }

    pub fn method(&mut self, call: &ExprMethodCall) -> Variable {
        let (receiver, name, span) = (self.value(&call.receiver), call.method.to_string(), call.method.span());
        let renamed = RUST_NAMES.iter().find(|(rust, _)| name == *rust).map(|(_, ours)| *ours);
        let cast = [("cast", "CastTo"), ("bitcast", "BitcastTo")].into_iter().find(|(method, _)| name == *method);
        if let Some(turbofish) = call.turbofish.as_ref().filter(|_| cast.is_none()) {
            return self.refuse(turbofish, "only `cast` and `bitcast` take a dtype here; remove this", 1)[0];
        }
        if let Some(result) = self.of_row(receiver, call, renamed) {
            return result;
        }
        if let Some(ours) = renamed {
            return self.refuse(&call.method, &format!("in an op, write `{ours}`: the names are PyTorch's"), 1)[0];
        }
        if let Some((_, instead)) = INSTEAD.iter().find(|(theirs, _)| name == *theirs) {
            return self.refuse(&call.method, &format!("an op has no `{name}`; write {instead}"), 1)[0];
        }
        if name == "rand_like" || name == "randn_like" {
            return self.draw(receiver, call);
        }
        let args: Vec<_> = [receiver].into_iter().chain(call.args.iter().map(|arg| self.value(arg))).collect();
        if cast.is_some() || converts(&name) {
            self.settle(&args[..1]);
        }
        if let Some((_, kind)) = cast {
            let to = dtypes(call.turbofish.as_ref()).into_iter().next().unwrap_or_else(|| parse_quote!(_));
            let facts = Facts { precision: Precision::Stored, row: self.any_row(&args), untyped: None };
            return self.call(Callee::Cast(Ident::new(kind, span), to), args, vec![facts], span)[0];
        }
        let by_number = name == "pow" && args.len() == 2 && self.facts[args[1].id].precision == Precision::Number;
        self.builtin(if by_number { "pow_by_number" } else { &name }, span, args)
    }

    fn draw(&mut self, like: Variable, call: &ExprMethodCall) -> Variable {
        if !call.args.is_empty() {
            return self.refuse(&call.args, &format!("`{}` takes no argument; scale its result", call.method), 1)[0];
        }
        if self.in_gradient {
            return self.refuse(&call.method, NO_DRAW, 1)[0];
        }
        // Called for a row, an elementwise op draws for each element, as it does alone.
        let inputs = if self.op.has_rows() { 0 } else { self.op.inputs.len() };
        let beside = (0..inputs).map(|id| Variable { id, ..like }).collect();
        let to = self.fresh(call.method.span(), 0, Facts::computed(self.facts[like.id].row));
        self.formula.statements.push(Statement::Draw { to, like, beside, normal: call.method == "randn_like" });
        to
    }

    pub fn function(&mut self, call: &ExprCall, count: usize) -> Vec<Variable> {
        let Expr::Path(syn::ExprPath { qself: None, path, .. }) = inner(&call.func) else {
            return self.refuse(&call.func, "an op can call only other ops, by name", count);
        };
        let (mut path, span) = (path.clone(), path.span());
        let types = match path.segments.last_mut().map(|last| std::mem::take(&mut last.arguments)) {
            Some(PathArguments::AngleBracketed(turbofish)) => dtypes(Some(&turbofish)),
            _ => Vec::new(),
        };
        if path.segments.len() > 1 && path.segments[path.segments.len() - 2].ident == "Tensor" {
            let message = "an op works on values and rows, not on tensors; to join rows, return `[a, b]` as `[[T]; 2]`, and for random numbers write `x.rand_like()`";
            return self.refuse(&call.func, message, count);
        }
        if call.args.is_empty() {
            let message = "an op calls only other ops, and those take inputs; for a random number write `x.rand_like()` or `x.randn_like()`";
            return self.refuse(&call.func, message, count);
        }
        let (mut args, mut targets, mut written) = (Vec::new(), Vec::<(Expr, usize)>::new(), 0u128);
        for arg in &call.args {
            let target = match inner(arg) {
                Expr::Reference(borrow) if borrow.mutability.is_some() => Some((*borrow.expr).clone()),
                name if count == 0 && self.reference(name).is_some() => Some(parse_quote!(*#name)),
                _ => None,
            };
            let first = args.len();
            args.extend(self.item(target.as_ref().unwrap_or(arg)));
            for i in first..args.len() {
                written |= u128::from(target.is_some()).checked_shl(i as u32).unwrap_or(0);
            }
            targets.extend(target.map(|target| (target, args.len() - first)));
        }
        let signature = quote_spanned!(span=> #path::SIGNATURE);
        let message = "pass `&mut name` for just those inputs that this op writes";
        self.check(quote_spanned!(span=> #signature.written == #written), span, message);
        if self.in_gradient {
            self.check(quote_spanned!(span=> !#signature.draws), span, NO_DRAW);
        }
        let any_row = self.any_row(&args);
        if !self.op.has_rows() {
            let message = "this op takes a row, so its caller must have one, as in `x: [T]`";
            self.check(quote_spanned!(span=> #signature.row_inputs == 0), span, message);
        }
        for (i, arg) in args.iter().enumerate().filter(|_| any_row != Row::No) {
            let (row, message) =
                (self.facts[arg.id].row, "the op takes one value for each row here, and this is a row");
            self.check(quote_spanned!(span=> #signature.takes(#i, #row)), arg.span, message);
        }
        // A value that nothing uses is reported by the caller.
        let returned = if targets.is_empty() { count.max(1) } else { count };
        let ports = self.siblings.iter().find(|(name, _)| path.is_ident(name)).map(|(_, ports)| ports);
        let returned = ports.map_or(returned, |ports| ports.iter().map(Port::width).sum());
        let row = |this: &mut Self, j: usize| match any_row {
            Row::Faulty => Row::Faulty,
            _ if this.op.has_rows() => this.checked_row(quote_spanned!(span=> #signature.gives_row(#j, #any_row))),
            _ => Row::No,
        };
        let facts = (0..returned + written.count_ones() as usize).map(|j| Facts::computed(row(self, j))).collect();
        let mut results = self.call(Callee::User(path, types), args, facts, span);
        let mut new = results.split_off(returned).into_iter();
        for (target, width) in targets {
            self.assign(&target, new.by_ref().take(width).collect());
        }
        bracketed(results, ports.into_iter().flatten())
    }

    /// An elementwise op of the library.
    pub fn builtin(&mut self, name: &str, span: Span, mut args: Vec<Variable>) -> Variable {
        let compares = ["eq", "ne", "lt", "le", "gt", "ge"].contains(&name);
        if compares {
            self.settle(&args);
        }
        // A number is rounded only beside what is rounded too: `x * x > 1e5` must work for f16.
        let is_computed = |arg: &Variable| self.facts[arg.id].precision == Precision::Computed;
        if compares && !args.iter().any(is_computed) {
            for arg in &mut args {
                if self.facts[arg.id].precision != Precision::Stored {
                    let facts = Facts { precision: Precision::Stored, ..self.facts[arg.id] };
                    let to = self.fresh(arg.span, self.formula.sources[arg.id], facts);
                    self.formula.statements.push(Statement::Rounded { to, from: std::mem::replace(arg, to) });
                }
            }
        }
        let exact = ["add", "sub", "mul", "neg", "remainder", "floor_divide", "minimum", "maximum", "if_else"];
        let untyped = self.untyped(&args[usize::from(name == "if_else")..]).filter(|_| !compares);
        let untyped = untyped.map(|of| Untyped { float: of.float || !exact.contains(&name), ..of });
        let facts = Facts { untyped, ..Facts::computed(self.any_row(&args)) };
        self.call(Callee::Builtin(Ident::new(name.trim_start_matches("r#"), span)), args, vec![facts], span)[0]
    }
}
