//! Moves tensors between devices.

use crate::backend::Device;
use crate::dtype::Element;
use crate::error::{OrPanic, Result};
use crate::tensor::{AnyTensor, Backward, Op, Raw, Tensor};

impl<T: Element> Tensor<T> {
    /// This tensor on `device`. If it is there already, nothing is copied. A gradient comes back across the move.
    ///
    /// So a moved leaf is no leaf: make one with `x.to(device).with_grad()`, and move a module with
    /// [`move_to`](crate::nn::Module::move_to). In a traced program, `to` does nothing.
    ///
    /// # Panics
    /// If the device can't be used, or has no room.
    #[doc(alias = "to_device")]
    #[track_caller]
    pub fn to(&self, device: Device) -> Tensor<T> {
        self.try_to(device).or_panic()
    }

    /// [`to`](Self::to), or an error. From a GPU, that may be an error in the data of an op that was queued before.
    #[track_caller]
    pub fn try_to(&self, device: Device) -> Result<Tensor<T>> {
        Ok(self.raw.clone().to(device)?.typed())
    }

    /// [`to`](Self::to) the CPU.
    #[track_caller]
    pub fn cpu(&self) -> Tensor<T> {
        self.to(Device::Cpu)
    }

    /// [`to`](Self::to) the first CUDA device, unless it is on one already.
    #[track_caller]
    pub fn cuda(&self) -> Tensor<T> {
        self.to(if let Device::Cuda(_) = self.device() { self.device() } else { Device::Cuda(0) })
    }
}

impl AnyTensor {
    /// As [`Tensor::to`].
    #[must_use]
    #[track_caller]
    pub fn to(&self, device: Device) -> AnyTensor {
        self.try_to(device).or_panic()
    }

    /// As [`Tensor::try_to`].
    #[track_caller]
    pub fn try_to(&self, device: Device) -> Result<AnyTensor> {
        Ok(AnyTensor { raw: self.raw.clone().to(device)? })
    }
}

impl Raw {
    #[inline]
    #[track_caller]
    pub(crate) fn to(self, device: Device) -> Result<Raw> {
        if self.device() == device { Ok(self) } else { self.moved(device) }
    }

    /// A trace takes it for the same value, and the engine brings its gradient to the input's device.
    #[track_caller]
    fn moved(mut self, device: Device) -> Result<Raw> {
        let (trace, array) = (self.trace.take(), self.array.to(device)?);
        let moved = Op::new("to", &[&self]).finish(array, |_| |back: &Backward| back.each(|_| Ok(back.grad().clone())));
        Ok(Raw { trace, ..moved })
    }
}
