//! One thread's share of a routine.

use super::machine::{self, Bound, CHUNK, Instruction, LANES};
use super::plan::{Id, Stage, Step, Storage};
use super::tile_loops::{Place, Terms};
use super::{GRAIN, Job, PIECE};
use crate::backend::check::OF_DIVISOR;
use crate::backend::cpu::cast::staging;
use crate::backend::cpu::copy::{Grid, tile_copier};
use crate::backend::cpu::loops::Loop;
use crate::backend::cpu::memory::LINE;
use crate::backend::cpu::threads;
use crate::backend::routine::length;
use crate::backend::routine::schedule::Class;
use crate::error::{Error, ErrorKind};
use crate::formula::ZERO_DIVISOR;
use smallvec::{SmallVec, smallvec};
use std::cell::RefCell;
use std::sync::PoisonError;

/// A thread keeps its memory for the next call, unless it has more bytes than this.
const MOST_KEPT: usize = 2 << 20;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[allow(dead_code, reason = "it is read through pointers")] [u8; LINE]);

thread_local! {
    /// Always initialised, so the machine may read the lanes past a short run.
    static MEMORY: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
struct Slot {
    /// Where the buffer is for the piece at column 0, and the bytes by which a later column moves it.
    place: Place,
    moves: usize,
    size: usize,
    /// Its own memory, which `place` may have left for an operand's.
    own: (Place, usize),
    /// Which tile of an input was last copied to it.
    holds: (usize, usize, usize),
}

pub struct Worker<'a> {
    job: &'a Job<'a>,
    part: usize,
    slots: SmallVec<[Slot; 40]>,
    /// A tile for narrow floats that are not adjacent.
    staged: *mut u8,
    /// The current group, and each operand's first element in it.
    group: usize,
    starts: SmallVec<[*mut u8; 8]>,
    /// The current tile.
    rows: usize,
    column: usize,
    columns: usize,
}

// SAFETY: helpers only read the worker that they help, and write the values of their own pieces.
unsafe impl Sync for Worker<'_> {}

impl<'a> Worker<'a> {
    /// Runs `work` with a worker, unless it gets no memory. One that `helps` another takes on that one's group.
    ///
    /// # Safety
    /// The job's operands are as its plan was made for. No other worker has this part, or the pieces that it is given.
    pub unsafe fn with(job: &'a Job<'a>, part: usize, helps: Option<&Worker>, work: &mut dyn FnMut(&mut Worker)) {
        let (plan, len) = (job.plan, job.space.len());
        // A row's last piece may be longer. What is past a buffer's end takes the overrun of the machine and of a spread.
        let pitch = if job.pieces == 1 { len } else { (job.piece + LANES).next_multiple_of(LINE) };
        let padded = |count: usize| (count + LANES).next_multiple_of(LINE);
        let is_helped = job.shares_rows && helps.is_none();
        let tile = if is_helped { 0 } else { padded(job.group * pitch) };
        let partials = if job.pieces == 1 { 0 } else { padded(job.group * job.pieces) };
        let shared = |count: usize| if helps.is_some() { 0 } else { count };
        let counts = [
            shared(padded(job.group)),
            shared(partials),
            tile,
            tile,
            padded(job.group * len),
            LANES.next_multiple_of(LINE),
        ];
        let mut bases = [0; 7];
        (0..6).for_each(|region| bases[region + 1] = bases[region] + counts[region] * plan.widths[region]);
        let lines = (bases[6] + 2 * tile.max(padded(job.group)) + CHUNK) / LINE;
        let mut memory = MEMORY.try_with(|all| all.borrow_mut().pop()).ok().flatten().unwrap_or_default();
        let mut slots = SmallVec::<[Slot; 40]>::new();
        if memory.try_reserve_exact(lines.saturating_sub(memory.len())).is_err()
            || slots.try_reserve_exact(plan.buffers.len()).is_err()
        {
            let error = Error::new(ErrorKind::Memory, format!("can't allocate {} bytes of scratch", lines * LINE));
            return *job.refused.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
        }
        memory.resize(memory.len().max(lines), Line([0; LINE]));
        let base = memory.as_mut_ptr().cast::<u8>();

        for (id, buffer) in plan.buffers.iter().enumerate() {
            let (size, region) = (buffer.dtype.size(), buffer.storage.region());
            let start = base.wrapping_add(bases[region] + buffer.offset * counts[region]);
            let (start, row, moves) = match &buffer.storage {
                Storage::Constant(bits) => (bits.as_ptr().cast_mut(), 0, 0),
                Storage::Uniform | Storage::Spill => (start, 0, 0),
                Storage::PerRow => (start, size, 0),
                Storage::Partial => (start, job.pieces * size, 0),
                Storage::Tile | Storage::Lasting => (start, pitch * size, 0),
                Storage::Kept => (start, len * size, size),
            };
            let place = Place { start, row };
            let own = Slot { place, moves, size, own: (place, moves), holds: (0, 0, 0) };
            slots.push(helps.filter(|_| region < 2).map_or(own, |helped| helped.slots[id]));
        }
        let starts = helps
            .map_or_else(|| job.operands.iter().map(|operand| operand.start).collect(), |helped| helped.starts.clone());
        let (staged, group) = (base.wrapping_add(bases[6]), helps.map_or(0, |helped| helped.group));
        let mut worker = Worker { job, part, slots, staged, group, starts, rows: job.group, column: 0, columns: pitch };
        for over in [Class::Uniform, Class::PerRow, Class::Element] {
            if if over == Class::Element { !is_helped } else { helps.is_none() } {
                // SAFETY: the caller's.
                unsafe { worker.steps(&plan.prologue[over as usize], over) };
            }
        }
        worker.rows = helps.map_or(0, |helped| helped.rows);
        work(&mut worker);
        if memory.len() * LINE <= MOST_KEPT {
            _ = MEMORY.try_with(|all| all.borrow_mut().push(memory));
        }
    }

