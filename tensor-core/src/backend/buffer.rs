//! Owned memory.

use super::cpu::cache;
use super::cpu::cache::{Allocation, CACHED_FROM, allocate};
use super::gpu::Memory;
use crate::error::{Error, ErrorKind, Result};
use std::alloc::Layout;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
#[cfg(feature = "dlpack")]
use std::{panic::RefUnwindSafe, panic::UnwindSafe, sync::Arc, sync::Weak};

/// The memory of one or more arrays.
pub struct Buffer {
    block: ManuallyDrop<Allocation>,
    /// The bytes that hold elements. The block may be larger.
    len: usize,
    /// Whether the block came from the cache, and goes back there. Any large block is counted as in use.
    cached: bool,
    /// The elements, if they are on a GPU. The block is then empty.
    remote: Option<Box<Memory>>,
    /// What keeps another library's memory alive, and a weak reference to this buffer.
    #[cfg(feature = "dlpack")]
    loan: Option<Box<(Owner, Weak<Buffer>)>>,
}

#[cfg(feature = "dlpack")]
type Owner = Box<dyn Send + Sync + UnwindSafe + RefUnwindSafe>;

impl Buffer {
    #[inline]
    fn of(block: Allocation, len: usize, cached: bool) -> Buffer {
        Buffer {
            block: ManuallyDrop::new(block),
            len,
            cached,
            remote: None,
            #[cfg(feature = "dlpack")]
            loan: None,
        }
    }

    /// Room for `count` elements. Its contents are undefined unless it is `zeroed`.
    #[inline]
    pub fn new(count: usize, size: usize, align: usize, zeroed: bool) -> Result<Buffer> {
        let layout = count.checked_mul(size).and_then(|bytes| Layout::from_size_align(bytes, align).ok());
        let cached = layout.is_some_and(|layout| layout.size() >= CACHED_FROM);
        match layout.and_then(|layout| if cached { cache::obtain(layout, zeroed) } else { allocate(layout, zeroed) }) {
            Some(block) => Ok(Buffer::of(block, count * size, cached)),
            None => Err(refused(count, size)),
        }
    }

    pub fn from_vec<T: Copy>(values: Vec<T>) -> Buffer {
        let mut values = ManuallyDrop::new(values);
        let layout = Layout::array::<T>(values.capacity()).expect("a Vec has a valid layout");
        let start = NonNull::new(values.as_mut_ptr().cast()).expect("a Vec is not null");
        if layout.size() >= CACHED_FROM {
            cache::adopt(layout.size());
        }
        Buffer::of(Allocation { start, layout }, size_of_val(&values[..]), false)
    }

    /// `len` bytes of a device's memory.
    pub fn remote(memory: Memory, len: usize) -> Buffer {
        let mut buffer = Buffer::from_vec(Vec::<u8>::new());
        (buffer.len, buffer.remote) = (len, Some(Box::new(memory)));
        buffer
    }

    /// `len` bytes of the host's memory, which it does not free.
    ///
    /// # Safety
    /// It is made [`borrowed`](Self::borrowed), from their owner.
    #[cfg(feature = "dlpack")]
    pub unsafe fn on_host(start: NonNull<u8>, len: usize) -> Buffer {
        Buffer::of(Allocation { start, layout: Layout::new::<()>() }, len, false)
    }

    /// Marks the memory as another library's. The buffer then holds a weak reference to itself, so it never counts as
    /// unshared: every write copies it first, and no op needs a test of its own.
    #[cfg(feature = "dlpack")]
    pub fn borrowed(mut self, owner: Owner) -> Arc<Buffer> {
        Arc::new_cyclic(|this| {
            self.loan = Some(Box::new((owner, this.clone())));
            self
        })
    }

    #[inline]
    pub fn memory(&self) -> Option<&Memory> {
        self.remote.as_deref()
    }

    /// Gives the buffer back if the allocator would not take it as a `Vec<T>`.
    ///
    /// # Safety
    /// It starts with `len` valid elements of `T`.
    pub unsafe fn into_vec<T: Copy>(self, len: usize) -> Result<Vec<T>, Buffer> {
        let layout = self.block.layout;
        if layout.align() != align_of::<T>() || !layout.size().is_multiple_of(size_of::<T>()) {
            return Err(self);
        }
        let this = ManuallyDrop::new(self);
        if layout.size() >= CACHED_FROM {
            cache::release(layout.size(), None);
        }
        // SAFETY: the block has the layout of a `Vec<T>` of this capacity, and nothing else will free it.
        Ok(unsafe { Vec::from_raw_parts(this.start().cast(), len, layout.size() / size_of::<T>()) })
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        assert!(self.remote.is_none(), "the host can't reach a device's memory");
        self.block.start.as_ptr()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let block = unsafe { ManuallyDrop::take(&mut self.block) };
        let size = block.layout.size();
        if size >= CACHED_FROM {
            cache::release(size, self.cached.then_some(block));
        }
    }
}

/// An empty `Vec` with room for `len` items. Working memory that grows with the data comes from here, since a `Vec`
/// that is refused memory ends the process.
pub fn with_room<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    if items.try_reserve_exact(len).is_err() {
        cache::clear();
        if items.try_reserve_exact(len).is_err() {
            return Err(refused(len, size_of::<T>()));
        }
    }
    Ok(items)
}

/// `vec![value; len]`, or an error.
pub fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut items = with_room(len)?;
    items.resize(len, value);
    Ok(items)
}

#[cold]
fn refused(count: usize, size: usize) -> Error {
    Error::new(ErrorKind::Memory, format!("can't allocate {} bytes for {count} elements", count as u128 * size as u128))
}
