//! What an operator gets: its node's inputs and attributes.

use super::graph::{Attribute, Block, Node, Value};
use super::interpreter::{Frame, Mode};
use super::stored::dtype_of;
use crate::backend::Device;
use crate::dtype::{DType, Element};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::layout::{self, axis_index};
use crate::tensor::Raw;
use smallvec::SmallVec;
use std::any::Any;
use std::sync::Arc;

pub struct Call<'a, 'b> {
    pub frame: &'a mut Frame<'b>,
    pub node: &'a Node,
    inputs: SmallVec<[Option<Value>; 3]>,
    /// The CPU, unless an input is elsewhere. So arithmetic on shapes stays on the host.
    pub device: Device,
}

/// The elements of a tensor, for the host. Under a trace, one that depends on the inputs is an error.
pub fn values<T: Element>(x: &Raw) -> Result<Vec<T>> {
    if x.trace.is_some() {
        return Err(untraceable());
    }
    x.array.host()?.into_cast(T::DTYPE)?.into_vec()
}

/// The runner answers this by running the node eagerly. A user sees it only in a trace of their own.
fn untraceable() -> Error {
    Error::new(ErrorKind::Trace, "it can't be part of a trace, since it draws numbers or its shape depends on values")
}

pub fn size(value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| Error::new(ErrorKind::Shape, format!("{value} is no size")))
}

pub fn sizes(values: &[i64]) -> Result<Vec<usize>> {
    values.iter().map(|&value| size(value)).collect()
}

/// The sizes of a tensor that must have `N` axes.
pub fn dims<const N: usize>(x: &Raw) -> Result<[usize; N]> {
    let wrong = |_| Error::new(ErrorKind::Shape, format!("it needs {N} axes, but an input has shape {:?}", x.shape()));
    x.shape().try_into().map_err(wrong)
}

/// An axis of `x`, counted from the front.
pub fn axis_of(x: &Raw, axis: i64) -> Result<usize> {
    axis_index("axis", axis.into(), x.shape())
}

fn missing(what: std::fmt::Arguments) -> Error {
    Error::new(ErrorKind::Format, format!("it lacks {what}"))
}

macro_rules! attributes {
    ($($name:ident -> $type:ty, $variant:ident($value:ident) => $read:expr;)*) => {$(
        pub fn $name(&self, name: &str) -> Result<Option<$type>> {
            match self.node.attributes.iter().find(|(own, _)| *own == name) {
                Some((_, Attribute::$variant($value))) => Ok(Some($read)),
                Some(_) => bail!(Format, "its attribute {name} has the wrong type"),
                None => Ok(None),
            }
        }
    )*};
}

impl<'a, 'b> Call<'a, 'b> {
    pub fn new(frame: &'a mut Frame<'b>, node: &'a Node, inputs: SmallVec<[Option<Value>; 3]>) -> Call<'a, 'b> {
        let is_elsewhere = |input: &Value| matches!(input, Value::Tensor(raw) if raw.device() != Device::Cpu);
        let device = if inputs.iter().flatten().any(is_elsewhere) { frame.session.device } else { Device::Cpu };
        Call { frame, node, inputs, device }
    }

    pub fn count(&self) -> usize {
        self.inputs.len()
    }

    pub fn has(&self, at: usize) -> bool {
        self.inputs.get(at).is_some_and(Option::is_some)
    }

