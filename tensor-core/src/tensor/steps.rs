//! Notices when an optimizer steps clones of a model's parameters, which would train nothing.
//!
//! Clones of a leaf share its gradient but not its values. So each step gives the fields that it wrote a new version,
//! and the leaf remembers what became of those.

use crate::error::{Error, ErrorKind, Result};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

/// What is done with a tensor's values.
#[derive(Clone, Copy)]
pub(crate) enum Use {
    Read = 1,
    Computed = 2,
}

/// What a leaf knows of its steps. Version 0 is values that no step has written.
#[derive(Default)]
pub(crate) struct Steps {
    /// The versions that the last step gave and took, and the graph's clock then.
    newest: AtomicU32,
    before: AtomicU32,
    time: AtomicU64,
    /// The greatest [`Use`] of the newest values, or 0. Until there is one, `holders` counts the tensors that have them.
    usage: AtomicU8,
    holders: AtomicU32,
    /// The outdated version that the gradient was computed from, plus one; or 0; or `SEVERAL`.
    outdated: AtomicU64,
    /// The backward passes that have added to the gradient, and how many of them were made before it was last cleared.
    /// An op counts here those that passed it after its input had been stepped.
    passes: AtomicU64,
    cleared: AtomicU64,
}

const SEVERAL: u64 = u64::MAX;

impl Steps {
    pub fn newest(&self) -> u32 {
        self.newest.load(Relaxed)
    }

    /// The version for what a step makes of these values now.
    pub fn advance(&self, before: u32, time: u64) -> u32 {
        let version = self.newest().checked_add(1).unwrap_or(1);
        self.newest.store(version, Relaxed);
        self.before.store(before, Relaxed);
        self.time.store(time, Relaxed);
        self.usage.store(0, Relaxed);
        self.holders.store(0, Relaxed);
        self.forget_gradient();
        version
    }

    /// Counts a tensor with stepped values that is made, or dropped.
    pub fn count(&self, version: u32, is_made: bool) {
        if self.usage.load(Relaxed) == 0 && version == self.newest() {
            self.holders.fetch_add(if is_made { 1 } else { u32::MAX }, Relaxed);
        }
    }

    pub fn note(&self, version: u32, usage: Use) {
        if self.usage.load(Relaxed) < usage as u8 && version == self.newest() {
            self.usage.fetch_max(usage as u8, Relaxed);
        }
    }

    /// Whether the last step started from these values, and no op has taken what it gave.
    #[inline]
    pub fn was_stepped_in_vain(&self, version: u32) -> bool {
        version != self.newest()
            && version == self.before.load(Relaxed)
            && self.usage.load(Relaxed) < Use::Computed as u8
    }

    /// Refuses such values if what the step gave is gone, and was not even read.
    #[inline]
    pub fn check_kept(&self, version: u32) -> Result<()> {
        if self.was_stepped_in_vain(version) && self.usage.load(Relaxed) == 0 && self.holders.load(Relaxed) == 0 {
            return Err(stepped_apart("an optimizer stepped a clone of this parameter, and the clone was dropped"));
        }
        Ok(())
    }

    /// Whether an op at `time` took these values after a step had made newer ones.
    #[inline]
    pub fn was_outdated(&self, version: u32, time: u64) -> bool {
        version != self.newest() && time >= self.time.load(Relaxed)
    }

    /// Whether these values are neither what the last step gave nor what it took.
    #[inline]
    pub fn is_long_past(&self, version: u32) -> bool {
        version != self.newest() && version != self.before.load(Relaxed)
    }

    /// Counts a backward pass, and gives the number of those before it.
    pub fn count_pass(&self) -> u64 {
        self.passes.fetch_add(1, Relaxed)
    }

    /// The backward passes that the gradient is the sum of, by their numbers.
    pub fn passes(&self) -> Range<u64> {
        self.cleared.load(Relaxed)..self.passes.load(Relaxed)
    }

    pub fn note_cleared(&self) {
        self.cleared.store(self.passes.load(Relaxed), Relaxed);
    }

    /// A part of the gradient was computed from outdated values.
    pub fn note_outdated(&self, version: u32) {
        let own = u64::from(version) + 1;
        if self.outdated.compare_exchange(0, own, Relaxed, Relaxed).is_err_and(|other| other != own) {
            self.outdated.store(SEVERAL, Relaxed);
        }
    }

    pub fn forget_gradient(&self) {
        self.outdated.store(0, Relaxed);
    }

    /// Refuses to step values of this version by a gradient that comes from others, which the steps don't reach.
    pub fn check_gradient(&self, version: u32) -> Result<()> {
        if ![0, u64::from(version) + 1].contains(&self.outdated.load(Relaxed)) {
            return Err(stepped_apart(
                "its gradient comes from a clone of it that an earlier step did not reach, or from a view or a cast \
                that has to be made anew after each step",
            ));
        }
        Ok(())
    }
}

#[cold]
pub(crate) fn stepped_apart(what: &str) -> Error {
    let fix = "a step changes only the fields that it is given, so pass the module itself, as in `step(&mut net)`, and \
        pick its parameters with `only(|key, shape| ..)`. For a model that is independent of another, use `deep_copy()`";
    Error::new(ErrorKind::Autograd, format!("{what}; {fix}"))
}
