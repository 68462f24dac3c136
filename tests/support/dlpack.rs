//! Another library's side of DLPack.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use tensor_core::dlpack::ManagedTensor;
use tensor_core::dlpack::ffi::*;
use tensor_core::prelude::*;

pub const F32: DLDataType = DLDataType { code: 2, bits: 32, lanes: 1 };

/// A tensor that is about to be exported to us. A test changes the fields that it is about.
#[repr(C)]
pub struct Foreign {
    pub header: DLManagedTensorVersioned,
    axes: [Vec<i64>; 2],
    pub on_release: Box<dyn FnOnce() + Send>,
}

impl Foreign {
    /// Of f32, on the CPU. No strides mean row-major order.
    pub fn new(data: *mut c_void, shape: &[i64], strides: &[i64]) -> Foreign {
        unsafe extern "C" fn delete(header: *mut DLManagedTensorVersioned) {
            (unsafe { Box::from_raw(header.cast::<Foreign>()) }.on_release)();
        }
        let mut axes = [shape.to_vec(), strides.to_vec()];
        let [shape, strides] = axes.each_mut().map(|all| if all.is_empty() { null_mut() } else { all.as_mut_ptr() });
        let (device, ndim) = (DLDevice { device_type: 1, device_id: 0 }, axes[0].len() as i32);
        let dl_tensor = DLTensor { data, device, ndim, dtype: F32, shape, strides, byte_offset: 0 };
        let version = DLPackVersion { major: 1, minor: 7 };
        let header =
            DLManagedTensorVersioned { version, manager_ctx: null_mut(), deleter: Some(delete), flags: 0, dl_tensor };
        Foreign { header, axes, on_release: Box::new(|| ()) }
    }

    /// The tensor, and what tells how often it has been released.
    pub fn export(mut self) -> (ManagedTensor, impl Fn() -> usize) {
        let count = Arc::new(AtomicUsize::new(0));
        let (counter, on_release) = (count.clone(), self.on_release);
        self.on_release = Box::new(move || (on_release(), _ = counter.fetch_add(1, SeqCst)).0);
        let tensor = unsafe { ManagedTensor::from_raw(NonNull::from(Box::leak(Box::new(self))).cast()) };
        (tensor, move || count.load(SeqCst))
    }
}

/// One of our tensors, as its consumer holds it.
pub struct Consumed(NonNull<DLManagedTensorVersioned>);

impl Consumed {
    pub fn new(tensor: tensor_core::Result<ManagedTensor>) -> Consumed {
        Consumed(tensor.unwrap().into_raw())
    }

    pub fn header(&self) -> &DLManagedTensorVersioned {
        unsafe { self.0.as_ref() }
    }

    pub fn first(&self) -> *mut f32 {
        let view = self.header().dl_tensor;
        view.data.wrapping_byte_add(view.byte_offset as usize).cast()
    }

    /// The shape and the strides.
    pub fn axes(&self) -> [&[i64]; 2] {
        let view = self.header().dl_tensor;
        [view.shape, view.strides].map(|numbers| unsafe { std::slice::from_raw_parts(numbers, view.ndim as usize) })
    }
}

impl Drop for Consumed {
    fn drop(&mut self) {
        unsafe { self.header().deleter.unwrap()(self.0.as_ptr()) }
    }
}

/// Every way to write to a tensor of shape `[2, 3]`, or to give its memory up for a result.
pub const WRITES: [fn(Tensor<f32>) -> Tensor<f32>; 9] = [
    |x| x + 1,
    |x| -x,
    |mut x| (x *= 3, x).1,
    |mut x| (x.slice_assign(0, 9), x).1,
    |mut x| (double(&mut x), x).1,
    |mut x| (normalize(&mut x), x).1,
    |mut x| (x.as_mut_slice().map(|all| all.fill(7.0)), x).1,
    |x| Tensor::from_vec(x.into_vec().into_iter().map(|value| value + 1.0).collect(), [2, 3]),
    |x| {
        let mut weight = x.with_grad();
        drop(x);
        weight.square().sum(..).backward();
        tensor_core::optim::Sgd::new(0.25).step(&mut weight);
        weight.detach()
    },
];

define_ops! {
    fn double<T: Float>(x: &mut T) {
        *x = *x * 2;
    }

    fn normalize<T: Float>(x: &mut [T]) {
        *x = *x - x.max();
    }
}
