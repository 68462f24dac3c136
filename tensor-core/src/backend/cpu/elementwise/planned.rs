//! Walks operands of any layout, a tile at a time.

use super::{Aligned, Column, GRAIN, LARGE_TILE, SMALL_TILE, Source, TRANSPOSED_TILE};
use crate::backend::Array;
use crate::backend::cpu::cast::staging;
use crate::backend::cpu::copy::{Grid, tile_copier};
use crate::backend::cpu::loops::Loop;
use crate::backend::cpu::memory::LINE;
use crate::backend::cpu::threads;
use crate::dtype::Kind;
use crate::formula::Flags;
use crate::layout::{Layout, Plan, Tile};
use smallvec::{SmallVec, smallvec};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// From this length on, rows with gaps between them are not copied together, but get a call of the loop each.
const LONG_ROW: usize = 64;
const SCRATCH_BYTES: usize = 48 << 10;

/// How one operand reaches the loop.
struct Port {
    start: *mut u8,
    /// The kind in memory, and the size of an element in the loop.
    kind: &'static Kind,
    loop_size: usize,
    route: Route,
    /// Between a half type and f32.
    conversion: Option<&'static Loop>,
    /// Whether the elements that one call of the loop takes are adjacent in memory.
    dense: bool,
}

// SAFETY: threads write disjoint tiles of the results, and only read the rest.
unsafe impl Sync for Port {}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Direct,
    Zeros,
    Load,
    Store,
    Discard,
}

/// # Safety
/// As for [`run`](super::run).
#[inline(never)]
pub unsafe fn run(body: &Loop, result: &Array, operands: &[Column]) -> Flags {
    let layouts: SmallVec<[Option<&Layout>; 12]> =
        operands.iter().map(|operand| Some(operand.array()?.layout())).collect();
    let mut plan = Plan::new(&layouts, result.layout());
    let has_gaps = |k| plan.column_stride(k) == 1 && ![0, plan.columns()].contains(&plan.row_stride(k));
    let long = if (0..operands.len()).any(has_gaps) { LONG_ROW } else { SMALL_TILE };
    let mut by_row = plan.columns() >= long || plan.columns() == result.numel();
    let (ports, (tiles, largest)) = loop {
        let ports: SmallVec<[Port; 12]> =
            operands.iter().enumerate().map(|(k, operand)| Port::new(operand, &plan, k, by_row)).collect();
        let cut = plan.cut(capacity(&plan, &ports));
        // Only whole rows make one run.
        if by_row || plan.has_whole_rows() {
            break (ports, cut);
        }
        by_row = true;
    };
    for (k, port) in ports.iter().enumerate() {
        if port.route == Route::Load && !port.dense && plan.columns() < SMALL_TILE {
            plan.group_tiles_sharing(k, threads::num_threads());
        }
    }
    let flags = AtomicU32::new(0);
    threads::for_ranges(tiles, GRAIN.div_ceil(largest), &|tiles| {
        let mut scratch = MaybeUninit::<Aligned<SCRATCH_BYTES>>::uninit();
        let mut worker = Worker::new(body, &plan, &ports, by_row, scratch.as_mut_ptr().cast(), largest);
        // SAFETY: the plan's tiles cover each element once, and the blocks have room for the largest.
        plan.walk(tiles, &mut |tile| unsafe { worker.visit(tile) });
        if worker.flags != 0 {
            flags.fetch_or(worker.flags, Relaxed);
        }
    });
    flags.into_inner()
}

/// The most elements in a tile.
fn capacity(plan: &Plan, ports: &[Port]) -> usize {
    let blocks = ports.iter().filter(|port| port.has_block());
    let (count, bytes) = blocks.fold((0, 0), |(count, bytes), port| (count + 1, bytes + port.block_size()));
    // Each block starts on a cache line, and one more line keeps blocks from falling in the same cache set.
    let room = (SCRATCH_BYTES - 2 * LINE * count) / bytes.max(1);
    let most = match count {
        _ if plan.is_transposed() => TRANSPOSED_TILE,
        0 => LARGE_TILE,
        1 => 2 * SMALL_TILE,
        _ => SMALL_TILE,
    };
    most.min(1 << room.ilog2())
}

impl Port {
    fn new(operand: &Column, plan: &Plan, k: usize, by_row: bool) -> Port {
        let kind = operand.array().map_or(operand.kind, Array::kind);
        let staging = (!std::ptr::eq(kind, operand.kind)).then(|| staging(kind));
        let conversion =
            staging.map(|(widen, narrow)| if matches!(operand.source, Source::Result(_)) { narrow } else { widen });
        let dense = plan.column_stride(k) == 1 && (by_row || plan.row_stride(k) == plan.columns());
        let route = match operand.source {
            Source::Input(_) | Source::Result(_) if dense && conversion.is_none() => Route::Direct,
            Source::Input(_) | Source::Number(_) | Source::Overwritten(_) => Route::Load,
            Source::Result(_) => Route::Store,
            Source::Zeros => Route::Zeros,
            Source::Discard => Route::Discard,
        };
        Port { start: operand.start(), kind, loop_size: operand.kind.size, route, conversion, dense }
    }

