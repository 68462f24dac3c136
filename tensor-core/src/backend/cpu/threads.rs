//! A fork-join pool for kernels.
//!
//! Waking a sleeping thread costs more than most ops, so workers spin briefly between jobs. The
//! caller takes part and never waits for a worker that has not started, and it runs nobody else's
//! work while it waits, so its thread-local state (grad mode, tracing, the generator) can't leak.
//! One job runs at a time: a caller that finds the pool busy does its own work alone.

use crate::error::{Error, Result};
use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long an idle worker spins before it sleeps.
const SPIN: Duration = Duration::from_micros(300);
/// Ranges per thread in [`for_ranges`], so that a late or slow thread's share can be taken over.
const RANGES_PER_THREAD: usize = 16;
/// A short job is not cut that finely: taking over a range means fetching it from another core's cache.
const GRAINS_PER_RANGE: usize = 4;

const MOST_THREADS: usize = 1024;

static COUNT: AtomicUsize = AtomicUsize::new(0);
/// Whether the count comes from `set_num_threads`.
static CHOSEN: AtomicBool = AtomicBool::new(false);
static WORKERS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
static CALLER: Caller = Caller { busy: AtomicBool::new(false), backwards: AtomicBool::new(false) };
/// The caller's, then each worker's.
static MAILBOXES: [Mailbox; MOST_THREADS] = [const { Mailbox::new() }; MOST_THREADS];

/// On cache lines that no worker reads.
#[repr(align(128))]
struct Caller {
    busy: AtomicBool,
    backwards: AtomicBool,
}

/// All that passes between the caller and one worker. A short job's time goes into moving cache lines between
/// cores, so this is one line, and no two workers wait for the same one.
///
/// Invariant: a worker follows `job` only while it is `WORKING`, and the caller keeps the job alive until it has
/// seen each mailbox `IDLE` again.
#[repr(align(128))]
struct Mailbox {
    state: AtomicU8,
    /// False while the worker sleeps, or before it exists.
    awake: AtomicBool,
    job: AtomicPtr<()>,
    /// How many tasks of this worker's share have been started, by any thread.
    taken: AtomicUsize,
}

const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const WORKING: u8 = 2;

impl Mailbox {
    const fn new() -> Mailbox {
        let job = AtomicPtr::new(std::ptr::null_mut());
        Mailbox { state: AtomicU8::new(IDLE), awake: AtomicBool::new(false), job, taken: AtomicUsize::new(0) }
    }

    /// Takes back an offer that the worker has not seen, or else waits for it to finish.
    fn close(&self) {
        let mut spins = 0;
        loop {
            match self.state.load(Acquire) {
                IDLE => return,
                OFFERED => _ = self.state.compare_exchange(OFFERED, IDLE, Relaxed, Relaxed),
                _ => relax(&mut spins),
            }
        }
    }
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    threads: usize,
    /// Alternate jobs run each share from its end, where the job before left its data in the cache.
    backwards: bool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    /// A thread starts with its own share, which keeps the same part of a tensor in the same core's cache from one
    /// op to the next. Then it takes what is left of the others'.
    fn help(&self, me: usize) {
        let &Job { work, tasks, threads, backwards, .. } = self;
        // One task each is the case of the smallest jobs, which are spared the division.
        let (each, longer) = if tasks == threads { (1, 0) } else { (tasks / threads, tasks % threads) };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            // The caller is sure to have started its first task.
            for mailbox in (me..threads).chain(usize::from(tasks == threads)..me) {
                let (start, len) = (mailbox * each + mailbox.min(longer), each + usize::from(mailbox < longer));
                let taken = &MAILBOXES[mailbox].taken;
                while taken.load(Relaxed) < len {
                    let turn = taken.fetch_add(1, Relaxed);
                    if turn < len {
                        work(start + if backwards { len - 1 - turn } else { turn });
                    }
                }
            }
        }));
        if let Err(payload) = outcome {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }
}

/// How many threads a large op uses.
///
/// The default is the first of `TENSOR_CORE_THREADS`, `RAYON_NUM_THREADS` and `OMP_NUM_THREADS` that
/// holds a positive number, or else the number of CPUs that the process may use.
#[inline]
pub fn num_threads() -> usize {
    match COUNT.load(Relaxed) {
        0 => default_count(),
        count => count,
    }
}

