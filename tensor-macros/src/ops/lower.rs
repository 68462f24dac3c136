//! Flattens a body into statements. Both arms of an `if` run, and a select joins them.

use super::ir::{Callee, Formula, Lowered, MAX_INPUTS, Statement, Variable};
use super::parse::Op;
use super::{Errors, listed};
use proc_macro2::Span;
use quote::{ToTokens, quote, quote_spanned};
use std::collections::HashMap;
use syn::spanned::Spanned;
use syn::{
    BinOp, Block, Expr, ExprCall, ExprIf, ExprMethodCall, GenericArgument, Ident, Lit, Local, Member, Pat,
    PathArguments, Stmt, Type, UnOp, parse_quote,
};

pub fn op(op: &Op, errors: &mut Errors) -> Lowered {
    let body = op.body.as_ref().filter(|_| !op.flags.primitive).map(|block| {
        let mut lowering = Lowering::new(op, false, errors);
        let results = lowering.block(block, op.results.len());
        lowering.finish(results, op.results.len(), block.brace_token.span.join())
    });
    let stated = op.inputs.iter().map(|input| {
        let formula = &op.stated.iter().find(|stated| stated.input == input.name)?.formula;
        let mut lowering = Lowering::new(op, true, errors);
        let results = lowering.values(formula, 1);
        Some(lowering.finish(results, 1, formula.span()))
    });
    Lowered { body, stated: stated.collect() }
}

/// An arm of an `if` that is being lowered.
struct Arm {
    scope: usize,
    condition: Variable,
    /// Values below this one come from outside the arm.
    first: usize,
    gated: HashMap<usize, usize>,
}

/// How a value of a half type is held, which matters where it is compared.
#[derive(Clone, Copy, PartialEq)]
enum Precision {
    /// Rounded to its dtype.
    Stored,
    /// An input that is a tensor, and so stored, or a plain number.
    Operand,
    /// A plain number.
    Number,
    /// Computed in f32.
    Computed,
}

struct Lowering<'a> {
    formula: Formula,
    names: Vec<(Ident, Vec<Variable>)>,
    arms: Vec<Arm>,
    scopes: usize,
    precisions: Vec<Precision>,
    errors: &'a mut Errors,
}

impl<'a> Lowering<'a> {
    fn new(op: &Op, gradient: bool, errors: &'a mut Errors) -> Self {
        let formula = Formula::default();
        let mut this = Lowering { formula, names: vec![], arms: vec![], scopes: 0, precisions: vec![], errors };
        let bit = |i: usize| 1u128.checked_shl(i as u32).unwrap_or(0);
        for (i, input) in op.inputs.iter().enumerate() {
            let value =
                this.fresh(input.name.span(), bit(i), if i == 0 { Precision::Stored } else { Precision::Operand });
            this.names.push((input.name.clone(), vec![value]));
        }
        for name in ["out", "grad"].into_iter().filter(|_| gradient) {
            let source = |i| if name == "out" { bit(MAX_INPUTS + i) } else { 0 };
            let values =
                (0..op.results.len()).map(|i| this.fresh(Span::call_site(), source(i), Precision::Stored)).collect();
            this.names.push((Ident::new(name, Span::call_site()), values));
        }
        this
    }

    fn finish(mut self, results: Vec<Variable>, count: usize, span: Span) -> Formula {
        self.formula.results = self.exactly(results, count, span);
        self.formula
    }

    fn fresh(&mut self, span: Span, sources: u128, precision: Precision) -> Variable {
        self.formula.sources.push(sources);
        self.precisions.push(precision);
        Variable { id: self.precisions.len() - 1, span }
    }

    /// Reports a mistake, and stands in for the values that were wanted so that lowering can go on.
    fn refuse(&mut self, tokens: impl ToTokens, message: &str, count: usize) -> Vec<Variable> {
        self.errors.on(tokens, message);
        vec![Variable { id: 0, span: Span::call_site() }; count]
    }

