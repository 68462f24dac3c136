//! Operators, methods and calls of other ops.

use super::Lowering;
use super::facts::{Facts, Precision, Row, Untyped};
use super::names::inner;
use crate::ops::ir::{Callee, Statement, Variable};
use proc_macro2::Span;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{
    BinOp, Expr, ExprBinary, ExprCall, ExprIndex, ExprMethodCall, GenericArgument, Ident, PathArguments, Type,
    parse_quote,
};

/// The methods of a row, with whether each gives a row.
const OF_ROWS: [(&str, bool); 12] = [
    ("sum", false),
    ("mean", false),
    ("max", false),
    ("min", false),
    ("peak", false),
    ("logsumexp", false),
    ("any", false),
    ("all", false),
    ("len", false),
    ("positions", true),
    ("softmax", true),
    ("log_softmax", true),
];
/// Methods of tensors and slices that rows lack.
const ALONG_AXES: [&str; 10] = ["iter", "var", "std", "norm", "prod", "argmax", "argmin", "cumsum", "cumprod", "sort"];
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

    pub fn index(&mut self, index: &ExprIndex) -> Variable {
        if let range @ Expr::Range(_) = inner(&index.index) {
            let message = "a row is used whole; to use a part, write `if x.positions() < end { x } else { 0 }`";
            return self.refuse(range, message, 1)[0];
        }
        if self.counted(&index.index).is_some_and(|at| at < 0) && !self.counts(&index.index) {
            return self.refuse(&index.index, "an index is not negative; count from the end as in `x[x.len() - 1]`", 1)
                [0];
        }
        let (row, at) = (self.value(&index.expr), self.value(&index.index));
        if self.facts[at.id].untyped.is_some() {
            self.ascribe(at, parse_quote!(::core::primitive::i64));
        }
        self.expect_row(row, true, "only a row has an index; declare the input as one, as in `x: [T]`");
        self.expect_row(at, false, "an index is one integer for each row, and this is a row");
        let span = index.bracket_token.span.join();
        self.call(Callee::Builtin(Ident::new("pick", span)), vec![row, at], vec![Facts::computed(Row::No)], span)[0]
    }

    pub fn method(&mut self, call: &ExprMethodCall) -> Variable {
        let (receiver, name, span) = (self.value(&call.receiver), call.method.to_string(), call.method.span());
        let renamed = RUST_NAMES.iter().find(|(rust, _)| name == *rust).map(|(_, ours)| ours);
        let of_rows = OF_ROWS.iter().find(|(known, _)| name == *known);
        let mistake = match (of_rows, renamed, &call.turbofish) {
            (.., Some(turbofish)) if name != "cast" => {
                return self.refuse(turbofish, "only `cast` takes a dtype here; remove this", 1)[0];
            }
            (Some(&(_, gives_row)), ..) if call.args.is_empty() => {
                return self.of_row(receiver, &call.method, gives_row);
            }
            (Some(_), Some(ours), _) if self.op.has_rows() => {
                format!("in an op, `{name}()` reduces a row and takes no axis; of two values, write `{ours}`")
            }
            (_, Some(ours), _) => format!("in an op, write `{ours}`: the names are PyTorch's"),
            (Some(_), ..) => {
                format!(
                    "in an op, `{name}` takes no axis: write `.{name}()` on a row, `x: [T]`, which is the last axis"
                )
            }
            _ if ALONG_AXES.contains(&&*name) => {
                format!(
                    "a row has no `{name}`; it has `sum`, `mean`, `max`, `min`, `peak`, `logsumexp`, `any`, `all`, `softmax`, `log_softmax`, `len` and `positions`"
                )
            }
            _ => String::new(),
        };
        if !mistake.is_empty() {
            return self.refuse(&call.method, &mistake, 1)[0];
        }
        let args: Vec<_> = [receiver].into_iter().chain(call.args.iter().map(|arg| self.value(arg))).collect();
        if name == "cast" || converts(&name) {
            self.settle(&args[..1]);
        }
        if name == "cast" {
            let to = dtypes(call.turbofish.as_ref()).into_iter().next().unwrap_or_else(|| parse_quote!(_));
            let facts = Facts { precision: Precision::Stored, row: self.any_row(&args), untyped: None };
            return self.call(Callee::Cast(to), args, vec![facts], span)[0];
        }
        let by_number = name == "pow" && args.len() == 2 && self.facts[args[1].id].precision == Precision::Number;
        self.builtin(if by_number { "pow_by_number" } else { &name }, span, args)
    }

    fn of_row(&mut self, row: Variable, method: &Ident, gives_row: bool) -> Variable {
        let span = method.span();
        let message =
            format!("`{method}` needs a row, and this is one value; declare an input as a row, as in `x: [T]`");
        if !self.expect_row(Variable { span, ..row }, true, &message) {
            return self.stand_in(span);
        }
        let mut facts = Facts::computed(gives_row.into());
        if method == "len" {
            facts =
                Facts { precision: Precision::Operand, untyped: Some(Untyped { counts: true, float: false }), ..facts };
        } else if method == "max" || method == "min" {
            facts.precision = self.facts[row.id].precision;
        }
        self.call(Callee::Builtin(method.clone()), vec![row], vec![facts], span)[0]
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
        let (mut args, mut targets, mut written) = (Vec::new(), Vec::<Expr>::new(), 0u128);
        for (i, arg) in call.args.iter().enumerate() {
            let target = match inner(arg) {
                Expr::Reference(borrow) if borrow.mutability.is_some() => Some((*borrow.expr).clone()),
                name if count == 0 && self.reference(name).is_some() => Some(parse_quote!(*#name)),
                _ => None,
            };
            args.push(self.value(target.as_ref().unwrap_or(arg)));
            written |= u128::from(target.is_some()).checked_shl(i as u32).unwrap_or(0);
            targets.extend(target);
        }
        let signature = quote_spanned!(span=> #path::SIGNATURE);
        let message = "pass `&mut name` for just those inputs that this op writes";
        self.check(quote_spanned!(span=> #signature.written == #written), span, message);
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
        let row = |this: &mut Self, j: usize| match any_row {
            Row::Faulty => Row::Faulty,
            _ if this.op.has_rows() => this.checked_row(quote_spanned!(span=> #signature.gives_row(#j, #any_row))),
            _ => Row::No,
        };
        let facts = (0..returned + targets.len()).map(|j| Facts::computed(row(self, j))).collect();
        let mut results = self.call(Callee::User(path, types), args, facts, span);
        targets.iter().zip(results.split_off(returned)).for_each(|(target, value)| self.assign(target, vec![value]));
        results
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
