//! DLPack's protocol in Python: `__dlpack__`, and the capsules that it returns.

use pyo3::exceptions::PyBufferError;
use pyo3::ffi::{PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyCapsule_SetName, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, with_exposed_provenance_mut};
use tensor_core::AnyTensor;
use tensor_core::dlpack::ffi::{DLDevice, VERSION};
use tensor_core::dlpack::{ManagedTensor, Stream};

const VERSIONED: &CStr = c"dltensor_versioned";
const LEGACY: &CStr = c"dltensor";
/// As `stream`, it asks a producer to order nothing.
const NO_STREAM: isize = -1;

/// A tensor between Python and Rust. `Tensor(x)` borrows any object that has `__dlpack__`.
///
/// `numpy.from_dlpack` and `torch.from_dlpack` take an op's result over, once, and may write it. Of any other tensor
/// they get a view that is marked read-only.
#[pyclass(name = "Tensor", module = "fused_ops._native")]
pub struct Shared {
    tensor: Option<AnyTensor>,
    is_result: bool,
}

impl Shared {
    pub fn result(tensor: AnyTensor) -> Shared {
        Shared { tensor: Some(tensor), is_result: true }
    }

    pub fn tensor(&self) -> PyResult<&AnyTensor> {
        self.tensor.as_ref().ok_or_else(|| PyBufferError::new_err("another library has taken this result over"))
    }
}

#[pymethods]
impl Shared {
    /// On CUDA, `stream` is the one that the source's library works on. Without it, releasing the tensor waits for the
    /// card.
    #[new]
    #[pyo3(signature = (source, stream = None))]
    fn new(source: &Bound<PyAny>, stream: Option<isize>) -> PyResult<Shared> {
        let (device_type, device_id) = source.call_method0("__dlpack_device__")?.extract()?;
        let ours = DLDevice { device_type, device_id }.device().and_then(Stream::of).map_err(buffer_error)?;
        let (theirs, options) = (stream.and_then(stream_of), PyDict::new(source.py()));
        if let Some(ours) = ours {
            options.set_item("stream", if theirs.is_some() { NO_STREAM } else { ours.as_raw() as isize })?;
        }
        options.set_item("max_version", (VERSION.major, VERSION.minor))?;
        let capsule = source.call_method("__dlpack__", (), Some(&options)).or_else(|error| {
            // A producer from before version 1 lacks that keyword.
            if !error.is_instance_of::<pyo3::exceptions::PyTypeError>(source.py()) {
                return Err(error);
            }
            options.del_item("max_version")?;
            source.call_method("__dlpack__", (), Some(&options))
        })?;
        // SAFETY: the object is alive.
        let Some(managed) = (unsafe { consume(capsule.as_ptr()) }) else {
            return Err(PyBufferError::new_err("`__dlpack__` gave no capsule, or one that is used up"));
        };
        Ok(Shared { tensor: Some(AnyTensor::from_dlpack(managed, theirs).map_err(buffer_error)?), is_result: false })
    }

    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        let device = DLDevice::of(self.tensor()?.device()).map_err(buffer_error)?;
        Ok((device.device_type, device.device_id))
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &mut self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (stream, is_legacy) =
            (stream.map_or(Some(Stream::DEFAULT), stream_of), max_version.is_none_or(|v| v.0 < 1));
        let mut tensor = self.tensor()?.clone();
        let device = dl_device.map(|(device_type, device_id)| DLDevice { device_type, device_id }.device());
        let device = device.transpose().map_err(buffer_error)?.unwrap_or(tensor.device());
        // A legacy capsule can't say that it is read-only.
        let needs_copy = device != tensor.device() || is_legacy && !self.is_result;
        if needs_copy && copy == Some(false) {
            return Err(PyBufferError::new_err("another device, or a legacy capsule of borrowed memory, needs a copy"));
        }
        tensor = tensor.try_to(device).map_err(buffer_error)?;
        let is_copied = needs_copy || copy == Some(true);
        if self.is_result && !is_copied {
            self.tensor = None;
        }
        let is_given = self.is_result || is_copied;
        let managed = py.detach(|| if is_given { tensor.into_dlpack(stream) } else { tensor.to_dlpack(stream) });
        let managed = managed.map_err(buffer_error)?;
        let (pointer, name): (NonNull<c_void>, _) = match is_legacy {
            true => (managed.into_legacy().map_err(buffer_error)?.cast(), LEGACY),
            false => (managed.into_raw().cast(), VERSIONED),
        };
        // SAFETY: the name is static, and says what the pointer is.
        unsafe { Bound::from_owned_ptr_or_err(py, PyCapsule_New(pointer.as_ptr(), name.as_ptr(), Some(destroy))) }
    }
}

fn stream_of(number: isize) -> Option<Stream> {
    // SAFETY: the protocol makes its caller answer for the number.
    (number != NO_STREAM).then(|| unsafe { Stream::from_raw(with_exposed_provenance_mut(number as usize)) })
}

/// Takes the tensor out of a capsule, which is renamed so that nobody else releases it.
///
/// # Safety
/// The object is alive, or is being destroyed, and the thread is attached to Python.
unsafe fn consume(capsule: *mut PyObject) -> Option<ManagedTensor> {
    // SAFETY: the caller's. By the protocol, a capsule of either name holds such a tensor.
    unsafe {
        let take = |name: &CStr, used: &'static CStr| {
            let pointer = (PyCapsule_IsValid(capsule, name.as_ptr()) != 0)
                .then(|| PyCapsule_GetPointer(capsule, name.as_ptr()))?;
            PyCapsule_SetName(capsule, used.as_ptr());
            NonNull::new(pointer)
        };
        take(VERSIONED, c"used_dltensor_versioned")
            .map(|tensor| ManagedTensor::from_raw(tensor.cast()))
            .or_else(|| take(LEGACY, c"used_dltensor").map(|tensor| ManagedTensor::from_legacy(tensor.cast())))
    }
}

/// Releases the tensor of a capsule that nobody has consumed.
unsafe extern "C" fn destroy(capsule: *mut PyObject) {
    // SAFETY: Python calls it while it destroys the capsule.
    drop(unsafe { consume(capsule) });
}

fn buffer_error(error: tensor_core::Error) -> PyErr {
    PyBufferError::new_err(error.to_string())
}