    fn exactly(&mut self, mut values: Vec<Variable>, count: usize, span: Span) -> Vec<Variable> {
        if values.len() != count {
            let words = |n| if n == 1 { "one value".to_owned() } else { format!("a tuple of {n} values") };
            let span = values.first().map_or(span, |first| first.span);
            self.errors.at(span, format!("expected {} here, found {}", words(count), words(values.len())));
            values.resize(count, Variable { id: 0, span });
        }
        values
    }

    fn value(&mut self, expr: &Expr) -> Variable {
        let values = self.values(expr, 1);
        self.exactly(values, 1, expr.span())[0]
    }

    /// `count` says how many results a call has, which only its use can tell.
    fn values(&mut self, expr: &Expr, count: usize) -> Vec<Variable> {
        match expr {
            Expr::Paren(inner) => self.values(&inner.expr, count),
            Expr::Group(inner) => self.values(&inner.expr, count),
            Expr::Block(inner) if inner.label.is_none() => self.block(&inner.block, count),
            Expr::Tuple(tuple) => tuple.elems.iter().map(|item| self.value(item)).collect(),
            Expr::Lit(literal) => self.literal(&literal.lit, false),
            Expr::Path(path) => self.path(path, count),
            Expr::Field(field) => self.field(field),
            Expr::Unary(unary) => match (&unary.op, &*unary.expr) {
                (UnOp::Neg(_), Expr::Lit(literal)) => self.literal(&literal.lit, true),
                (UnOp::Neg(op), operand) => self.unary("neg", op.span, operand),
                (UnOp::Not(op), operand) => self.unary("bitwise_not", op.span, operand),
                _ => self.refuse(unary.op, "values in an op are plain numbers; remove the `*`", 1),
            },
            Expr::Binary(binary) => self.binary(binary),
            Expr::If(branch) => self.branch(branch, count),
            Expr::MethodCall(call) => self.method(call),
            Expr::Call(call) => self.function(call, count),
            Expr::Reference(_) => self.refuse(expr, "values in an op are plain numbers; remove the `&`", count),
            Expr::Cast(cast) => {
                self.refuse(cast.as_token, "`as` rounds and wraps by other rules; write `.cast::<T>()`", count)
            }
            Expr::Assign(assign) => self.refuse(assign.eq_token, NO_ASSIGNMENT, count),
            Expr::Return(_) => self.refuse(expr, "an op has no `return`; give each `if` an `else`", count),
            Expr::ForLoop(_) | Expr::While(_) | Expr::Loop(_) => {
                self.refuse(expr, "an op can't loop; write the steps out, or loop over calls of the op", count)
            }
            Expr::Match(choice) => self.refuse(choice.match_token, "an op has no `match`; use `if` and `else`", count),
            _ => self.refuse(expr, ALLOWED, count),
        }
    }

    fn block(&mut self, block: &Block, count: usize) -> Vec<Variable> {
        let (outer, before) = (self.names.len(), self.errors.0.len());
        let mut results = None;
        for (i, statement) in block.stmts.iter().enumerate() {
            match statement {
                Stmt::Local(local) => self.local(local),
                Stmt::Expr(expr, None) if i + 1 == block.stmts.len() => results = Some(self.values(expr, count)),
                Stmt::Expr(expr, _) => {
                    let before = self.errors.0.len();
                    self.values(expr, count);
                    if self.errors.0.len() == before {
                        self.errors.on(statement, "this value is not used; bind it with `let`, or remove the `;`");
                    }
                }
                _ => self.errors.on(statement, ALLOWED),
            }
        }
        self.names.truncate(outer);
        results.unwrap_or_else(|| {
            let span = block.brace_token.span.join();
            if self.errors.0.len() == before {
                self.errors.at(span, "this block needs a value as its last expression");
            }
            vec![Variable { id: 0, span }; count]
        })
    }

