//! What state, such as a layer's running statistics, needs to know of the checkpoints that are running.
//!
//! A checkpoint's second run must read what its first run read, and must write nothing.

use crate::backend::Array;
use std::cell::RefCell;

pub(super) enum Run {
    /// With the state that it has read so far.
    First(Vec<Array>),
    /// With what the first run read, and this one has not yet.
    Second(std::vec::IntoIter<Array>),
}

thread_local! {
    /// Outermost first.
    static RUNS: RefCell<Vec<Run>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    Outside,
    FirstRun,
    SecondRun,
}

pub(crate) fn phase() -> Phase {
    let of = |runs: &RefCell<Vec<Run>>| match &runs.borrow()[..] {
        [] => Phase::Outside,
        runs if runs.iter().any(|run| matches!(run, Run::Second(_))) => Phase::SecondRun,
        _ => Phase::FirstRun,
    };
    RUNS.try_with(of).unwrap_or(Phase::Outside)
}

/// Turns state that has just been read inside a checkpoint into what the first run read at this point.
pub(crate) fn remember(state: &mut Array) {
    RUNS.with_borrow_mut(|runs| {
        let innermost_second = runs.iter().rposition(|run| matches!(run, Run::Second(_)));
        for run in &mut runs[innermost_second.unwrap_or(0)..] {
            match run {
                Run::First(read) => read.push(state.clone()),
                Run::Second(read) => {
                    if let Some(first) = read.next().filter(|first| first.dtype() == state.dtype()) {
                        *state = first;
                    }
                }
            }
        }
    });
}

impl Run {
    /// Runs `work` as this run, and gives the state that a first run has read.
    pub fn scope(self, work: &mut dyn FnMut()) -> Vec<Array> {
        struct End;

        impl Drop for End {
            fn drop(&mut self) {
                drop(RUNS.with_borrow_mut(Vec::pop));
            }
        }
        RUNS.with_borrow_mut(|runs| runs.push(self));
        let _end = End;
        work();
        RUNS.with_borrow_mut(|runs| match runs.last_mut() {
            Some(Run::First(read)) => std::mem::take(read),
            _ => Vec::new(),
        })
    }
}