#[cold]
fn default_count() -> usize {
    let count = from_environment().unwrap_or_else(cores).min(MOST_THREADS);
    COUNT.store(count, Relaxed);
    count
}

fn from_environment() -> Option<usize> {
    ["TENSOR_CORE_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS"]
        .iter()
        .find_map(|name| std::env::var(name).ok()?.trim().parse().ok().filter(|&count| count > 0))
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Leaves this process one of `shares` of its cores, unless the user has chosen a number of threads.
#[cfg(feature = "mpi")]
pub fn share_cores(shares: usize) {
    if !CHOSEN.load(Relaxed) && from_environment().is_none() {
        COUNT.store((cores() / shares).clamp(1, MOST_THREADS), Relaxed);
    }
}

/// Sets how many threads a large op uses, for the whole process, up to 1,024. Zero restores the default.
pub fn set_num_threads(count: usize) {
    CHOSEN.store(count > 0, Relaxed);
    COUNT.store(count.min(MOST_THREADS), Relaxed);
}

/// For the child of a `fork`, which has none of the workers and must start its own.
#[cfg(all(unix, not(miri)))]
pub(super) fn forget_workers() {
    // Only a caller that has the pool takes this lock. If it is held, the pool stays busy, and callers work alone.
    let Ok(mut workers) = WORKERS.try_lock() else { return };
    for mailbox in &MAILBOXES[1..=workers.len()] {
        mailbox.state.store(IDLE, Relaxed);
        mailbox.awake.store(false, Relaxed);
    }
    std::mem::forget(std::mem::take(&mut *workers));
    CALLER.busy.store(false, Release);
}

/// Calls `work` once with each of `0..tasks`, in any order, on several threads if there are any to spare.
pub fn for_each(tasks: usize, work: &(dyn Fn(usize) + Sync)) {
    let threads = num_threads().min(tasks);
    if threads <= 1 || CALLER.busy.swap(true, Acquire) {
        return (0..tasks).for_each(work);
    }
    let backwards = !CALLER.backwards.load(Relaxed);
    CALLER.backwards.store(backwards, Relaxed);
    let job = Job { work, tasks, threads, backwards, panic: Mutex::new(None) };
    // Every count is reset before the first offer, since any worker may take from any share.
    MAILBOXES[..threads].iter().for_each(|mailbox| mailbox.taken.store(0, Relaxed));
    let workers = &MAILBOXES[1..threads];
    for mailbox in workers {
        mailbox.job.store((&raw const job).cast_mut().cast(), Relaxed);
        mailbox.state.store(OFFERED, Release);
    }
    // A worker that is just falling asleep may be missed. It then loses its share, and is woken for the next job.
    if !workers.iter().all(|mailbox| mailbox.awake.load(Relaxed)) {
        wake(workers.len());
    }
    job.help(0);
    workers.iter().for_each(Mailbox::close);
    CALLER.busy.store(false, Release);
    if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(payload);
    }
}

/// Covers `0..len` with disjoint ranges of about `grain` or more, and calls `work` on each.
///
/// The cuts depend on the thread count: a reduction must use [`for_each`] over fixed blocks instead.
pub fn for_ranges(len: usize, grain: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
    let (most, threads) = (len / grain.max(1), num_threads());
    if most < 2 || threads == 1 {
        return if len > 0 {
            work(0..len)
        };
    }
    let tasks =
        if most < threads { most } else { (most / threads / GRAINS_PER_RANGE).clamp(1, RANGES_PER_THREAD) * threads };
    let (each, longer) = (len / tasks, len % tasks);
    let cut = move |task: usize| each * task + task.min(longer);
    for_each(tasks, &move |task| work(cut(task)..cut(task + 1)));
}