    fn local(&mut self, local: &Local) {
        let Some(init) = local.init.as_ref().filter(|init| init.diverge.is_none()) else {
            return self.errors.on(local, "write `let name = value;`");
        };
        let pattern = if let Pat::Type(typed) = &local.pat { &typed.pat } else { &local.pat };
        let count = if let Pat::Tuple(tuple) = pattern { tuple.elems.len() } else { 1 };
        let values = self.values(&init.expr, count);
        self.bind(&local.pat, values);
    }

    fn bind(&mut self, pattern: &Pat, values: Vec<Variable>) {
        match pattern {
            Pat::Wild(_) => {}
            Pat::Ident(name) if name.by_ref.is_none() && name.subpat.is_none() => {
                self.names.push((name.ident.clone(), values));
            }
            Pat::Type(typed) => {
                let types: Vec<&Type> =
                    if let Type::Tuple(tuple) = &*typed.ty { tuple.elems.iter().collect() } else { vec![&typed.ty] };
                let values = self.exactly(values, types.len(), pattern.span());
                let ascriptions =
                    values.iter().zip(types).map(|(&value, ty)| Statement::Ascribe { value, ty: ty.clone() });
                self.formula.statements.extend(ascriptions);
                self.bind(&typed.pat, values);
            }
            Pat::Tuple(tuple) => {
                let values = self.exactly(values, tuple.elems.len(), pattern.span());
                tuple.elems.iter().zip(values).for_each(|(pattern, value)| self.bind(pattern, vec![value]));
            }
            _ => self.errors.on(pattern, "`let` binds a name, `_`, or a tuple of those"),
        }
    }

