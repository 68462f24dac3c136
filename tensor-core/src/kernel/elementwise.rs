//! Runs a dense loop over operands of any layout.
//!
//! A loop only ever sees dense runs of its compute dtypes. Whatever is broadcast, strided, of a half
//! type or updated in place passes through a block on the stack, which stays in the L1 cache.

use super::copy::Grid;
use super::loops::{Flags, Loop};
use super::threads::{self, Shared};
use super::{Array, Bits, Kind};
use crate::layout::{Layout, Plan, Tile};
use smallvec::{SmallVec, smallvec};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The most elements in a tile: with no blocks or a transposed operand, and else.
const LARGE_TILE: usize = 4096;
const SMALL_TILE: usize = 1024;
/// From this length on, a loop is called once per row and not once per tile.
const LONG_ROW: usize = 64;
/// The fewest elements that are worth another thread.
pub const GRAIN: usize = 8192;
const SCRATCH_BYTES: usize = 48 << 10;

#[repr(align(64))]
struct Aligned<const N: usize>(MaybeUninit<[u8; N]>);

static ZEROS: Aligned<{ LARGE_TILE * size_of::<Bits>() }> = Aligned(MaybeUninit::zeroed());

/// Where an operand's elements come from or go to.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// An input, which is broadcast.
    Input(&'a Array),
    /// An input whose elements a result overwrites, each in its place.
    Overwritten(&'a Array),
    /// An input that is one value of the loop's dtype.
    Number(&'a Bits),
    /// An input that does not matter.
    Zeros,
    Result(&'a Array),
    /// A result that nobody wants.
    Discard,
}

#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub source: Source<'a>,
    /// What the loop takes: the array's kind, or f32 for a half type.
    pub kind: &'static Kind,
}

impl<'a> Operand<'a> {
    #[inline]
    fn array(&self) -> Option<&'a Array> {
        match self.source {
            Source::Input(array) | Source::Overwritten(array) | Source::Result(array) => Some(array),
            Source::Number(_) | Source::Zeros | Source::Discard => None,
        }
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        match (self.source, self.array()) {
            (_, Some(array)) => array.as_mut_ptr(),
            (Source::Number(bits), _) => bits.as_ptr().cast_mut(),
            _ => ZEROS.0.as_ptr().cast_mut().cast(),
        }
    }
}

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

/// Runs `body` over the shape of `result`, which is one of the operands.
///
/// # Safety
/// `body` takes exactly these operands with these kinds. Each input broadcasts to the results' shape.
/// The results have disjoint layouts, and nothing else reads or writes them meanwhile.
#[inline]
pub unsafe fn run(body: &Loop, result: &Array, operands: &[Operand]) -> Flags {
    // SAFETY: the caller's.
    match result.numel() {
        0 => 0,
        len => unsafe {
            let fast = if len <= LARGE_TILE { run_small(body, len, operands) } else { run_dense(body, len, operands) };
            fast.unwrap_or_else(|| run_planned(body, result, operands))
        },
    }
}

/// # Safety
/// As for [`run`].
#[inline(never)]
unsafe fn run_planned(body: &Loop, result: &Array, operands: &[Operand]) -> Flags {
    let layouts: SmallVec<[Option<&Layout>; 12]> =
        operands.iter().map(|operand| Some(operand.array()?.layout())).collect();
    let mut plan = Plan::new(&layouts, result.layout());
    let by_row = plan.columns() >= LONG_ROW || plan.columns() == result.numel();
    let ports: SmallVec<[Port; 12]> =
        operands.iter().enumerate().map(|(k, operand)| Port::new(operand, &plan, k, by_row)).collect();
    let blocks = ports.iter().filter(|port| port.has_block());
    let (count, bytes) = blocks.fold((0, 0), |(count, bytes), port| (count + 1, bytes + port.block_size()));
    // Each block starts on a cache line, and one more line keeps blocks from falling in the same cache set.
    let room = (SCRATCH_BYTES - 128 * count) / bytes.max(1);
    let most = if count == 0 || plan.is_transposed() { LARGE_TILE } else { SMALL_TILE };
    let (tiles, largest) = plan.cut(most.min(1 << room.ilog2()));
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

/// Skips the planner where all operands are dense arrays. What another core must fetch before it can help
/// is then a few cache lines, and the cuts fall on cache lines of the widest operand.
///
/// # Safety
/// As for [`run`].
#[inline(never)]
unsafe fn run_dense(body: &Loop, len: usize, operands: &[Operand]) -> Option<Flags> {
    const MOST: usize = 4;
    if operands.len() > MOST {
        return None;
    }
    let (mut starts, mut sizes) = ([const { Shared(std::ptr::null_mut()) }; MOST], [0u8; MOST]);
    let (mut head, mut widest) = (0, 0);
    for (k, Operand { source, kind }) in operands.iter().enumerate() {
        let (Source::Input(array) | Source::Result(array)) = source else { return None };
        if array.numel() != len || !array.layout().is_contiguous() || !std::ptr::eq(array.kind(), *kind) {
            return None;
        }
        (starts[k], sizes[k]) = (Shared(array.as_mut_ptr()), kind.size as u8);
        if kind.size >= widest {
            (head, widest) = (array.as_ptr().align_offset(64) / kind.size, kind.size);
        }
    }
    let flags = AtomicU32::new(0);
    let (tiles, found) = ((len - head).div_ceil(LARGE_TILE), &flags);
    threads::for_ranges(tiles, GRAIN / LARGE_TILE, &move |tiles| {
        let run = |from: usize, to: usize| {
            let pointers: [_; MOST] =
                std::array::from_fn(|k| starts[k].get().wrapping_add(from * usize::from(sizes[k])));
            // SAFETY: the runs cover each element once.
            match unsafe { body.run(&pointers, to - from) } {
                0 => {}
                flags => _ = found.fetch_or(flags, Relaxed),
            }
        };
        if tiles.start == 0 {
            run(0, head);
        }
        tiles.map(|tile| head + tile * LARGE_TILE).for_each(|from| run(from, len.min(from + LARGE_TILE)));
    });
    Some(flags.into_inner())
}

/// Skips the planner for a few contiguous elements, where it would take most of the time.
///
/// # Safety
/// As for [`run`].
#[inline(never)]
unsafe fn run_small(body: &Loop, len: usize, operands: &[Operand]) -> Option<Flags> {
    const BLOCK: usize = 384;
    const MOST: usize = 8;
    let mut scratch = MaybeUninit::<Aligned<{ MOST * BLOCK }>>::uninit();
    let mut pointers = [std::ptr::null_mut(); MOST];
    if operands.len() > MOST {
        return None;
    }
    for (k, operand) in operands.iter().enumerate() {
        let (start, kind) = (operand.start(), operand.kind);
        let dense = |array: &Array| array.numel() == len && array.layout().is_contiguous();
        // The step of the copy into a block, if the operand needs one.
        let copied = match operand.source {
            _ if operand.array().is_some_and(|array| !std::ptr::eq(array.kind(), kind)) => return None,
            Source::Input(array) | Source::Result(array) if dense(array) => None,
            Source::Zeros => None,
            Source::Overwritten(array) if dense(array) => Some(1),
            Source::Input(array) if array.layout().end() == array.layout().offset() + 1 => Some(0),
            Source::Number(_) | Source::Discard => Some(0),
            _ => return None,
        };
        pointers[k] = start;
        if let Some(column) = copied {
            if len * kind.size > BLOCK {
                return None;
            }
            pointers[k] = scratch.as_mut_ptr().cast::<u8>().wrapping_add(k * BLOCK);
            // SAFETY: the block has room for `len` elements, and `start` has `len` of them or, with step 0, one.
            unsafe {
                (kind.copy)(Grid { start, row: 0, column }, Grid { start: pointers[k], row: 0, column: 1 }, 1, len)
            };
        }
    }
    // SAFETY: each pointer has `len` elements, and an input that is overwritten was copied.
    Some(unsafe { body.run(&pointers, len) })
}

impl Port {
    fn new(operand: &Operand, plan: &Plan, k: usize, by_row: bool) -> Port {
        let kind = operand.array().map_or(operand.kind, Array::kind);
        let staging = kind.staging.as_ref().filter(|_| !std::ptr::eq(kind, operand.kind));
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
    blocks: SmallVec<[Block; 12]>,
    pointers: SmallVec<[*mut u8; 12]>,
    flags: Flags,
}

struct Block {
    start: *mut u8,
    /// The start, rows and columns of the tile that it holds, so that a broadcast input is loaded once.
    holds: (usize, usize, usize),
}

impl<'a> Worker<'a> {
    fn new(body: &'a Loop, plan: &'a Plan, ports: &'a [Port], by_row: bool, scratch: *mut u8, largest: usize) -> Self {
        let mut used = 0;
        let block = |port: &Port| {
            let start = scratch.wrapping_add(used);
            used += if port.has_block() { (largest * port.block_size()).next_multiple_of(64) + 64 } else { 0 };
            Block { start, holds: (0, 0, 0) }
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
                (port.kind.copy)(from, to, tile.rows, tile.columns);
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
