//! The owner of a DLPack tensor, in either of its two forms.

use super::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLTensor, READ_ONLY, VERSION};
use crate::error::{Result, bail};
use std::mem::ManuallyDrop;
use std::ptr::{NonNull, null_mut};

/// A DLPack tensor on its way between two libraries. Dropping it calls its deleter.
#[derive(Debug)]
pub struct ManagedTensor(NonNull<DLManagedTensorVersioned>);

// SAFETY: the contract of `from_raw`. Nothing is changed through a shared reference.
unsafe impl Send for ManagedTensor {}
// SAFETY: as above.
unsafe impl Sync for ManagedTensor {}

/// A header that we made, with what must live until its deleter is called.
#[repr(C)]
struct Boxed<Header, Owner>(Header, Owner);

/// # Safety
/// The header starts a `Box<Boxed<Header, Owner>>`, which is not used again.
unsafe extern "C" fn delete<Header, Owner>(header: *mut Header) {
    if !header.is_null() {
        // SAFETY: the caller's.
        drop(unsafe { Box::from_raw(header.cast::<Boxed<Header, Owner>>()) });
    }
}

struct Legacy(NonNull<DLManagedTensor>);

// SAFETY: the contract of `from_legacy`.
unsafe impl Send for Legacy {}

impl Drop for Legacy {
    fn drop(&mut self) {
        // SAFETY: the contract of `from_legacy`, and this is the only call.
        unsafe { self.0.as_ref().deleter.map(|deleter| deleter(self.0.as_ptr())) };
    }
}

impl ManagedTensor {
    /// Takes over a tensor from its producer.
    ///
    /// # Safety
    /// - It is as `dlpack.h` describes, its elements lie in one allocation, and nobody else will call its deleter.
    /// - The deleter may be called on any thread.
    /// - Nothing writes the elements while one of our ops, or a slice from `as_slice`, reads them.
    /// - A bool's byte is 0 or 1. On the CPU, the import sees to that for the values that are there by then.
    pub unsafe fn from_raw(tensor: NonNull<DLManagedTensorVersioned>) -> ManagedTensor {
        ManagedTensor(tensor)
    }

    /// [`from_raw`](Self::from_raw), for a tensor without a version.
    ///
    /// # Safety
    /// As for `from_raw`.
    pub unsafe fn from_legacy(tensor: NonNull<DLManagedTensor>) -> ManagedTensor {
        // SAFETY: the caller's.
        unsafe { ManagedTensor::new(tensor.as_ref().dl_tensor, 0, Legacy(tensor)) }
    }

    /// # Safety
    /// The view is valid, in the sense of `from_raw`, for as long as its owner lives.
    pub(super) unsafe fn new<Owner: Send + 'static>(dl_tensor: DLTensor, flags: u64, owner: Owner) -> ManagedTensor {
        let deleter = Some(delete::<DLManagedTensorVersioned, Owner> as _);
        let header = DLManagedTensorVersioned { version: VERSION, manager_ctx: null_mut(), deleter, flags, dl_tensor };
        ManagedTensor(NonNull::from(Box::leak(Box::new(Boxed(header, owner)))).cast())
    }

    /// Hands the tensor to a consumer, who must call its deleter.
    pub fn into_raw(self) -> NonNull<DLManagedTensorVersioned> {
        ManuallyDrop::new(self).0
    }

    /// [`into_raw`](Self::into_raw), for a consumer from before version 1. That form has no flags, so a tensor that is
    /// read-only is an error.
    pub fn into_legacy(self) -> Result<NonNull<DLManagedTensor>> {
        let &DLManagedTensorVersioned { flags, dl_tensor, .. } = self.header()?;
        if flags & READ_ONLY != 0 {
            bail!(Value, "a legacy DLPack tensor can't be marked read-only; export it with `into_dlpack`");
        }
        let deleter = Some(delete::<DLManagedTensor, ManagedTensor> as _);
        let header = DLManagedTensor { dl_tensor, manager_ctx: null_mut(), deleter };
        Ok(NonNull::from(Box::leak(Box::new(Boxed(header, self)))).cast())
    }

    pub(super) fn header(&self) -> Result<&DLManagedTensorVersioned> {
        // SAFETY: every version starts with its number, and the rest is looked at only if that is known.
        unsafe {
            let version = (*self.0.as_ptr()).version;
            if version.major != VERSION.major {
                bail!(
                    Format,
                    "the tensor has version {}.{} of DLPack, and only 1.x is known",
                    version.major,
                    version.minor
                );
            }
            Ok(self.0.as_ref())
        }
    }
}

impl Drop for ManagedTensor {
    fn drop(&mut self) {
        // SAFETY: every version has its deleter there, and this is the only call.
        unsafe { (*self.0.as_ptr()).deleter.map(|deleter| deleter(self.0.as_ptr())) };
    }
}
