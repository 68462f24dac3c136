//! Flattens a body into statements. Loops are unrolled, both arms of an `if` run, and a select joins them.

mod calls;
mod facts;
mod flow;
mod loops;
mod names;
mod parts;
mod rows;

use super::Errors;
use super::ir::{Callee, Formula, Lowered, MAX_INPUTS, Statement, Variable};
use super::parse::{Op, Port, Sibling};
use facts::{Facts, Precision, Row, Untyped};
use names::{Access, Binding, Bound};
use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::spanned::Spanned;
use syn::{Block, Expr, Ident, Lit, Member, UnOp, parse_quote};

pub fn op(op: &Op, siblings: &[Sibling], errors: &mut Errors) -> Lowered {
    let (block, before) = (op.body.as_ref().filter(|_| !op.flags.primitive), errors.0.len());
    let body = block.map(|block| {
        let mut lowering = Lowering::new(op, siblings, false, errors);
        lowering.formula.results = lowering.body(block);
        lowering.formula
    });
    let body_is_sound = errors.0.len() == before;
    let parts = op.inputs.iter().flat_map(|input| (0..input.port.width()).map(move |part| (input, part)));
    let stated = parts.map(|(input, part)| {
        let formula = &op.stated.iter().find(|stated| stated.input == input.name)?.formula;
        // A mistake is reported for the first part alone.
        let mut repeated = Errors::default();
        let mut lowering = Lowering::new(op, siblings, true, if part == 0 { errors } else { &mut repeated });
        if let Some(block) = block.filter(|block| names::lets(block).any(|name| mentions(quote!(#formula), &name))) {
            body_is_sound.then(|| lowering.with_lets(block))?;
        }
        lowering.in_gradient = true;
        lowering.formula.results = vec![lowering.stated(formula, &input.port)[part]];
        Some(lowering.formula)
    });
    Lowered { body, stated: stated.collect() }
}

fn mentions(tokens: TokenStream, name: &Ident) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == *name,
        TokenTree::Group(group) => mentions(group.stream(), name),
        _ => false,
    })
}

struct Lowering<'a> {
    op: &'a Op,
    siblings: &'a [Sibling],
    /// Whether a stated gradient's own formula is being lowered.
    in_gradient: bool,
    formula: Formula,
    /// Of each value.
    facts: Vec<Facts>,
    /// Innermost last. The inputs come first.
    names: Vec<Binding>,
    /// The arm that is being lowered, and how many there have been.
    scope: usize,
    scopes: usize,
    /// The turns of loops so far.
    turns: usize,
    errors: &'a mut Errors,
}

impl<'a> Lowering<'a> {
    fn new(op: &'a Op, siblings: &'a [Sibling], gradient: bool, errors: &'a mut Errors) -> Self {
        let formula = Formula::default();
        let mut this = Lowering {
            op,
            siblings,
            in_gradient: false,
            formula,
            facts: vec![],
            names: vec![],
            scope: 0,
            scopes: 0,
            turns: 0,
            errors,
        };
        let bit = |i: usize| 1u128.checked_shl(i as u32).unwrap_or(0);
        let given = |port: &Port, precision| Facts { precision, row: port.row.into(), untyped: None };
        for (i, input) in op.inputs.iter().enumerate() {
            let precision = if i == 0 || input.written { Precision::Stored } else { Precision::Operand };
            let part = |_| this.fresh(input.name.span(), bit(this.facts.len()), given(&input.port, precision));
            let values = parts::bracketed((0..input.port.width()).map(part).collect(), [&input.port]);
            let access = if input.written { Access::Reference } else { input.mutable.into() };
            this.names.push(Binding { name: input.name.clone(), bound: Bound::Values(values), access });
        }
        for name in ["out", "grad"].into_iter().filter(|_| gradient) {
            let source = |i| if name == "out" { bit(MAX_INPUTS + i) } else { 0 };
            let value = |(i, port)| this.fresh(Span::call_site(), source(i), given(port, Precision::Stored));
            let values = op.flat_results().into_iter().enumerate().map(value).collect();
            let bound = Bound::Values(parts::bracketed(values, &op.results));
            this.names.push(Binding { name: Ident::new(name, Span::call_site()), bound, access: Access::Fixed });
        }
        this
    }

