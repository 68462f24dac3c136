//! An allocator that measures a thread's memory, and refuses its large requests when told to.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    live: isize,
    /// The most bytes that were held at once, and all that were asked for.
    pub peak: usize,
    pub total: usize,
    pub refusals: usize,
    /// The least bytes of a large request, and how many more of those are granted.
    limit: Option<(usize, usize)>,
}

thread_local! {
    static USAGE: Cell<Option<Usage>> = const { Cell::new(None) };
}

fn grants(bytes: usize) -> bool {
    let Some(mut usage) = USAGE.get() else { return true };
    let large = usage.limit.as_mut().filter(|(least, _)| bytes >= *least);
    let granted = large.is_none_or(|(_, left)| left.checked_sub(1).map(|fewer| *left = fewer).is_some());
    if granted {
        usage.live += bytes as isize;
        (usage.peak, usage.total) = (usage.peak.max(usage.live.max(0) as usize), usage.total + bytes);
    }
    usage.refusals += usize::from(!granted);
    USAGE.set(Some(usage));
    granted
}

struct Watched;

// SAFETY: every call is refused, or passed on to the system's allocator.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's.
        if grants(layout.size()) { unsafe { System.alloc(layout) } } else { std::ptr::null_mut() }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        USAGE.set(USAGE.get().map(|usage| Usage { live: usage.live - layout.size() as isize, ..usage }));
        // SAFETY: the caller's.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watched = Watched;

/// Runs `work`, which must not panic. With a `limit`, requests of that many bytes are refused after that many.
pub fn watch<R>(limit: Option<(usize, usize)>, work: impl FnOnce() -> R) -> (R, Usage) {
    USAGE.set(Some(Usage { limit, ..Usage::default() }));
    let result = work();
    (result, USAGE.take().unwrap())
}