/// Splits `items` at multiples of `unit` into parts of about `grain` items or more, and calls `work`
/// with the index of each part's first unit and the part.
pub fn for_parts<T: Send>(items: &mut [T], unit: usize, grain: usize, work: &(dyn Fn(usize, &mut [T]) + Sync)) {
    let (len, unit, base) = (items.len(), unit.max(1), Shared(items.as_mut_ptr()));
    for_ranges(len.div_ceil(unit), grain.div_ceil(unit), &|units| {
        let (start, end) = (units.start * unit, (units.end * unit).min(len));
        // SAFETY: the ranges are disjoint and inside `items`, which stays borrowed.
        work(units.start, unsafe { std::slice::from_raw_parts_mut(base.get().add(start), end - start) });
    });
}

/// The first error of a job's tasks.
#[derive(Default)]
struct Outcome(Mutex<Option<Error>>);

impl Outcome {
    fn note(&self, result: Result<()>) {
        if let Err(error) = result {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
        }
    }

    fn into_result(self) -> Result<()> {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
    }
}

/// [`for_each`], for work that can fail. The other tasks still run.
pub fn try_each(tasks: usize, work: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
    let outcome = Outcome::default();
    for_each(tasks, &|task| outcome.note(work(task)));
    outcome.into_result()
}

/// [`for_ranges`], for work that can fail.
pub fn try_ranges(len: usize, grain: usize, work: &(dyn Fn(Range<usize>) -> Result<()> + Sync)) -> Result<()> {
    let outcome = Outcome::default();
    for_ranges(len, grain, &|range| outcome.note(work(range)));
    outcome.into_result()
}

/// [`for_parts`], for work that can fail.
pub fn try_parts<T: Send>(
    items: &mut [T],
    unit: usize,
    grain: usize,
    work: impl Fn(usize, &mut [T]) -> Result<()> + Sync,
) -> Result<()> {
    let outcome = Outcome::default();
    for_parts(items, unit, grain, &|first, part| outcome.note(work(first, part)));
    outcome.into_result()
}

/// A pointer that the tasks of one job share. They must keep their writes apart.
pub struct Shared<T>(pub *mut T);

// SAFETY: following the pointer is `unsafe`, and whoever does so answers for data races.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// The pointer. A method, so that closures capture the wrapper and not its field.
    #[inline(always)]
    pub fn get(&self) -> *mut T {
        self.0
    }
}

#[cold]
fn wake(wanted: usize) {
    super::cache::prepare_for_forks();
    let mut workers = WORKERS.lock().unwrap_or_else(PoisonError::into_inner);
    while workers.len() < wanted {
        let me = workers.len() + 1;
        let Ok(handle) = thread::Builder::new().name(format!("tensor-core-{me}")).spawn(move || worker_loop(me)) else {
            // The system refuses more threads. The others take over their shares, and nobody asks again.
            MAILBOXES[me..=wanted].iter().for_each(|mailbox| mailbox.awake.store(true, Relaxed));
            break;
        };
        workers.push(handle.thread().clone());
    }
    for (worker, mailbox) in workers.iter().zip(&MAILBOXES[1..=wanted]) {
        if !mailbox.awake.swap(true, SeqCst) {
            worker.unpark();
        }
    }
}

fn worker_loop(me: usize) {
    let mailbox = &MAILBOXES[me];
    loop {
        let (mut spins, mut idle_since) = (0, None);
        while mailbox.state.load(Relaxed) != OFFERED {
            relax(&mut spins);
            if spins % 64 == 0 && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN {
                mailbox.awake.store(false, SeqCst);
                if mailbox.state.load(SeqCst) != OFFERED {
                    thread::park();
                }
                mailbox.awake.store(true, Relaxed);
                idle_since = None;
            }
        }
        if mailbox.state.compare_exchange(OFFERED, WORKING, Acquire, Relaxed).is_ok() {
            // SAFETY: the invariant of `Mailbox`.
            unsafe { &*mailbox.job.load(Relaxed).cast::<Job>() }.help(me);
            mailbox.state.store(IDLE, Release);
        }
    }
}

/// One turn of a wait loop. Now and then it yields, in case the awaited thread needs this core.
fn relax(spins: &mut u32) {
    *spins = spins.wrapping_add(1);
    if spins.is_multiple_of(512) { thread::yield_now() } else { std::hint::spin_loop() }
}