    /// The op's results. The `let`s of the block stay in scope.
    fn body(&mut self, block: &Block) -> Vec<Variable> {
        let (op, span) = (self.op, block.brace_token.span.join());
        // A caller may give one value for a row.
        for (i, input) in op.inputs.iter().enumerate().filter(|(_, input)| input.port.row) {
            let given = self.read(i, input.name.span());
            self.names[i].bound = Bound::Values(given.into_iter().map(|part| self.spread(part)).collect());
        }
        let ports = &op.results[..op.returned()];
        let returned = self.statements(block, ports.iter().map(Port::width).sum());
        let mut results = self.for_ports(returned, ports, span);
        for i in (0..op.inputs.len()).filter(|&i| op.inputs[i].written) {
            let Bound::Values(last) = &self.names[i].bound else { unreachable!("an input has a dtype") };
            results.extend(last);
        }
        for (result, port) in results.iter_mut().zip(op.flat_results()) {
            if port.row {
                *result = self.spread(*result);
            } else {
                self.expect_row(*result, false, "this is a row, where the signature has one value; reduce it, as with `.sum()`, or write `[T]` there");
            }
        }
        results
    }

    /// Brings the body's `let`s into scope, behind the names that a gradient has anyway.
    fn with_lets(&mut self, block: &Block) {
        let own = self.names.clone();
        self.names.truncate(self.op.inputs.len());
        for (value, port) in self.body(block).into_iter().zip(self.op.flat_results()) {
            self.formula.statements.push(Statement::Ascribe { value, ty: port.ty.clone() });
        }
        self.names.retain(|binding| !names::is_constant(&binding.name));
        self.names.extend(own);
    }

    fn fresh(&mut self, span: Span, sources: u128, facts: Facts) -> Variable {
        self.formula.sources.push(sources);
        self.facts.push(facts);
        Variable { id: self.facts.len() - 1, span, parts: 0 }
    }

    /// Stands in for a value after a mistake, so that lowering can go on.
    fn stand_in(&mut self, span: Span) -> Variable {
        self.fresh(span, 0, Facts { precision: Precision::Computed, row: Row::Faulty, untyped: None })
    }

    fn refuse(&mut self, tokens: impl ToTokens, message: &str, count: usize) -> Vec<Variable> {
        self.errors.on(tokens, message);
        vec![self.stand_in(Span::call_site()); count]
    }

    fn exactly(&mut self, values: Vec<Variable>, count: usize, span: Span) -> Vec<Variable> {
        if values.len() == count {
            return values;
        }
        let fix = if count == 1 && parts::are_parts(&values) { "; name each, as in `let [a, b] = x`" } else { "" };
        self.mismatch(&values, count, span, (&parts::counted(count), fix))
    }

    /// Reports that `values` are not the `count` that were expected, in these words and with this fix.
    fn mismatch(&mut self, values: &[Variable], count: usize, span: Span, words: (&str, &str)) -> Vec<Variable> {
        let span = values.first().map_or(span, |first| first.span);
        if !values.iter().any(|value| self.facts[value.id].row == Row::Faulty) {
            self.errors.at(span, format!("expected {} here, found {}{}", words.0, parts::described(values), words.1));
        }
        vec![self.stand_in(span); count]
    }

    fn value(&mut self, expr: &Expr) -> Variable {
        let values = self.values(expr, 1);
        Variable { parts: 0, ..self.exactly(values, 1, expr.span())[0] }
    }