    /// # Safety
    /// No other worker has this group.
    pub unsafe fn group(&mut self, group: usize) {
        let Job { space, operands, .. } = self.job;
        let across = space.sizes[1].div_ceil(self.job.group);
        let (first, mut rest) = if space.sizes.len() == 2 { (group, 0) } else { (group % across, group / across) };
        let first = first * self.job.group;
        (self.group, self.rows) = (group, self.job.group.min(space.sizes[1] - first));
        for (k, (start, operand)) in self.starts.iter_mut().zip(operands).enumerate() {
            let total = operand.total.map_or(0, |(_, bytes)| self.part * bytes);
            *start = operand.start.wrapping_add(total + first * space.stride(1, k) * operand.kind.size);
        }
        for (axis, &size) in space.sizes.iter().enumerate().skip(2) {
            for (k, (start, operand)) in self.starts.iter_mut().zip(operands).enumerate() {
                *start = start.wrapping_add(rest % size * space.stride(axis, k) * operand.kind.size);
            }
            rest /= size;
        }
        // SAFETY: the caller's.
        unsafe {
            for stage in &self.job.plan.stages {
                match stage.over {
                    _ if stage.guard.is_some_and(|(id, wanted)| !self.holds_anywhere(id, wanted)) => {}
                    Class::Element => self.pass(stage),
                    over => self.steps(&stage.steps, over),
                }
            }
        }
    }

    unsafe fn holds_anywhere(&self, id: Id, wanted: bool) -> bool {
        let Place { start, row } = self.slots[id].place;
        // SAFETY: the buffer has a bool for each row, or one for all.
        let flags = unsafe { std::slice::from_raw_parts(start, if row == 0 { 1 } else { self.rows }) };
        flags.iter().fold(0, |found, flag| found | flag ^ u8::from(!wanted)) != 0
    }

    unsafe fn pass(&mut self, stage: &Stage) {
        let job = self.job;
        let pieces = |worker: &mut Worker, pieces: std::ops::Range<usize>| {
            for piece in pieces {
                worker.column = piece * job.piece;
                worker.columns = if piece + 1 == job.pieces { job.space.len() - worker.column } else { job.piece };
                // SAFETY: the caller's, and each piece has one worker.
                unsafe { worker.steps(&stage.steps, Class::Element) };
            }
        };
        if job.shares_rows {
            let this = &*self;
            // SAFETY: as above.
            threads::for_ranges(job.pieces, GRAIN / PIECE, &|own| unsafe {
                Worker::with(job, 0, Some(this), &mut |helper| pieces(helper, own.clone()))
            });
        } else {
            pieces(self, 0..job.pieces);
        }
        self.column = 0;
        for step in stage.steps.iter().filter(|_| job.pieces > 1) {
            let &Step::Fold { partial, again, to, .. } = step else { continue };
            let (Slot { place: all, size, .. }, mut count) = (self.slots[partial], job.pieces);
            let fold = |first: usize, columns, to| {
                let a = Place { start: all.start.wrapping_add(first * size), ..all };
                // SAFETY: each row has `count` partial results, and a result is written after its terms are read.
                unsafe { again(Terms { a, b: Place::NOWHERE, to, rows: self.rows, columns }) }
            };
            while count > PIECE {
                for (k, first) in (0..count).step_by(PIECE).enumerate() {
                    fold(first, PIECE.min(count - first), Place { start: all.start.wrapping_add(k * size), ..all });
                }
                count = count.div_ceil(PIECE);
            }
            fold(0, count, self.slots[to].place);
        }
    }

