//! Owned memory, and a cache of large blocks.
//!
//! A fresh large block costs a page fault for every 4 KB, which takes longer than most ops on it. So
//! freed blocks are kept for reuse, within a fixed cap and little above the most that was ever in use.

use crate::error::{Result, bail};
use std::alloc::{self, Layout};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The allocator reuses smaller blocks well by itself.
const CACHED_FROM: usize = 32 << 10;
const DEFAULT_LIMIT: usize = 256 << 20;
const MOST_BLOCKS: usize = 1024;

/// A block from the global allocator. It has its element type's alignment, so it can become a `Vec`.
struct Block {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: a block owns its memory, like a `Vec` of plain numbers.
unsafe impl Send for Block {}
// SAFETY: as above; writing through `start` takes `unsafe`.
unsafe impl Sync for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        if self.layout.size() > 0 {
            // SAFETY: the block came from the global allocator with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
        }
    }
}

struct Cache {
    /// Oldest first.
    blocks: VecDeque<Block>,
    idle: usize,
    in_use: usize,
    peak: usize,
    limit: usize,
}

static CACHE: Mutex<Cache> =
    Mutex::new(Cache { blocks: VecDeque::new(), idle: 0, in_use: 0, peak: 0, limit: DEFAULT_LIMIT });

fn cache() -> MutexGuard<'static, Cache> {
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Cache {
    /// The newest block that is large enough and wastes at most an eighth.
    fn take(&mut self, wanted: Layout) -> Option<Block> {
        let sizes = wanted.size()..=wanted.size().saturating_add(wanted.size() / 8);
        let fits = |block: &Block| block.layout.align() == wanted.align() && sizes.contains(&block.layout.size());
        let block = self.blocks.remove(self.blocks.iter().rposition(fits)?)?;
        self.idle -= block.layout.size();
        Some(block)
    }

    fn shrink_to(&mut self, bytes: usize) {
        while self.idle > bytes || self.blocks.len() > MOST_BLOCKS {
            self.idle -= self.blocks.pop_front().map_or(0, |block| block.layout.size());
        }
    }
}

/// Caps the bytes of freed tensors that are kept for reuse, and frees what is over the cap now.
///
/// The default is 256 MiB. Zero turns the cache off.
pub fn set_cache_limit(bytes: usize) {
    let mut cache = cache();
    cache.limit = bytes;
    cache.shrink_to(bytes);
}

/// The memory of one or more arrays.
pub struct Buffer {
    block: ManuallyDrop<Block>,
    /// The bytes that hold elements. The block may be larger.
    len: usize,
    /// Whether the cache counts the block as in use, and takes it back.
    counted: bool,
}

impl Buffer {
    /// Room for `count` elements. Its contents are undefined unless it is `zeroed`.
    #[inline]
    pub fn new(count: usize, size: usize, align: usize, zeroed: bool) -> Result<Buffer> {
        let layout = count.checked_mul(size).and_then(|bytes| Layout::from_size_align(bytes, align).ok());
        let counted = layout.is_some_and(|layout| layout.size() >= CACHED_FROM);
        match layout.and_then(|layout| if counted { large_block(layout, zeroed) } else { allocate(layout, zeroed) }) {
            Some(block) => Ok(Buffer { block: ManuallyDrop::new(block), len: count * size, counted }),
            None => bail!(Memory, "can't allocate {} bytes for {count} elements", count as u128 * size as u128),
        }
    }

    pub fn from_vec<T: Copy>(values: Vec<T>) -> Buffer {
        let mut values = ManuallyDrop::new(values);
        let layout = Layout::array::<T>(values.capacity()).expect("a Vec has a valid layout");
        let start = NonNull::new(values.as_mut_ptr().cast()).expect("a Vec is not null");
        Buffer { block: ManuallyDrop::new(Block { start, layout }), len: size_of_val(&values[..]), counted: false }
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
        if this.counted {
            cache().in_use -= layout.size();
        }
        // SAFETY: the block has the layout of a `Vec<T>` of this capacity, and nothing else will free it.
        Ok(unsafe { Vec::from_raw_parts(this.start().cast(), len, layout.size() / size_of::<T>()) })
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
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
        if self.counted {
            let (mut cache, size) = (cache(), block.layout.size());
            cache.in_use -= size;
            if let Some(room) = cache.limit.checked_sub(size) {
                cache.shrink_to(room);
                cache.idle += size;
                cache.blocks.push_back(block);
            }
        }
    }
}

fn large_block(layout: Layout, zeroed: bool) -> Option<Block> {
    let reused = {
        let mut cache = cache();
        let reused = cache.take(layout);
        if reused.is_none() {
            let needed = cache.in_use.saturating_add(layout.size());
            let most = cache.peak.max(needed);
            cache.shrink_to((most - needed).saturating_add(most / 16).saturating_add(1 << 20));
        }
        reused
    };
    if let Some(block) = reused.as_ref().filter(|_| zeroed) {
        // SAFETY: the block is at least this large, and ours alone.
        unsafe { block.start.write_bytes(0, layout.size()) };
    }
    let block = reused.or_else(|| allocate(layout, zeroed)).or_else(|| {
        cache().shrink_to(0);
        allocate(layout, zeroed)
    })?;
    let mut cache = cache();
    cache.in_use += block.layout.size();
    cache.peak = cache.peak.max(cache.in_use);
    Some(block)
}

#[inline]
fn allocate(layout: Layout, zeroed: bool) -> Option<Block> {
    // SAFETY: the size is not zero where the allocator is called.
    let start = match layout.size() {
        0 => std::ptr::without_provenance_mut(layout.align()),
        _ if zeroed => unsafe { alloc::alloc_zeroed(layout) },
        _ => unsafe { alloc::alloc(layout) },
    };
    #[cfg(all(target_os = "linux", not(miri)))]
    if layout.size() >= 4 << 20 && !start.is_null() {
        // Huge pages take 512 times fewer faults. It is only advice, so a refusal is no error.
        let skip = start.align_offset(64 << 10);
        // SAFETY: the range starts on a page inside the block, and the advice changes no contents.
        unsafe { libc::madvise(start.add(skip).cast(), (layout.size() - skip) & !0xffff, libc::MADV_HUGEPAGE) };
    }
    Some(Block { start: NonNull::new(start)?, layout })
}