    /// `count` says how many results a call has, which only its use can tell.
    fn values(&mut self, expr: &Expr, count: usize) -> Vec<Variable> {
        if let Some(value) = self.counted(expr).filter(|_| !matches!(expr, Expr::Lit(_)) && self.counts(expr)) {
            return vec![self.integer(value, expr.span(), true)];
        }
        match expr {
            Expr::Paren(inner) => self.values(&inner.expr, count),
            Expr::Group(inner) => self.values(&inner.expr, count),
            Expr::Block(inner) if inner.label.is_none() => self.block(&inner.block, count),
            Expr::Tuple(tuple) => tuple.elems.iter().flat_map(|item| self.item(item)).collect(),
            Expr::Array(array) => self.array(array),
            Expr::Repeat(repeat) => self.copies(repeat),
            Expr::Lit(literal) => self.literal(&literal.lit, false),
            Expr::Path(path) => self.path(path, count),
            Expr::Field(field) => self.field(field),
            Expr::Index(index) => vec![self.index(index)],
            Expr::Unary(unary) => match (&unary.op, &*unary.expr) {
                (UnOp::Neg(_), Expr::Lit(literal)) => self.literal(&literal.lit, true),
                (UnOp::Neg(op), operand) => self.unary("neg", op.span, operand),
                (UnOp::Not(op), operand) => self.unary("bitwise_not", op.span, operand),
                (_, operand) if self.reference(operand).is_some() => self.values(operand, count),
                _ => self.refuse(unary.op, "values in an op are plain numbers; remove the `*`", 1),
            },
            Expr::Binary(binary) => self.binary(binary),
            Expr::Assign(assign) => self.assignment(assign),
            Expr::If(branch) => self.branch(branch, count),
            Expr::ForLoop(repeat) => self.repeat(repeat),
            Expr::MethodCall(call) => vec![self.method(call)],
            Expr::Call(call) => self.function(call, count),
            Expr::Reference(_) => self.refuse(expr, "values in an op are plain numbers; remove the `&`", count),
            Expr::Cast(cast) => {
                self.refuse(cast.as_token, "`as` rounds and wraps by other rules; write `.cast::<T>()`", count)
            }
            Expr::Return(_) => self.refuse(expr, "an op has no `return`; give each `if` an `else`", count),
            Expr::While(_) | Expr::Loop(_) | Expr::Break(_) | Expr::Continue(_) => {
                self.refuse(expr, "a loop in an op has a fixed count of turns, as in `for i in 0..8`", count)
            }
            Expr::Match(choice) => self.refuse(choice.match_token, "an op has no `match`; use `if` and `else`", count),
            _ => self.refuse(expr, ALLOWED, count),
        }
    }

    /// `counts` if it stands for a loop's counter.
    fn integer(&mut self, value: i128, span: Span, counts: bool) -> Variable {
        let to = self.number(span, Untyped { counts, float: false });
        self.formula.statements.push(Statement::Integer { to, value });
        to
    }

    fn constant(&mut self, value: TokenStream, span: Span) -> Variable {
        let to = self.number(span, Untyped { counts: false, float: true });
        self.formula.statements.push(Statement::Constant { to, value });
        to
    }

    fn number(&mut self, span: Span, untyped: Untyped) -> Variable {
        self.fresh(span, 0, Facts { precision: Precision::Number, row: Row::No, untyped: Some(untyped) })
    }

    fn literal(&mut self, literal: &Lit, negative: bool) -> Vec<Variable> {
        let (span, minus) = (literal.span(), negative.then(|| quote!(-)));
        let (value, suffix) = match literal {
            Lit::Int(int) if !int.suffix().starts_with('f') => {
                let Ok(value) = int.base10_parse::<i128>() else {
                    return self.refuse(int, "this integer is too large for any dtype; write it as a float", 1);
                };
                (self.integer(if negative { -value } else { value }, span, false), int.suffix())
            }
            Lit::Int(_) | Lit::Float(_) => (self.constant(quote!(#minus #literal), span), literal.suffix()),
            Lit::Bool(_) => (self.constant(quote!(#minus #literal), span), "bool"),
            _ => return self.refuse(literal, "a literal in an op is a number or a bool", 1),
        };
        if !suffix.is_empty() {
            let ty = Ident::new(suffix, span);
            self.ascribe(value, parse_quote!(::core::primitive::#ty));
        }
        vec![value]
    }

    fn ascribe(&mut self, value: Variable, ty: syn::Type) {
        self.facts[value.id].untyped = None;
        self.formula.statements.push(Statement::Ascribe { value, ty });
    }

    fn field(&mut self, field: &syn::ExprField) -> Vec<Variable> {
        let values = self.values(&field.base, 1);
        let items = parts::items(&values);
        match &field.member {
            Member::Unnamed(index) if items.len() > 1 && (index.index as usize) < items.len() => {
                items[index.index as usize].to_vec()
            }
            member if parts::are_parts(&values) => {
                self.refuse(member, "parts have no fields; name each, as in `let [a, b] = x`", 1)
            }
            member => self.refuse(member, "no such field; bind an op's results with `let (a, b) = ..`", 1),
        }
    }

    /// Each result has these facts.
    fn call(&mut self, callee: Callee, args: Vec<Variable>, facts: Vec<Facts>, span: Span) -> Vec<Variable> {
        let sources = args.iter().fold(0, |mask, arg| mask | self.formula.sources[arg.id]);
        let to: Vec<_> = facts.into_iter().map(|facts| self.fresh(span, sources, facts)).collect();
        self.formula.statements.push(Statement::Call { to: to.clone(), callee, args, scope: self.scope, span });
        to
    }
}

const ALLOWED: &str = "an op's body has `let`, arithmetic, comparisons, `if`/`else`, literals, casts and calls of \
                       other ops; no gradient can be derived through anything else";