    #[inline(always)]
    fn place(&self, id: Id) -> Place {
        let Slot { place, moves, .. } = self.slots[id];
        Place { start: place.start.wrapping_add(self.column.wrapping_mul(moves)), ..place }
    }

    /// An operand's elements in the current tile. Values of rows are the columns of a tile with one row.
    #[inline(always)]
    fn grid(&self, k: usize, over: Class) -> Grid {
        let (space, start) = (&self.job.space, self.starts[k]);
        if over != Class::Element {
            return Grid { start, row: 0, column: space.stride(1, k) };
        }
        let (row, column) = (space.stride(1, k), space.stride(0, k));
        Grid { start: start.wrapping_add(self.column * column * self.job.operands[k].kind.size), row, column }
    }

    /// Points a buffer at an operand if it can, and else at its own memory. Returns whether it could.
    #[inline(always)]
    fn point(&mut self, id: Id, k: usize, over: Class, [rows, columns]: [usize; 2]) -> bool {
        let (operand, slot) = (&self.job.operands[k], &mut self.slots[id]);
        let is_long = over == Class::Uniform || LANES <= if self.job.packed { rows * columns } else { columns };
        let row = if over == Class::Uniform { 0 } else { self.job.space.stride(1, k) * slot.size };
        let direct = (Place { start: self.starts[k], row }, if over == Class::Element { slot.size } else { 0 });
        (slot.place, slot.moves) = if operand.is_direct && is_long { direct } else { slot.own };
        operand.is_direct && is_long
    }

    /// Copies a tile between a buffer and an operand, which may be of a narrow float.
    unsafe fn transfer(&self, id: Id, k: usize, over: Class, [rows, columns]: [usize; 2], loads: bool) {
        let (kind, memory, place, size) =
            (self.job.operands[k].kind, self.grid(k, over), self.place(id), self.slots[id].size);
        // SAFETY: the caller's; `staged` has room for a tile of any narrow float.
        unsafe {
            let copy = |start, row| {
                let own = Grid { start, row, column: 1 };
                if loads {
                    tile_copier(kind.size)(memory, own, rows, columns)
                } else {
                    tile_copier(kind.size)(own, memory, rows, columns)
                }
            };
            if !kind.is_narrow {
                return copy(place.start, place.row / size);
            }
            let is_adjacent = memory.column == 1 && (columns >= LANES || memory.row == columns);
            let (start, row) = if is_adjacent { (memory.start, memory.row) } else { (self.staged, columns) };
            let (narrow, wide) = ((Place { start, row: row * kind.size }, kind.size), (place, size));
            if loads {
                (!is_adjacent).then(|| copy(start, row));
                call(&staging(kind).0, &[narrow, wide], rows, columns);
            } else {
                call(&staging(kind).1, &[wide, narrow], rows, columns);
                (!is_adjacent).then(|| copy(start, row));
            }
        }
    }

