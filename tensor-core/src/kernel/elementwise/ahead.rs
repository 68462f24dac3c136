//! Runs a loop in short pieces with prefetches between them. Within the loop they would stop it from vectorising.
//!
//! The processor's own prefetcher stops at each page and is slow to fetch what is about to be written, so a loop
//! over more than its caches hold would spend much of its time waiting.

use crate::kernel::loops::{Flags, Loop};
use crate::kernel::memory::{LINE, prefetch};
use smallvec::SmallVec;

/// How many bytes ahead of a loop its memory is asked for.
pub const DISTANCE: usize = 2048;
/// The bytes that are asked for at once: not many more lines than a core can wait for together.
const BURST: usize = 1024;
/// A piece is at least a few of the widest vectors.
const LEAST_PIECE: usize = 128;

/// Whether a pass over this many bytes gains. A smaller one is served by the shared cache, which is fast enough.
#[inline]
pub fn pays_for(bytes: usize) -> bool {
    cfg!(target_arch = "x86_64") && bytes > 12 << 20
}

/// One operand of the loop.
#[derive(Clone, Copy)]
pub struct Ahead {
    /// What the loop takes, and the bytes of an element there.
    pub pointer: *mut u8,
    pub loop_size: usize,
    /// The memory to ask for while the loop is at its start, and the bytes of an element there. 0 asks for nothing.
    pub upcoming: *const u8,
    pub size: usize,
}

/// # Safety
/// As for [`Loop::run`].
#[inline(never)]
pub unsafe fn run(body: &Loop, ahead: &[Ahead], len: usize) -> Flags {
    let mut pointers: SmallVec<[*mut u8; 16]> = ahead.iter().map(|operand| operand.pointer).collect();
    let pointers = &mut pointers[..];
    let bytes: usize = ahead.iter().map(|operand| operand.size).sum();
    let piece = (BURST >> bytes.next_power_of_two().ilog2()).max(LEAST_PIECE);
    let (mut flags, mut done) = (0, 0);
    while done < len {
        let count = piece.min(len - done);
        for &Ahead { upcoming, size, .. } in ahead {
            let (mut at, end) = (done.wrapping_mul(size), done.wrapping_add(count).wrapping_mul(size));
            while at < end {
                prefetch(upcoming.wrapping_add(at));
                at = at.wrapping_add(LINE);
            }
        }
        // SAFETY: the caller's; the pointers have moved on by the elements that are done.
        flags |= unsafe { body.run(pointers, count) };
        for (pointer, operand) in pointers.iter_mut().zip(ahead) {
            *pointer = pointer.wrapping_add(count.wrapping_mul(operand.loop_size));
        }
        done += count;
    }
    flags
}