    /// Whether anything uses this output.
    pub fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(Option::is_some)
    }

    /// Takes an input out of the call.
    pub fn value(&mut self, at: usize) -> Result<Value> {
        self.inputs.get_mut(at).and_then(Option::take).ok_or_else(|| missing(format_args!("input {at}")))
    }

    /// An input, on whichever device it is.
    pub fn peek(&self, at: usize) -> Result<&Raw> {
        match self.inputs.get(at) {
            Some(Some(Value::Tensor(raw))) => Ok(raw),
            Some(Some(_)) => bail!(Format, "input {at} is not a tensor"),
            _ => Err(missing(format_args!("input {at}"))),
        }
    }

    /// An input, on the call's device unless it is a number.
    pub fn input(&self, at: usize) -> Result<Raw> {
        let raw = self.peek(at)?.clone();
        if raw.rank() == 0 { Ok(raw) } else { raw.to(self.device) }
    }

    /// Like [`input`](Self::input), for its last use: an op may then reuse its buffer.
    pub fn take(&mut self, at: usize) -> Result<Raw> {
        let raw = self.input(at)?;
        self.inputs[at] = None;
        Ok(raw)
    }

    pub fn optional(&self, at: usize) -> Result<Option<Raw>> {
        self.has(at).then(|| self.input(at)).transpose()
    }

    pub fn all(&self) -> Result<Vec<Raw>> {
        (0..self.count()).map(|at| self.peek(at)?.clone().to(self.device)).collect()
    }

    pub fn list<T: Element>(&self, at: usize) -> Result<Vec<T>> {
        values(self.peek(at)?)
    }

    pub fn optional_list<T: Element>(&self, at: usize) -> Result<Option<Vec<T>>> {
        self.has(at).then(|| self.list(at)).transpose()
    }

    pub fn number<T: Element>(&self, at: usize) -> Result<T> {
        match self.peek(at)? {
            raw if raw.array.numel() == 1 => Ok(values(raw)?[0]),
            raw => bail!(Shape, "input {at} must be one number, but has shape {:?}", raw.shape()),
        }
    }

    pub fn number_or<T: Element>(&self, at: usize, default: T) -> Result<T> {
        if self.has(at) { self.number(at) } else { Ok(default) }
    }

    /// The value of an input, if it is one number that costs nothing to read and has no gradient.
    pub fn known<T: Element>(&self, at: usize) -> Option<T> {
        self.peek(at).ok().filter(|raw| raw.is_known() && raw.origin.is_none()).and_then(|_| self.number(at).ok())
    }

    /// A list that older opsets have as an attribute, and newer ones as an input.
    pub fn ints_or_input(&self, name: &str, at: usize) -> Result<Option<Vec<i64>>> {
        self.ints(name)?.map_or_else(|| self.optional_list(at), |ints| Ok(Some(ints.into())))
    }

    /// An input that is a shape.
    pub fn shape(&self, at: usize) -> Result<Vec<usize>> {
        let shape = sizes(&self.list(at)?)?;
        layout::count(&shape).map(|_| shape)
    }

    /// For an operator that must run anew each time, and that no trace can keep.
    pub fn eagerly(&self) -> Result<()> {
        if self.frame.mode == Mode::Eager { Ok(()) } else { Err(untraceable()) }
    }

    /// For an operator whose result has a shape that depends on the values of its inputs.
    pub fn untraced(&self) -> Result<()> {
        let is_traced = |input: &Value| matches!(input, Value::Tensor(raw) if raw.trace.is_some());
        if self.inputs.iter().flatten().any(is_traced) { Err(untraceable()) } else { Ok(()) }
    }

    /// What `make` gives, which is kept for later runs if these inputs, all that it reads, are constant.
    pub fn once<T: Any + Send + Sync>(&self, inputs: &[usize], make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let session = self.frame.session;
        let mut slots = inputs.iter().filter_map(|&at| *self.node.inputs.get(at)?);
        let place = session.prepared.get(self.node.index).filter(|_| slots.all(|slot| session.is_constant(slot)));
        if let Some(kept) = place.and_then(|place| place.get()?.clone().downcast().ok()) {
            return Ok(kept);
        }
        let made = Arc::new(make()?);
        place.inspect(|place| _ = place.set(made.clone()));
        Ok(made)
    }

    attributes! {
        optional_int -> i64, Int(value) => *value;
        optional_float -> f64, Float(value) => f64::from(*value);
        optional_text -> &'a str, Text(value) => value;
        ints -> &'a [i64], Ints(values) => values;
        floats -> &'a [f32], Floats(values) => values;
        texts -> &'a [String], Texts(values) => values;
        tensor -> Raw, Tensor(array) => array.clone().into();
        optional_graph -> &'a Block, Graph(block) => block;
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.int(name, 0)? != 0)
    }

    /// An attribute that counts something, and must be positive. Without a default it must be there.
    pub fn positive(&self, name: &str, default: impl Into<Option<i64>>) -> Result<usize> {
        match self.optional_int(name)?.or(default.into()) {
            Some(value @ 1..=0x7fff_ffff) => size(value),
            Some(value) => bail!(Value, "its attribute {name} must be positive and below 2^31, but is {value}"),
            None => Err(missing(format_args!("the attribute {name}"))),
        }
    }

    /// The default is an f32, as the attribute would be.
    pub fn float(&self, name: &str, default: f32) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default.into()))
    }

    pub fn text(&self, name: &str, default: &'a str) -> Result<&'a str> {
        Ok(self.optional_text(name)?.unwrap_or(default))
    }

    pub fn graph(&self, name: &str) -> Result<&'a Block> {
        self.optional_graph(name)?.ok_or_else(|| missing(format_args!("the attribute {name}")))
    }

    pub fn dtype(&self, name: &str, default: impl Into<Option<DType>>) -> Result<DType> {
        match self.optional_int(name)?.filter(|&code| code != 0) {
            Some(code) => dtype_of(code).map_err(|name| Error::new(ErrorKind::DType, format!("unknown dtype {name}"))),
            None => default.into().ok_or_else(|| missing(format_args!("the attribute {name}"))),
        }
    }

    /// The attribute `axis`, as an axis of `x`.
    pub fn axis(&self, x: &Raw, default: i64) -> Result<usize> {
        axis_of(x, self.int("axis", default)?)
    }
}