    fn has_block(&self) -> bool {
        !matches!(self.route, Route::Direct | Route::Zeros)
    }

    /// Bytes per element. Half elements that are scattered are collected behind the block first.
    fn block_size(&self) -> usize {
        self.loop_size + if self.conversion.is_some() && !self.dense { self.kind.size } else { 0 }
    }
}

/// One thread's blocks.
struct Worker<'a> {
    body: &'a Loop,
    plan: &'a Plan,
    ports: &'a [Port],
    by_row: bool,
    largest: usize,
    blocks: SmallVec<[TileBuffer; 12]>,
    pointers: SmallVec<[*mut u8; 16]>,
    flags: Flags,
}

struct TileBuffer {
    start: *mut u8,
    /// The start, rows and columns of the tile that it holds, so that a broadcast input is loaded once.
    holds: (usize, usize, usize),
}

impl<'a> Worker<'a> {
    fn new(body: &'a Loop, plan: &'a Plan, ports: &'a [Port], by_row: bool, scratch: *mut u8, largest: usize) -> Self {
        let mut used = 0;
        let block = |port: &Port| {
            let start = scratch.wrapping_add(used);
            used += if port.has_block() { (largest * port.block_size()).next_multiple_of(LINE) + LINE } else { 0 };
            TileBuffer { start, holds: (0, 0, 0) }
        };
        let (blocks, pointers) = (ports.iter().map(block).collect(), smallvec![scratch; ports.len()]);
        assert!(used <= SCRATCH_BYTES);
        Worker { body, plan, ports, by_row, largest, blocks, pointers, flags: 0 }
    }

    /// # Safety
    /// The tile is the plan's, and no other thread has it.
    unsafe fn visit(&mut self, tile: &Tile) {
        let (plan, ports) = (self.plan, self.ports);
        for (k, port) in ports.iter().enumerate().filter(|(_, port)| port.route == Route::Load) {
            let holds = (tile.starts[k], tile.rows, tile.columns);
            if std::mem::replace(&mut self.blocks[k].holds, holds) != holds {
                // SAFETY: the caller's.
                unsafe { self.transfer(k, port, tile) };
            }
        }
        let (calls, len) = self.runs(tile);
        let (pointers, blocks) = (&mut self.pointers[..], &self.blocks[..]);
        for row in 0..calls {
            for (k, port) in ports.iter().enumerate() {
                pointers[k] = match port.route {
                    Route::Direct => {
                        port.start.wrapping_add((tile.starts[k] + row * plan.row_stride(k)) * port.loop_size)
                    }
                    Route::Zeros => port.start,
                    _ => blocks[k].start.wrapping_add(row * len * port.loop_size),
                };
            }
            // SAFETY: each pointer has `len` elements of this tile. A result that overwrites an input
            // is apart from that input's block.
            self.flags |= unsafe { self.body.run(pointers, len) };
        }
        for (k, port) in ports.iter().enumerate().filter(|(_, port)| port.route == Route::Store) {
            // SAFETY: the caller's.
            unsafe { self.transfer(k, port, tile) };
        }
    }

    /// How many calls of a loop cover the tile, and their length.
    fn runs(&self, tile: &Tile) -> (usize, usize) {
        if self.by_row { (tile.rows, tile.columns) } else { (1, tile.rows * tile.columns) }
    }

    /// Moves a tile from memory to its block, or back for a result.
    ///
    /// # Safety
    /// As for [`visit`](Self::visit).
    unsafe fn transfer(&self, k: usize, port: &Port, tile: &Tile) {
        let (block, size, loads) = (self.blocks[k].start, port.kind.size, port.route == Route::Load);
        let start = port.start.wrapping_add(tile.starts[k] * size);
        let memory = Grid { start, row: self.plan.row_stride(k), column: self.plan.column_stride(k) };
        // SAFETY: `memory` is the tile, and the block has `block_size` bytes for each of its elements.
        unsafe {
            let copy = |start| {
                let packed = Grid { start, row: tile.columns, column: 1 };
                let (from, to) = if loads { (memory, packed) } else { (packed, memory) };
                tile_copier(port.kind.size)(from, to, tile.rows, tile.columns);
            };
            let Some(conversion) = port.conversion else { return copy(block) };
            let convert = |half, wide, len| conversion.run(&if loads { [half, wide] } else { [wide, half] }, len);
            let packed = block.wrapping_add(self.largest * port.loop_size);
            if port.dense {
                let (calls, len) = self.runs(tile);
                for row in 0..calls {
                    convert(start.add(row * memory.row * size), block.add(row * len * port.loop_size), len);
                }
            } else if loads {
                copy(packed);
                convert(packed, block, tile.rows * tile.columns);
            } else {
                convert(packed, block, tile.rows * tile.columns);
                copy(packed);
            }
        }
    }
}
