//! Runs a loop in short pieces with prefetches between them. Within the loop they would stop it from vectorising.
//!
//! The processor's own prefetcher stops at each page and is slow to fetch what is about to be written, so a loop
//! over more than its caches hold would spend much of its time waiting.

use crate::backend::cpu::loops::Loop;
use crate::backend::cpu::memory::{LINE, prefetch};
use crate::formula::Flags;

/// How many bytes ahead of a loop its memory is asked for.
pub const DISTANCE: usize = 2048;
/// The bytes that are asked for at once: not many more lines than a core can wait for together.
const BURST: usize = 1536;
/// A piece is at least a few of the widest vectors, and whole pairs of cache lines of any dtype.
const LEAST_PIECE: usize = 2 * LINE;

/// Whether a pass over this many bytes gains. A smaller one is served by the shared cache, which is fast enough.
#[inline]
pub fn pays_for(bytes: usize) -> bool {
    cfg!(target_arch = "x86_64") && bytes > 12 << 20
}

/// One operand of the loop.
#[derive(Clone, Copy)]
pub struct Ahead {
    /// The bytes of an element in the loop.
    pub loop_size: usize,
    /// The memory to ask for while the loop is at its start, and the bytes of an element there. 0 asks for nothing.
    pub upcoming: *const u8,
    pub size: usize,
}

/// Like [`Loop::run`], but it leaves the pointers somewhere along their runs.
///
/// # Safety
/// As for [`Loop::run`], and `ahead` describes the same operands.
#[inline(never)]
pub unsafe fn run(body: &Loop, pointers: &mut [*mut u8], ahead: &[Ahead], len: usize) -> Flags {
    // A piece takes about 100 ns, so each instruction here shows. With a known count, the loops unroll.
    // SAFETY: the caller's.
    unsafe {
        match ahead.len() {
            2 => in_pieces(body, &mut pointers[..2], &ahead[..2], len),
            3 => in_pieces(body, &mut pointers[..3], &ahead[..3], len),
            _ => in_pieces(body, pointers, ahead, len),
        }
    }
}

#[inline(always)]
unsafe fn in_pieces(body: &Loop, pointers: &mut [*mut u8], ahead: &[Ahead], len: usize) -> Flags {
    let bytes: usize = ahead.iter().map(|operand| operand.size).sum();
    let piece = 1usize << (BURST / bytes.max(1)).max(LEAST_PIECE).ilog2();
    let (mut flags, mut done) = (0, 0usize);
    while done < len {
        for &Ahead { upcoming, size, .. } in ahead {
            let mut at = upcoming.wrapping_add(done.wrapping_mul(size));
            if size == 4 && piece == LEAST_PIECE {
                (0..4 * LEAST_PIECE / LINE).for_each(|line| prefetch(at.wrapping_add(line * LINE)));
                continue;
            }
            let end = at.wrapping_add(piece.wrapping_mul(size));
            while at != end {
                prefetch(at);
                prefetch(at.wrapping_add(LINE));
                at = at.wrapping_add(2 * LINE);
            }
        }
        // SAFETY: the caller's; the pointers have moved on by the elements that are done.
        flags |= unsafe { body.run(pointers, piece.min(len.wrapping_sub(done))) };
        for (pointer, operand) in pointers.iter_mut().zip(ahead) {
            *pointer = pointer.wrapping_add(piece.wrapping_mul(operand.loop_size));
        }
        done = done.wrapping_add(piece);
    }
    flags
}
