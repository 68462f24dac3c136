//! How inner loops reach memory.
//!
//! A user's debug build optimises this crate but keeps its debug assertions, and a check in a loop stops it from
//! vectorising. `*pointer`, `offset`, `read_unaligned`, the `loadu` and `storeu` intrinsics and `+` on an index all have
//! one. So inner loops use `read`, `write`, the functions here, and offsets that are worked out before the loop
//! or that wrap.

/// The bytes in a cache line.
pub const LINE: usize = 64;

#[repr(C, packed)]
struct Unaligned<V>(V);

/// # Safety
/// `from` is valid for reading a `V`, but need not be aligned.
#[inline(always)]
pub unsafe fn load<V: Copy>(from: *const impl Sized) -> V {
    // SAFETY: the caller's.
    unsafe { from.cast::<Unaligned<V>>().read().0 }
}

/// # Safety
/// `to` is valid for writing a `V`, but need not be aligned.
#[inline(always)]
pub unsafe fn store<V: Copy>(to: *mut impl Sized, value: V) {
    // SAFETY: the caller's.
    unsafe { to.cast::<Unaligned<V>>().write(Unaligned(value)) }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Like [`prefetch`], into the second cache. Lines that lie a power of two apart would crowd each other out of the first.
#[inline(always)]
pub fn prefetch_far(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Hides an offset that several pointers share, or the compiler would step each of them. Unlike `black_box`, it is free.
#[inline(always)]
#[allow(unused_mut)]
pub fn opaque(mut offset: isize) -> isize {
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    // SAFETY: it has no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) offset, options(pure, nomem, nostack, preserves_flags));
    }
    offset
}