    /// # Safety
    /// The steps are the plan's for this class, and those before them have run.
    unsafe fn steps(&mut self, steps: &[Step], over: Class) {
        let job = self.job;
        let shape @ [rows, columns] = [[1, 1], [1, self.rows], [self.rows, self.columns]][over as usize];
        let terms = |this: &Self, (a, b): (Id, Option<Id>), to| Terms {
            a: this.place(a),
            b: b.map_or(Place::NOWHERE, |b| this.place(b)),
            to,
            rows,
            columns,
        };
        // SAFETY: the caller's. Each buffer has the tile, and a step writes none that it reads.
        unsafe {
            for step in steps {
                match *step {
                    Step::Fold { block, terms: factors, partial, to, .. } => {
                        let Slot { place, size, .. } = self.slots[if job.pieces == 1 { to } else { partial }];
                        block(terms(
                            self,
                            factors,
                            Place { start: place.start.wrapping_add(self.column / PIECE * size), ..place },
                        ));
                    }
                    Step::Pick { row, index, taken, to } => self.pick([row, index, taken, to]),
                    _ if columns == 0 => {}
                    Step::Run { is_f64, assembled: ref code, .. } => {
                        self.run(is_f64, code, if job.packed { [1, rows * columns] } else { shape })
                    }
                    Step::Call { ref body, ref operands } => {
                        let mut places = SmallVec::<[_; 4]>::new();
                        operands.iter().for_each(|&id| places.push((self.place(id), self.slots[id].size)));
                        if call(body, &places, rows, columns) & ZERO_DIVISOR != 0 {
                            job.report(OF_DIVISOR, 0);
                        }
                    }
                    Step::Load { input, to } => {
                        let tile = (self.grid(input, over).start.addr(), rows, columns);
                        if !self.point(to, input, over, shape)
                            && std::mem::replace(&mut self.slots[to].holds, tile) != tile
                        {
                            self.transfer(to, input, over, shape, true);
                        }
                    }
                    Step::BindResult { result, buffer } => {
                        _ = self.point(buffer, job.first_result + result, over, shape)
                    }
                    Step::Store { from, result } => {
                        if self.place(from).start != self.grid(job.first_result + result, over).start {
                            self.transfer(from, job.first_result + result, over, shape, false);
                        }
                    }
                    Step::Add { terms: factors, result } => {
                        let (k, size) = (job.first_result + result, self.slots[factors.0].size);
                        let (operand, floats) =
                            (&job.operands[k], 1 + usize::from(job.operands[k].kind.dtype.is_complex()));
                        let to =
                            Place { start: self.grid(k, over).start, row: job.space.stride(1, k) * operand.kind.size };
                        let mut all = Terms { columns: columns * floats, ..terms(self, factors, to) };
                        if over == Class::PerRow && to.row != operand.kind.size {
                            (all.rows, all.columns, all.a.row, all.b.row) = (columns, floats, size, size);
                        }
                        operand.total.expect("the result is summed").0(all);
                    }
                    Step::Spread { block, from, to } => block(terms(self, (from, None), self.place(to))),
                    Step::Len(to) => {
                        let bits = length(job.space.len(), job.plan.buffers[to].dtype);
                        self.place(to).start.copy_from_nonoverlapping(bits.as_ptr(), self.slots[to].size);
                    }
                    Step::Clear(to) => self.place(to).start.write_bytes(0, columns * self.slots[to].size),
                    Step::Positions(to) => {
                        for row in 0..rows {
                            let positions = std::slice::from_raw_parts_mut(self.place(to).at::<i64>(row), columns);
                            positions.iter_mut().zip(self.column as i64..).for_each(|(to, position)| *to = position);
                        }
                    }
                    Step::OneHot { index, to } => {
                        let (index, to) = (self.place(index), self.place(to));
                        let (runs, run) = if to.row == columns { (1, rows * columns) } else { (rows, columns) };
                        (0..runs).for_each(|row| to.at::<u8>(row).write_bytes(0, run));
                        for row in 0..rows {
                            let column = index.at::<u64>(row).read().wrapping_sub(self.column as u64);
                            (column < columns as u64).then(|| to.at::<u8>(row).add(column as usize).write(1));
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn run(&self, is_f64: bool, code: &[Instruction<(Id, usize)>], [rows, columns]: [usize; 2]) {
        let mut bound = SmallVec::<[Bound; 24]>::new();
        let operand = |(id, step): (Id, usize)| {
            let Place { start, row } = self.place(id);
            machine::Operand { start, row, step }
        };
        for instruction in code {
            bound.push(instruction.with([operand(instruction.operands[0]), operand(instruction.operands[1])]));
        }
        // SAFETY: the caller's; only a buffer's own memory, which is padded, has a short run.
        unsafe { machine::run(is_f64, &mut bound, rows, columns) }
    }

    unsafe fn pick(&self, ids: [Id; 4]) {
        let ([from, index, taken, to], size) = (ids.map(|id| self.place(id)), self.slots[ids[3]].size);
        for row in 0..self.rows {
            // SAFETY: the caller's, and the column is in the tile.
            unsafe {
                let (at, to) = (index.at::<u64>(row).read(), to.at::<u8>(row));
                let column = at.wrapping_sub(self.column as u64);
                if column < self.columns as u64 {
                    let from = from.at::<u8>(row).add(column as usize * size);
                    if size == 4 {
                        to.copy_from_nonoverlapping(from, 4)
                    } else {
                        to.copy_from_nonoverlapping(from, size)
                    }
                } else if self.column == 0 && at >= self.job.space.len() as u64 {
                    to.write_bytes(0, size);
                    (taken.at::<u8>(row).read() != 0).then(|| self.job.report(OF_DIVISOR + 1 + self.group, at));
                }
            }
        }
    }
}

/// Runs a loop over a tile. Each place comes with the bytes of its elements.
#[inline(always)]
unsafe fn call(body: &Loop, places: &[(Place, usize)], rows: usize, columns: usize) -> u32 {
    let is_one_run = places.iter().all(|(place, size)| place.row == columns * size);
    let ((runs, len), mut flags) = (if is_one_run { (1, rows * columns) } else { (rows, columns) }, 0);
    let mut pointers: SmallVec<[*mut u8; 4]> = smallvec![std::ptr::null_mut(); places.len()];
    for run in 0..runs {
        pointers.iter_mut().zip(places).for_each(|(pointer, (place, _))| *pointer = place.at(run));
        // SAFETY: the caller's.
        flags |= unsafe { body.run(&pointers, len) };
    }
    flags
}
