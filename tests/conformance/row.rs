//! A row of the table: an op as an untyped function for each dtype of its class.

use crate::compare::Tolerance;
use crate::fixture::Case;
use crate::values::Host;
use std::fmt::Debug;
use std::str::FromStr;
use tensor_core::prelude::*;

pub type Function = fn(&Call) -> Vec<AnyTensor>;

pub struct Row {
    /// The op, or `op/variant` for another way to call it. A function's name starts with its module's, as in `nn.`.
    pub name: &'static str,
    pub tolerance: Tolerance,
    /// `None` outside the op's class.
    pub function: fn(DType) -> Option<Function>,
}

impl Row {
    pub fn op(&self) -> &'static str {
        self.name.split_once('/').map_or(self.name, |(op, _)| op)
    }

    /// Calls the op with the dtype and settings of `case`.
    pub fn run(&self, case: &Case, inputs: &[AnyTensor]) -> Vec<AnyTensor> {
        let function = (self.function)(case.dtype).expect("the case's dtype is of the row's class");
        function(&Call { inputs, settings: &case.settings })
    }
}

/// The arguments of an op.
pub struct Call<'a> {
    inputs: &'a [AnyTensor],
    settings: &'a str,
}

impl Call<'_> {
    pub fn input<T: Element>(&self, index: usize) -> Tensor<T> {
        self.inputs[index].downcast().unwrap()
    }

    pub fn inputs<T: Element>(&self) -> Vec<Tensor<T>> {
        (0..self.inputs.len()).map(|index| self.input(index)).collect()
    }

    fn find(&self, key: &str) -> Option<&str> {
        self.settings.split(' ').find_map(|setting| setting.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn text(&self, key: &str) -> &str {
        self.find(key).unwrap_or_else(|| panic!("the case has no setting `{key}`"))
    }

    pub fn get<V: FromStr<Err: Debug>>(&self, key: &str) -> V {
        self.text(key).parse().unwrap()
    }

    pub fn int(&self, key: &str) -> i64 {
        self.get(key)
    }

    pub fn list(&self, key: &str) -> Vec<i64> {
        self.text(key).split_terminator(',').map(|item| item.parse().unwrap()).collect()
    }

    pub fn numbers(&self, key: &str) -> Vec<f64> {
        self.text(key).split_terminator(',').map(|item| item.parse().unwrap()).collect()
    }

    pub fn flag(&self, key: &str) -> bool {
        self.int(key) != 0
    }

    /// Which of `names` a setting is.
    pub fn choice(&self, key: &str, names: &[&str]) -> usize {
        names.iter().position(|name| *name == self.text(key)).expect("the setting is one of the names")
    }

    /// A plain number that can stand beside a `Tensor<T>`.
    pub fn number<T: Host>(&self, key: &str) -> T::Plain {
        T::plain(self.text(key))
    }
}

/// What an op returns.
pub trait Outputs {
    fn untyped(self) -> Vec<AnyTensor>;
}

impl Outputs for AnyTensor {
    fn untyped(self) -> Vec<AnyTensor> {
        vec![self]
    }
}

impl<T: Element> Outputs for Tensor<T> {
    fn untyped(self) -> Vec<AnyTensor> {
        AnyTensor::from(self).untyped()
    }
}

impl<T: Element, U: Element> Outputs for (Tensor<T>, Tensor<U>) {
    fn untyped(self) -> Vec<AnyTensor> {
        vec![self.0.into(), self.1.into()]
    }
}

impl Outputs for Vec<AnyTensor> {
    fn untyped(self) -> Vec<AnyTensor> {
        self
    }
}

impl<T: Element> Outputs for Vec<Tensor<T>> {
    fn untyped(self) -> Vec<AnyTensor> {
        self.into_iter().map(AnyTensor::from).collect()
    }
}

/// Makes `pub static ROWS` from lines of `name: Class, tolerance, |inputs; call| body;`.
///
/// An input is a `&Tensor<T>`, unless it is written `mask: bool`. `call` gives the settings, and may be left out.
/// A `where [..]` after the class adds bounds on `T`.
macro_rules! rows {
    ($($name:literal: $class:ident $(where [$($bounds:tt)*])?, $tolerance:expr,
        |$($input:ident $(: $dtype:ty)?),* $(; $call:ident)?| $body:expr;)*) => {
        pub static ROWS: &[$crate::row::Row] = &[$({
            use $crate::values::{Host, typed};

            fn run<T: $class + Host>(call: &$crate::row::Call) -> Vec<AnyTensor> $(where $($bounds)*)? {
                rows!(@inputs call, 0, $($input $(: $dtype)?,)*);
                $(let $call = call;)?
                $crate::row::Outputs::untyped($body)
            }

            $crate::row::Row {
                name: $name,
                tolerance: $tolerance,
                function: |dtype| typed!(dtype, U: $class => Some(run::<U>), else None),
            }
        }),*];
    };
    (@inputs $call:ident, $index:expr,) => {};
    (@inputs $call:ident, $index:expr, $input:ident, $($rest:tt)*) => {
        rows!(@inputs $call, $index, $input: T, $($rest)*);
    };
    (@inputs $call:ident, $index:expr, $input:ident: $dtype:ty, $($rest:tt)*) => {
        let $input = &$call.input::<$dtype>($index);
        rows!(@inputs $call, 1 + $index, $($rest)*);
    };
}
pub(crate) use rows;
