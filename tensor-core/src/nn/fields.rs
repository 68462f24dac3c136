//! What a module may hold.

use super::{Module, Visitor, VisitorMut};
use crate::dtype::{DType, Quantization};
use crate::ops::Quantized;
use crate::tensor::{AnyTensor, Tensor};
use std::collections::BTreeMap;
use std::fmt::Display;

/// A field that [`Module::train`] and [`Module::eval`] set. By default it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Training(bool);

impl Training {
    /// Whether the module is being trained.
    #[doc(alias = "is_training")]
    pub fn get(self) -> bool {
        self.0
    }
}

impl Default for Training {
    fn default() -> Training {
        Training(true)
    }
}

impl Module for Training {
    fn visit(&self, _: &mut Visitor) {}

    fn visit_mut<'a>(&'a mut self, visitor: &mut VisitorMut<'a>) {
        self.0 = visitor.training.unwrap_or(self.0);
    }
}

/// Its one key names the kind and the version of the stored form, as in `weight.Q8_0.v1`, so that a state dict of
/// another kind or version does not load. Version 1 is GGUF's bytes, as `[.., blocks in a row, bytes in a block]`.
impl Module for Quantized {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.field(blocks_key(self), &self.blocks);
    }

    fn visit_mut<'a>(&'a mut self, visitor: &mut VisitorMut<'a>) {
        visitor.field(blocks_key(self), &mut self.blocks);
    }
}

fn blocks_key(weight: &Quantized) -> String {
    format!("{}.v1", weight.quantization())
}

macro_rules! modules {
    ($([$($generics:tt)*] $ty:ty, |$this:ident, $visitor:ident| $visit:expr, $visit_mut:expr;)*) => {$(
        impl<$($generics)*> Module for $ty {
            fn visit(&self, $visitor: &mut Visitor) {
                let $this = self;
                $visit
            }

            fn visit_mut<'a>(&'a mut self, $visitor: &mut VisitorMut<'a>) {
                let $this = self;
                $visit_mut
            }
        }
    )*};
}
modules! {
    [T] Tensor<T>, |this, to| to.tensor(this.raw.clone()), to.tensor(&mut this.raw);
    [] AnyTensor, |this, to| to.tensor(this.raw.clone()), to.tensor(&mut this.raw);
    [] super::Upsample, |_this, _to| (), ();
    [M: Module + ?Sized] Box<M>, |this, to| M::visit(this, to), M::visit_mut(this, to);
    [M: Module + ?Sized] &mut M, |this, to| M::visit(this, to), M::visit_mut(this, to);
    [M: Module] Option<M>, |this, to| this.iter().for_each(|m| m.visit(to)), this.iter_mut().for_each(|m| m.visit_mut(to));
    [M: Module] Vec<M>, |this, to| this[..].visit(to), this[..].visit_mut(to);
    [M: Module, const N: usize] [M; N], |this, to| this[..].visit(to), this[..].visit_mut(to);
    [M: Module] [M], |this, to|
        this.iter().enumerate().for_each(|(i, m)| to.field(i, m)),
        this.iter_mut().enumerate().for_each(|(i, m)| to.field(i, m));
    [K: Display, M: Module] BTreeMap<K, M>, |this, to|
        this.iter().for_each(|(key, m)| to.field(key, m)),
        this.iter_mut().for_each(|(key, m)| to.field(key, m));
}

/// A type that is known to hold no tensor.
pub trait Setting {}

macro_rules! tuples {
    ($(($($name:ident $index:tt),*))*) => {
        modules!($(
            [$($name: Module),*] ($($name,)*), |this, to| { $(to.field($index, &this.$index);)* }, { $(to.field($index, &mut this.$index);)* };
        )*);
        $(impl<$($name: Setting),*> Setting for ($($name,)*) {})*
    };
}
tuples! {
    (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5)
}

macro_rules! settings {
    ($($ty:ty),*) => {$(impl Setting for $ty {})*};
}
settings!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);
crate::dtype::with_own_types!(settings!());
settings!(bool, char, String, &str, DType, Quantization, crate::backend::Device, ());
settings!(super::Activation, super::Reduction, super::CrossEntropyLoss, super::MseLoss, super::BceWithLogitsLoss);
settings!(super::L1Loss, super::SmoothL1Loss, super::KlDivLoss, super::BceLoss, super::NllLoss);
settings!(super::Interpolation, super::Sampler);
impl<T: ?Sized> Setting for std::marker::PhantomData<T> {}
impl<S: Setting> Setting for Option<S> {}
impl<S: Setting> Setting for Vec<S> {}
impl<S: Setting, const N: usize> Setting for [S; N] {}

/// A field of a derived module. The compiler infers `As`, since no type is both a module and a setting.
#[diagnostic::on_unimplemented(
    message = "a field of type `{Self}` can't be part of a module",
    label = "not a tensor, a module or a plain setting",
    note = "if it holds parameters, put `#[derive(Module)]` on your type, and use a `BTreeMap` in place of a `HashMap`",
    note = "if it holds none, put `#[module(skip)]` on the field, which is then neither trained nor saved"
)]
pub trait Field<As> {
    /// Shows the field to `visitor`, unless it is a setting.
    fn visit_field(&self, _name: &str, _visitor: &mut Visitor) {}
    /// Lends the field to `visitor`, unless it is a setting.
    fn visit_field_mut<'a>(&'a mut self, _name: &str, _visitor: &mut VisitorMut<'a>) {}
}

pub enum AsModule {}
pub enum AsSetting {}

#[diagnostic::do_not_recommend]
impl<S: Setting> Field<AsSetting> for S {}

#[diagnostic::do_not_recommend]
impl<M: Module> Field<AsModule> for M {
    fn visit_field(&self, name: &str, visitor: &mut Visitor) {
        visitor.field(name, self);
    }

    fn visit_field_mut<'a>(&'a mut self, name: &str, visitor: &mut VisitorMut<'a>) {
        visitor.field(name, self);
    }
}
