//! Notices when an optimizer steps clones of a model's parameters, which would train nothing.
//!
//! Clones of a leaf share its gradient but not its values. So each step gives the fields that it wrote a new version,
//! and the leaf remembers what became of those.

use crate::error::{Error, ErrorKind, Result};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

/// The most that has been done with any values that a step gave.
#[derive(Clone, Copy)]
pub(crate) enum Use {
    Read = 1,
    Recorded = 2,
}

/// What a leaf knows of its steps. Version 0 is values that no step has written.
#[derive(Default)]
pub(crate) struct Steps {
    newest: AtomicU32,
    /// The graph's clock at the newest step.
    time: AtomicU64,
    usage: AtomicU8,
    /// How many tensors hold stepped values, for as long as none of those has been used.
    holders: AtomicU32,
    /// The outdated version that the gradient was computed from, plus one; or 0; or `SEVERAL`.
    outdated: AtomicU64,
}

const SEVERAL: u64 = u64::MAX;

impl Steps {
    pub fn newest(&self) -> u32 {
        self.newest.load(Relaxed)
    }

    /// The version for the values of a step that is taken now.
    pub fn advance(&self, time: u64) -> u32 {
        let version = self.newest().checked_add(1).unwrap_or(1);
        self.newest.store(version, Relaxed);
        self.time.store(time, Relaxed);
        self.forget_gradient();
        version
    }

    /// Counts a tensor with stepped values that is made, or dropped.
    pub fn count(&self, is_made: bool) {
        if self.usage.load(Relaxed) == 0 {
            self.holders.fetch_add(if is_made { 1 } else { u32::MAX }, Relaxed);
        }
    }

    pub fn note(&self, usage: Use) {
        if self.usage.load(Relaxed) < usage as u8 {
            self.usage.fetch_max(usage as u8, Relaxed);
        }
    }

    /// Whether stepped values have ever gone into a forward pass.
    pub fn is_trained(&self) -> bool {
        self.usage.load(Relaxed) == Use::Recorded as u8
    }

    /// Refuses a leaf that was stepped, if all that came of it was dropped unused.
    #[inline]
    pub fn check_kept(&self) -> Result<()> {
        if self.newest() != 0 && self.usage.load(Relaxed) == 0 && self.holders.load(Relaxed) == 0 {
            return Err(stepped_apart("an optimizer stepped a clone of this parameter, and the clone was dropped"));
        }
        Ok(())
    }

    /// Whether an op at `time` took these values after a step had made newer ones.
    #[inline]
    pub fn was_outdated(&self, version: u32, time: u64) -> bool {
        version != self.newest() && time >= self.time.load(Relaxed)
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
            return Err(stepped_apart("its gradient comes from a clone of it that an earlier step did not reach"));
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