    fn literal(&mut self, literal: &Lit, negative: bool) -> Vec<Variable> {
        let (span, minus) = (literal.span(), negative.then(|| quote!(-)));
        let to = self.fresh(span, 0, Precision::Number);
        let (statement, suffix) = match literal {
            Lit::Int(int) if !int.suffix().starts_with('f') => {
                let Ok(value) = int.base10_parse::<i128>() else {
                    return self.refuse(int, "this integer is too large for any dtype; write it as a float", 1);
                };
                (Statement::Integer { to, value: if negative { -value } else { value } }, int.suffix())
            }
            Lit::Int(_) | Lit::Float(_) => {
                (Statement::Constant { to, value: quote!(#minus #literal) }, literal.suffix())
            }
            Lit::Bool(_) => (Statement::Constant { to, value: quote!(#minus #literal) }, "bool"),
            _ => return self.refuse(literal, "a literal in an op is a number or a bool", 1),
        };
        self.formula.statements.push(statement);
        if !suffix.is_empty() {
            let ty = Ident::new(suffix, span);
            self.formula.statements.push(Statement::Ascribe { value: to, ty: parse_quote!(::core::primitive::#ty) });
        }
        vec![to]
    }

    fn path(&mut self, path: &syn::ExprPath, count: usize) -> Vec<Variable> {
        let span = path.span();
        if let Some(name) = path.path.get_ident() {
            if let Some((_, values)) = self.names.iter().rev().find(|(known, _)| known == name) {
                return values.clone().into_iter().map(|value| self.enter(Variable { span, ..value })).collect();
            }
            if !name.to_string().starts_with(char::is_uppercase) {
                let mut known: Vec<String> = Vec::new();
                for name in self.names.iter().map(|(name, _)| name.to_string()) {
                    known.extend((!known.contains(&name)).then_some(name));
                }
                let known = listed(known);
                return self.refuse(name, &format!("`{name}` is not defined here; use {known}, or a `const`"), count);
            }
        }
        let to = self.fresh(span, 0, Precision::Number);
        self.formula.statements.push(Statement::Constant { to, value: quote_spanned!(span=> const { #path }) });
        vec![to]
    }

    fn field(&mut self, field: &syn::ExprField) -> Vec<Variable> {
        let values = self.values(&field.base, 1);
        match &field.member {
            Member::Unnamed(index) if values.len() > 1 && (index.index as usize) < values.len() => {
                vec![values[index.index as usize]]
            }
            member => self.refuse(member, "no such field; bind an op's results with `let (a, b) = ..`", 1),
        }
    }

    /// Passes an outer value through a gate for each arm that it enters. The gate's gradient is a
    /// select, so a NaN from the arm that was not taken never gets out.
    fn enter(&mut self, mut value: Variable) -> Variable {
        for depth in 0..self.arms.len() {
            let Arm { condition, first, ref gated, .. } = self.arms[depth];
            let outside =
                value.id < first || self.arms[..depth].iter().any(|arm| arm.gated.values().any(|&id| id == value.id));
            if let Some(&id) = gated.get(&value.id) {
                value.id = id;
            } else if outside {
                let gate = self.call(Callee::Gate, vec![condition, value], 1, value.span)[0];
                self.precisions[gate.id] = self.precisions[value.id];
                self.arms[depth].gated.insert(value.id, gate.id);
                value = gate;
            }
        }
        value
    }

    fn branch(&mut self, branch: &ExprIf, count: usize) -> Vec<Variable> {
        let span = branch.if_token.span;
        let taken = self.value(&branch.cond);
        self.formula.statements.push(Statement::Ascribe { value: taken, ty: parse_quote!(::core::primitive::bool) });
        let then = self.arm(taken, |this| this.block(&branch.then_branch, count));
        let Some((_, otherwise)) = &branch.else_branch else {
            return self.refuse(branch.if_token, "this `if` needs an `else`: every element needs a value", count);
        };
        let skipped = self.builtin("bitwise_not", span, vec![taken]);
        let otherwise = self.arm(skipped, |this| this.values(otherwise, then.len()));
        let otherwise = self.exactly(otherwise, then.len(), span);
        then.into_iter().zip(otherwise).map(|(a, b)| self.builtin("if_else", span, vec![taken, a, b])).collect()
    }

    fn arm<R>(&mut self, condition: Variable, lower: impl FnOnce(&mut Self) -> R) -> R {
        self.scopes += 1;
        self.formula.statements.push(Statement::Branch { id: self.scopes, parent: self.scope(), condition });
        self.arms.push(Arm { scope: self.scopes, condition, first: self.precisions.len(), gated: HashMap::new() });
        let lowered = lower(self);
        self.arms.pop();
        lowered
    }

    fn scope(&self) -> usize {
        self.arms.last().map_or(0, |arm| arm.scope)
    }

    fn unary(&mut self, name: &str, span: Span, operand: &Expr) -> Vec<Variable> {
        let operand = self.value(operand);
        vec![self.builtin(name, span, vec![operand])]
    }

    fn binary(&mut self, binary: &syn::ExprBinary) -> Vec<Variable> {
        let name = match binary.op {
            BinOp::Add(_) => "add",
            BinOp::Sub(_) => "sub",
            BinOp::Mul(_) => "mul",
            BinOp::Div(_) => "div",
            BinOp::Rem(_) => "remainder",
            BinOp::And(_) | BinOp::BitAnd(_) => "bitwise_and",
            BinOp::Or(_) | BinOp::BitOr(_) => "bitwise_or",
            BinOp::BitXor(_) => "bitwise_xor",
            BinOp::Shl(_) => "shift_left",
            BinOp::Shr(_) => "shift_right",
            BinOp::Eq(_) => "eq",
            BinOp::Ne(_) => "ne",
            BinOp::Lt(_) => "lt",
            BinOp::Le(_) => "le",
            BinOp::Gt(_) => "gt",
            BinOp::Ge(_) => "ge",
            _ => return self.refuse(binary.op, NO_ASSIGNMENT, 1),
        };
        let (span, left) = (binary.op.span(), self.value(&binary.left));
        // `&&` and `||` guard their right side, as they do in Rust: `b != 0 && a % b == 0` can't fail.
        let guard = match binary.op {
            BinOp::And(_) => Some(left),
            BinOp::Or(_) => Some(self.builtin("bitwise_not", span, vec![left])),
            _ => None,
        };
        let right = match guard {
            Some(guard) => self.arm(guard, |this| this.value(&binary.right)),
            None => self.value(&binary.right),
        };
        vec![self.builtin(name, span, vec![left, right])]
    }

    fn method(&mut self, call: &ExprMethodCall) -> Vec<Variable> {
        let args: Vec<_> = [&*call.receiver].into_iter().chain(&call.args).map(|arg| self.value(arg)).collect();
        let (span, types) = (call.method.span(), dtypes(call.turbofish.as_ref()));
        if call.method == "cast" {
            let to = types.into_iter().next().unwrap_or_else(|| parse_quote!(_));
            return self.call(Callee::Cast(to), args, 1, span);
        }
        if let Some((_, ours)) = RUST_NAMES.iter().find(|(rust, _)| call.method == rust) {
            return self.refuse(&call.method, &format!("in an op, write `{ours}`: the names are PyTorch's"), 1);
        }
        if let Some(turbofish) = &call.turbofish {
            return self.refuse(turbofish, "only `cast` takes a dtype here; remove this", 1);
        }
        vec![self.builtin(&call.method.to_string(), span, args)]
    }

    fn function(&mut self, call: &ExprCall, count: usize) -> Vec<Variable> {
        let mut func = &*call.func;
        while let Expr::Group(group) = func {
            func = &group.expr;
        }
        let Expr::Path(syn::ExprPath { qself: None, path, .. }) = func else {
            return self.refuse(func, "an op can call only other ops, by name", count);
        };
        let (mut path, span) = (path.clone(), path.span());
        let types = match path.segments.last_mut().map(|last| std::mem::take(&mut last.arguments)) {
            Some(PathArguments::AngleBracketed(turbofish)) => dtypes(Some(&turbofish)),
            _ => Vec::new(),
        };
        let args = call.args.iter().map(|arg| self.value(arg)).collect();
        self.call(Callee::User(path, types), args, count, span)
    }

    fn builtin(&mut self, name: &str, span: Span, mut args: Vec<Variable>) -> Variable {
        // A number is rounded only beside what is rounded too: `x * x > 1e5` must work for f16.
        let is_computed = |arg: &Variable| self.precisions[arg.id] == Precision::Computed;
        if ["eq", "ne", "lt", "le", "gt", "ge"].contains(&name) && !args.iter().any(is_computed) {
            for arg in &mut args {
                if self.precisions[arg.id] != Precision::Stored {
                    let to = self.fresh(arg.span, self.formula.sources[arg.id], Precision::Stored);
                    self.formula.statements.push(Statement::Rounded { to, from: std::mem::replace(arg, to) });
                }
            }
        }
        self.call(Callee::Builtin(Ident::new(name.trim_start_matches("r#"), span)), args, 1, span)[0]
    }

    fn call(&mut self, callee: Callee, args: Vec<Variable>, count: usize, span: Span) -> Vec<Variable> {
        let sources = args.iter().fold(0, |mask, arg| mask | self.formula.sources[arg.id]);
        let precision = if matches!(callee, Callee::Cast(_)) { Precision::Stored } else { Precision::Computed };
        let to: Vec<_> = (0..count).map(|_| self.fresh(span, sources, precision)).collect();
        self.formula.statements.push(Statement::Call { to: to.clone(), callee, args, scope: self.scope(), span });
        to
    }
}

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
const ALLOWED: &str = "an op's body has `let`, arithmetic, comparisons, `if`/`else`, literals, casts and calls of \
                       other ops; no gradient can be derived through anything else";
const NO_ASSIGNMENT: &str = "an op can't assign; bind a new value, as in `let x = x + 1;`";

fn dtypes(turbofish: Option<&syn::AngleBracketedGenericArguments>) -> Vec<Type> {
    let dtype = |arg: &_| if let GenericArgument::Type(ty) = arg { Some(ty.clone()) } else { None };
    turbofish.iter().flat_map(|list| &list.args).filter_map(dtype).collect()
}
