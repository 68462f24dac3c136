//! Errors in the data, which a kernel finds long after its op has returned.
//!
//! A thread's kernels write the first such error into a report on the device, and the thread's next read looks there.
//! So threads don't get each other's errors. A result remembers the reports that were open when it was made, and a
//! thread that uses it takes them over.

use super::{Gpu, Memory, lock};
use crate::backend::Site;
use crate::error::Result;
use indexmap::IndexSet;
use smallvec::SmallVec;
use std::cell::RefCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

pub struct Report {
    /// Three words: the number of a site, from 1, and the position and the bits of the bad value.
    pub(super) memory: Memory,
    owner: ThreadId,
    /// Held from the choice of a number until its kernel is queued, and while the report is read.
    sites: Mutex<IndexSet<Site>>,
    is_read: AtomicBool,
}

type Pending = SmallVec<[Arc<Report>; 1]>;

/// The reports that were open when some memory was written.
#[derive(Default)]
pub struct Stamp {
    /// Their [`summary`], which spares most launches the lock.
    summary: AtomicUsize,
    reports: Mutex<Pending>,
}

const NONE: usize = 0;
const SEVERAL: usize = 1;

/// For one report, its address.
fn summary(reports: &Pending) -> usize {
    match &reports[..] {
        [] => NONE,
        [report] => Arc::as_ptr(report).addr(),
        _ => SEVERAL,
    }
}

thread_local! {
    static PENDING: RefCell<Pending> = const { RefCell::new(SmallVec::new_const()) };
}

/// Ops may run while the thread's locals are being destroyed, and then have no reports.
fn with_pending<R: Default>(work: impl FnOnce(&mut Pending) -> R) -> R {
    let unread = |pending: &RefCell<Pending>| {
        let mut pending = pending.borrow_mut();
        if pending.iter().any(|report| report.is_read.load(Acquire)) {
            pending.retain(|report| !report.is_read.load(Acquire));
        }
        work(&mut pending)
    };
    PENDING.try_with(unread).unwrap_or_default()
}

/// This thread uses the contents of `memory`.
pub fn adopt(memory: &Memory) {
    super::deferred::before_use(memory);
    let known = memory.stamp.summary.load(Acquire);
    if known == NONE {
        return;
    }
    with_pending(|pending| {
        if known == SEVERAL || known != summary(pending) {
            for report in lock(&memory.stamp.reports).iter() {
                if !pending.iter().any(|own| Arc::ptr_eq(own, report)) {
                    pending.push(report.clone());
                }
            }
        }
    });
}

/// This thread has written `memory`.
pub fn stamp(memory: &Memory) {
    with_pending(|pending| {
        let own = summary(pending);
        if own == SEVERAL || own != memory.stamp.summary.load(Acquire) {
            let mut reports = lock(&memory.stamp.reports);
            reports.clone_from(pending);
            memory.stamp.summary.store(own, Release);
        }
    });
}

/// Lets `launch` queue a kernel that checks data, with the report and the number to write there.
pub fn watched(gpu: &'static Gpu, site: Site, launch: impl FnOnce(&Memory, usize) -> Result<()>) -> Result<()> {
    let owner = std::thread::current().id();
    loop {
        let is_own = |report: &&Arc<Report>| report.owner == owner && std::ptr::eq(report.memory.gpu, gpu);
        let report = match with_pending(|pending| pending.iter().find(is_own).cloned()) {
            Some(report) => report,
            None => {
                let mut memory = gpu.block(24, 0)?;
                memory.upload(&[0; 24])?;
                let report = Arc::new(Report { memory, owner, sites: Mutex::default(), is_read: false.into() });
                with_pending(|pending| pending.push(report.clone()));
                report
            }
        };
        let mut sites = lock(&report.sites);
        if !report.is_read.load(Acquire) {
            return launch(&report.memory, sites.insert_full(site).0 + 1);
        }
    }
}

/// Reads this thread's open reports, of one device or of all, up to the first that holds an error.
pub(super) fn read_reports(of: Option<&Gpu>) -> Result<()> {
    for report in open_reports(of) {
        let (sites, mut words) = (lock(&report.sites), [0u64; 3]);
        if report.is_read.load(Acquire) {
            continue;
        }
        // SAFETY: the words have the 24 bytes.
        unsafe { report.memory.read(0, words.as_mut_ptr().cast(), size_of_val(&words)) }?;
        report.is_read.store(true, Release);
        if let Some(site) = (words[0] as usize).checked_sub(1).and_then(|number| sites.get_index(number)) {
            return Err(site.late_error(report.memory.gpu.device, words[1] as usize, words[2]));
        }
    }
    Ok(())
}

fn open_reports(of: Option<&Gpu>) -> Pending {
    let wanted = |report: &&Arc<Report>| of.is_none_or(|gpu| std::ptr::eq(gpu, report.memory.gpu));
    with_pending(|pending| pending.iter().filter(wanted).cloned().collect())
}

/// Waits for the answers of this thread's checks, if it has queued any. That counts as a download.
pub fn settle_on(of: Option<&Gpu>) -> Result<()> {
    needs_driver!();
    if let Some(report) = open_reports(of).first() {
        report.memory.gpu.downloads.fetch_add(1, Relaxed);
    }
    read_reports(of)
}
