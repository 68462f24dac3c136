//! How the rows of one call are dealt to threads, groups and launches.
//!
//! The order of a row's sums follows from its length and its layout, and never from the number of rows. The constants
//! were measured on an H100.

use super::super::Feed;
use super::super::driver::GROUP;
use super::{Rows, is_abreast};

/// The elements of a thread's batch, and the least of a row that has such batches.
const BATCH: usize = 16;
pub const LONG: usize = 64;
/// The longest row that stays in a group's registers.
pub const HELD: usize = GROUP * BATCH;
/// The groups that fill a card, with two on each multiprocessor.
const FULL: usize = 264;
/// No driver is given more groups than this. The kernel loops over the other rows.
pub const MOST_GROUPS: usize = 1 << 22;
/// The most rows whose columns one thread adds up, which bounds the rounding error.
const MOST_ROUNDS: usize = 256;
/// A row with more batches for each thread is always cut, into pieces of this many batches at least.
const MOST_BATCHES: usize = 32;
const PIECE: usize = 4;
const MOST_PIECES: usize = 1024;

/// How a thread reads its row.
#[derive(Clone, Copy)]
pub struct Batch {
    /// The neighbours that one load gives, and the loads of a batch.
    pub width: usize,
    pub loads: usize,
    /// Whether one batch is all. It then stays in registers through the passes.
    pub is_all: bool,
    /// Whether a row ends within a run.
    pub is_ragged: bool,
    /// Whether its runs are neighbours, as a scan needs. Otherwise those of the row's threads take turns.
    pub is_stretch: bool,
}

impl Batch {
    /// Whether the totals of scans go to memory.
    pub fn keeps_scans(self) -> bool {
        self.is_stretch && !self.is_all
    }
}

/// Whether several groups share a row. Each pass that reads it is then a launch, which leaves partial results.
#[derive(Clone, Copy, PartialEq)]
pub enum Cut {
    No,
    /// It leaves those of each batch of each thread. So the sums have the order that they have in one group, and this
    /// may be chosen by the number of rows.
    Batches,
    /// It leaves one for each piece of the row.
    Pieces,
}

pub struct Plan {
    pub batch: Batch,
    /// The threads that share a row, and how far apart they are in their group.
    pub lanes: usize,
    pub apart: usize,
    /// There are `kept` sets of `rows` rows, and `parts` groups take turns at each set. Only column sums need sets.
    pub kept: usize,
    pub rows: usize,
    pub parts: usize,
    pub cut: Cut,
    /// The groups that share a row, and the batches that each of them takes.
    pub pieces: usize,
    pub batches: usize,
}

impl Plan {
    /// Loads can be `width` wide. If its rows were cut, the formula would take the launches that `stages` counts.
    pub fn new(job: &Rows, width: usize, stages: &dyn Fn() -> usize) -> Plan {
        let (space, has_columns) = (&job.space, job.summed_axes > 0);
        let (len, is_stretch) = (space.len(), job.op.scans);
        let abreast = !has_columns && is_abreast(space, &|k| job.inputs.get(k).is_some_and(Feed::is_draw));
        let most = if abreast { GROUP / space.sizes[1].next_power_of_two().min(32) } else { GROUP };
        let (width, loads, each) = match () {
            _ if len >= LONG || is_stretch && len > 4 * most => (width, BATCH / width, BATCH),
            _ if has_columns || is_stretch => (1, 4, 4),
            _ if width > 1 && !job.op.reduces => (width, 2, 2 * width),
            _ => (1, 1, 4),
        };
        let lanes = len.div_ceil(each).next_power_of_two().min(most);
        let is_ragged = !(len.is_multiple_of(width) && job.last_len.is_multiple_of(width));
        let batch = Batch { width, loads, is_all: loads > 1 && len <= lanes * each, is_ragged, is_stretch };
        let rows = if has_columns { space.sizes[1..=job.summed_axes].iter().product() } else { space.rows() };
        let (kept, rounds, batches) = (space.rows() / rows, rows.div_ceil(GROUP / lanes), len.div_ceil(lanes * BATCH));
        let parts = |pieces: usize| {
            let enough = (FULL / (kept * pieces)).max(1);
            match has_columns {
                // Each part takes memory for the scans of its rows.
                false if batch.keeps_scans() => rounds.min(4 * enough),
                false => rounds.min(MOST_GROUPS / pieces),
                // Each part takes memory for a whole row of sums.
                true if !batch.is_all => rounds.div_ceil(MOST_ROUNDS).next_multiple_of(enough).min(rounds.div_ceil(4)),
                true => rounds.div_ceil(MOST_ROUNDS).next_multiple_of(enough).min(rounds),
            }
        };
        let room = FULL / (kept * parts(1));
        let (cut, pieces) = match batches {
            _ if batches > MOST_BATCHES => (Cut::Pieces, batches.div_ceil(PIECE).min(MOST_PIECES).min(lanes * 32)),
            // A launch takes about as long as four batches.
            _ if !is_stretch && room > 2 && batches >= 4 && batches >= 4 * stages() => {
                (Cut::Batches, batches.min(room))
            }
            _ => (Cut::No, 1),
        };
        let each = batches.div_ceil(pieces).max(1);
        let (pieces, apart) = (batches.div_ceil(each).max(1), if abreast { GROUP / lanes } else { 1 });
        Plan { batch, lanes, apart, kept, rows, parts: parts(pieces), cut, pieces, batches: each }
    }

    /// The elements that the batches of all groups have room for, at one row for each thread.
    pub fn places(&self) -> usize {
        self.kept * self.parts * self.pieces * self.batches * HELD
    }

    /// The partial results that a pass leaves for one reduction of one row.
    pub fn stored(&self) -> usize {
        match self.cut {
            Cut::No => 0,
            Cut::Batches => self.pieces * self.batches * self.lanes,
            Cut::Pieces => self.pieces,
        }
    }
}
