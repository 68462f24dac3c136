//! One parameter's state, and its update.

use super::wide;
use super::wide::make_reusable;
use crate::backend::{Array, Input, Kernel};
use crate::dtype::{Float, Scalar, Table};
use crate::error::Result;
use crate::ops::elementwise::{apply_raw, eq, if_else};
use crate::tensor::Argument::{Borrowed, Owned};
use crate::tensor::Raw;
use smallvec::SmallVec;

tensor_core_macros::define_ops! {
    /// A term whose setting is zero is left out, so an infinity in it makes no NaN.
    pub(super) fn plus<T: Float>(sum: T, setting: T, term: T) -> T {
        // A choice between sums would become a masked store, which is slow on AMD.
        sum + if setting == 0 { -0.0 } else { setting * term }
    }
}

/// An op that takes `(parameter, moments.., gradient, numbers..)`, and writes the parameter and the moments.
pub struct Update {
    pub kernels: &'static Table<Kernel>,
    pub numbers: SmallVec<[f64; 8]>,
}

impl Update {
    /// Nothing else holds the arrays, so it takes no memory.
    pub fn run(&self, value: &mut Array, moments: &mut [Array], gradient: &Array) -> Result<()> {
        let (encode, mut inputs) = (value.kind().encode, SmallVec::<[Input; 12]>::new());
        inputs.extend([value].into_iter().chain(moments).map(Input::Owned));
        inputs.push(Input::Borrowed(gradient));
        inputs.extend(self.numbers.iter().map(|&number| Input::Number(encode(Scalar::Float(number)).0)));
        self.kernels.at(gradient.dtype()).forward(gradient.shape(), &mut inputs, false, false).map(drop)
    }
}

/// One parameter's state. Its arrays have the parameter's [`wide::form`].
#[derive(Clone, Default)]
pub struct Slot {
    pub steps: u64,
    /// The identity of the leaf that it serves. A loaded slot takes the first that it meets.
    pub leaf: Option<u64>,
    pub moments: Vec<Array>,
    pub master: Option<Array>,
    /// What the master was last rounded to. Holding it makes any write to the parameter move that elsewhere.
    pub rounded: Option<Array>,
}

impl Slot {
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.moments.iter().chain(&self.master)
    }

    /// Takes the memory for a [`step`](Self::step), and changes no value. Returns the gradient as real numbers.
    pub fn prepare(&mut self, value: &mut Array, gradient: &Array, moments: usize) -> Result<Array> {
        let ((kind, shape), device) = (wide::form(value), value.device());
        for array in self.moments.iter_mut().chain(&mut self.master).filter(|array| array.device() != device) {
            *array = array.to(device)?;
        }
        while self.moments.len() < moments {
            self.moments.push(Array::zeros_on(device, kind, &shape)?);
        }
        self.master = value.kind().is_narrow.then(|| self.master_of(value)).transpose()?;
        self.rounded = None;
        self.moments.iter_mut().chain(&mut self.master).chain([&mut *value]).try_for_each(make_reusable)?;
        let gradient = gradient.to(device)?;
        if value.dtype().is_complex() { wide::widen(&gradient) } else { Ok(gradient) }
    }

    /// The master copy of a half-precision parameter, but for the elements that were set from outside since.
    fn master_of(&self, value: &Array) -> Result<Array> {
        let Some(master) = &self.master else { return wide::widen(value) };
        if value.fills_buffer() && self.rounded.as_ref().is_some_and(|rounded| rounded.buffer_id() == value.buffer_id())
        {
            return Ok(master.clone());
        }
        let (rounded, current) = (wide::narrow(master, value.kind())?, Raw::from(value.clone()));
        let same = apply_raw(eq::kernels().at(value.dtype()), &mut [Owned(rounded.into()), Borrowed(&current)])?;
        let mut choice = [Owned(same), Owned(master.clone().into()), Owned(wide::widen(value)?.into())];
        Ok(apply_raw(if_else::kernel::<f32>(), &mut choice)?.array)
    }

    /// `update` gets the parameter as f32 or f64 numbers, and the moments.
    pub fn step(
        &mut self,
        value: &mut Array,
        update: &mut dyn FnMut(&mut Array, &mut [Array]) -> Result<()>,
    ) -> Result<()> {
        if let Some(master) = &mut self.master {
            update(master, &mut self.moments)?;
            value.overwrite_with_cast(master)?;
            self.rounded = Some(value.clone());
        } else if value.dtype().is_complex() {
            // The parts are a view, which must be alone with the buffer. A user's rule may panic meanwhile.
            struct Parts<'a>(&'a mut Array, &'static crate::dtype::Kind);

            impl Drop for Parts<'_> {
                fn drop(&mut self) {
                    if self.0.shape().last() == Some(&2)
                        && let Ok(whole) = wide::narrow(self.0, self.1)
                    {
                        *self.0 = whole;
                    }
                }
            }
            let kind = value.kind();
            *value = wide::widen(value)?;
            update(Parts(value, kind).0, &mut self.moments)?;
        } else {
            update(value, &mut self.moments)?;
        }
        self.steps += 1;
        Ok(())
    }
}
