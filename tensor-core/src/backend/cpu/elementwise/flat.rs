//! Runs a loop over operands that are each contiguous or one value, as most are. That needs no plan.

use super::{Aligned, Column, GRAIN, LARGE_TILE, SMALL_TILE, Source};
use crate::backend::Array;
use crate::backend::cpu::cast::staging;
use crate::backend::cpu::copy::{Grid, tile_copier};
use crate::backend::cpu::loops::Loop;
use crate::backend::cpu::memory::LINE;
use crate::backend::cpu::threads;
use crate::dtype::Kind;
use crate::formula::Flags;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

const MOST_OPERANDS: usize = 16;
const SCRATCH_BYTES: usize = 24 << 10;

/// How one operand reaches the loop.
#[derive(Clone, Copy)]
struct Port {
    start: *mut u8,
    /// The kind in memory.
    kind: &'static Kind,
    /// The bytes of an element in the loop, and from one element to the next in memory.
    loop_size: u8,
    step: u8,
    route: Route,
}

// SAFETY: threads write disjoint tiles of the results, and only read the rest.
unsafe impl Sync for Port {}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Direct,
    /// The rest pass through a block.
    Repeated,
    Copied,
    Widened,
    Narrowed,
    Discarded,
}

impl Port {
    #[inline(always)]
    fn new(operand: &Column, len: usize) -> Option<Port> {
        let kind = operand.array().map_or(operand.kind, Array::kind);
        let is_staged = !std::ptr::eq(kind, operand.kind);
        let is_dense = |array: &Array| array.numel() == len && array.layout().is_contiguous();
        let (route, step) = match operand.source {
            Source::Result(array) if is_dense(array) => {
                (if is_staged { Route::Narrowed } else { Route::Direct }, kind.size)
            }
            Source::Input(array) | Source::Overwritten(array) if is_staged && is_dense(array) => {
                (Route::Widened, kind.size)
            }
            Source::Input(array) if is_dense(array) => (Route::Direct, kind.size),
            Source::Overwritten(array) if is_dense(array) => (Route::Copied, kind.size),
            Source::Input(array) if !is_staged && array.layout().end() == array.layout().offset() + 1 => {
                (Route::Repeated, 0)
            }
            Source::Number(_) => (Route::Repeated, 0),
            Source::Zeros => (Route::Direct, 0),
            Source::Discard => (Route::Discarded, 0),
            _ => return None,
        };
        Some(Port { start: operand.start(), kind, loop_size: operand.kind.size as u8, step: step as u8, route })
    }

    #[inline(always)]
    fn at(&self, index: usize) -> *mut u8 {
        self.start.wrapping_add(index.wrapping_mul(self.step.into()))
    }
}

/// `None` if the operands need the planner after all.
///
/// # Safety
/// As for [`run`](super::run), with `len` elements in each result.
#[inline(never)]
pub unsafe fn run(body: &Loop, len: usize, operands: &[Column]) -> Option<Flags> {
    let mut ports = [MaybeUninit::<Port>::uninit(); MOST_OPERANDS];
    let (ports, mut block_bytes) = (ports.get_mut(..operands.len())?, 0);
    for (slot, operand) in ports.iter_mut().zip(operands) {
        let port = slot.write(Port::new(operand, len)?);
        block_bytes += if port.route == Route::Direct { 0 } else { usize::from(port.loop_size) };
    }
    // SAFETY: each was just written.
    let ports = unsafe { ports.assume_init_ref() };
    // Each block starts on a cache line, and one more line keeps blocks from falling in the same cache set.
    let room = (SCRATCH_BYTES - 2 * LINE * MOST_OPERANDS) >> block_bytes.next_power_of_two().ilog2();
    let tile = if block_bytes == 0 { LARGE_TILE } else { SMALL_TILE.min(1 << room.ilog2()) };
    if len <= tile {
        // SAFETY: the caller's.
        return Some(unsafe { visit(body, ports, (0, len), len) });
    }

    // The cuts fall on cache lines of the widest operand, or else of the result.
    let widest = ports.iter().max_by_key(|port| port.step)?;
    let head = widest.start.align_offset(LINE) / usize::from(widest.step);
    let (flags, tiles) = (&AtomicU32::new(0), (len - head).div_ceil(tile));
    threads::for_ranges(tiles, GRAIN / tile, &move |tiles| {
        let (from, to) = (head + tiles.start * tile, len.min(head + tiles.end * tile));
        // SAFETY: the caller's; the head and the ranges cover each element once.
        let found = unsafe {
            let first = if tiles.start == 0 && head > 0 { visit(body, ports, (0, head), head) } else { 0 };
            first | visit(body, ports, (from, to), tile)
        };
        if found != 0 {
            flags.fetch_or(found, Relaxed);
        }
    });
    Some(flags.load(Relaxed))
}

/// Computes the elements `from..to`, a `tile` at a time.
///
/// # Safety
/// As for [`run`]; no other thread has these elements, and the blocks of a tile fit [`SCRATCH_BYTES`].
#[inline(never)]
unsafe fn visit(body: &Loop, ports: &[Port], (mut from, to): (usize, usize), tile: usize) -> Flags {
    let mut scratch = MaybeUninit::<Aligned<SCRATCH_BYTES>>::uninit();
    let (mut pointers, mut free) = ([std::ptr::null_mut(); MOST_OPERANDS], scratch.as_mut_ptr().cast::<u8>());
    let mut flags = 0;
    // SAFETY: the caller's. Each pointer has `len` elements, and an input that is overwritten is copied first.
    unsafe {
        for (port, block) in ports.iter().zip(&mut pointers).filter(|(port, _)| port.route != Route::Direct) {
            *block = free;
            free = free.add((tile * usize::from(port.loop_size)).next_multiple_of(LINE) + LINE);
            if port.route == Route::Repeated {
                let value = Grid { start: port.start, row: 0, column: 0 };
                tile_copier(port.kind.size)(value, Grid { start: *block, row: 0, column: 1 }, 1, tile.min(to - from));
            }
        }
        while from < to {
            let len = tile.min(to - from);
            for (port, pointer) in ports.iter().zip(&mut pointers) {
                match port.route {
                    Route::Direct => *pointer = port.at(from),
                    Route::Copied => pointer.copy_from_nonoverlapping(port.at(from), len * usize::from(port.step)),
                    Route::Widened => _ = staging(port.kind).0.run(&[port.at(from), *pointer], len),
                    Route::Repeated | Route::Narrowed | Route::Discarded => {}
                }
            }
            flags |= body.run(&pointers, len);
            for (port, &block) in ports.iter().zip(&pointers).filter(|(port, _)| port.route == Route::Narrowed) {
                staging(port.kind).1.run(&[block, port.at(from)], len);
            }
            from += len;
        }
    }
    flags
}
