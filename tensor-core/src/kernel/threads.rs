//! A fork-join pool for kernels.
//!
//! Waking a sleeping thread costs more than most ops, so workers spin briefly between jobs. The
//! caller takes part and never waits for a worker that has not started, and it runs nobody else's
//! work while it waits, so its thread-local state (grad mode, tracing, the generator) can't leak.
//! One job runs at a time: a caller that finds the pool busy does its own work alone.

use smallvec::SmallVec;
use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long an idle worker spins before it sleeps.
const SPIN: Duration = Duration::from_micros(300);
/// Ranges per thread in [`for_ranges`], so that a late or slow thread's share can be taken over.
const RANGES_PER_THREAD: usize = 16;
/// A short job is not cut that finely: taking over a range means fetching it from another core's cache.
const GRAINS_PER_RANGE: usize = 4;

/// On a cache line of its own.
#[repr(align(128))]
struct Padded<T>(T);

static COUNT: AtomicUsize = AtomicUsize::new(0);
static BUSY: Padded<AtomicBool> = Padded(AtomicBool::new(false));
static WORKERS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
static BOARD: Padded<Board> = Padded(Board {
    job: AtomicPtr::new(std::ptr::null_mut()),
    epoch: AtomicUsize::new(0),
    readers: AtomicUsize::new(0),
    sleepers: AtomicUsize::new(0),
    spawned: AtomicUsize::new(0),
});

/// Invariant: a worker follows `job` only while it is counted in `readers`, and the caller keeps
/// the job alive until it has cleared `job` and then seen no readers.
struct Board {
    job: AtomicPtr<()>,
    epoch: AtomicUsize,
    readers: AtomicUsize,
    sleepers: AtomicUsize,
    spawned: AtomicUsize,
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    /// A thread starts with its own share, which keeps the same part of a tensor in the same core's cache
    /// from one op to the next.
    shares: SmallVec<[Padded<Share>; 4]>,
    /// Every other job runs each share from its end, where the job before left its data in the cache.
    backwards: bool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

struct Share {
    tasks: Range<usize>,
    taken: AtomicUsize,
}

impl Job<'_> {
    fn help(&self, me: usize) {
        let (before, after) = self.shares.split_at(me);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for Padded(Share { tasks, taken }) in after.iter().chain(before) {
                while taken.load(Relaxed) < tasks.len() {
                    let turn = taken.fetch_add(1, Relaxed);
                    if turn < tasks.len() {
                        (self.work)(if self.backwards { tasks.end - 1 - turn } else { tasks.start + turn });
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
    let count = ["TENSOR_CORE_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS"]
        .iter()
        .find_map(|name| std::env::var(name).ok()?.trim().parse().ok().filter(|&count| count > 0))
        .unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from));
    set_num_threads(count);
    COUNT.load(Relaxed)
}

/// Sets how many threads a large op uses, for the whole process, up to 1,024. Zero restores the default.
pub fn set_num_threads(count: usize) {
    COUNT.store(count.min(1024), Relaxed);
}

/// Calls `work` once with each of `0..tasks`, in any order, on several threads if there are any to spare.
pub fn for_each(tasks: usize, work: &(dyn Fn(usize) + Sync)) {
    let threads = num_threads().min(tasks);
    if threads <= 1 || BUSY.0.swap(true, SeqCst) {
        return (0..tasks).for_each(work);
    }
    let board = &BOARD.0;
    let share =
        |i: usize| Padded(Share { tasks: tasks * i / threads..tasks * (i + 1) / threads, taken: AtomicUsize::new(0) });
    let backwards = board.epoch.load(Relaxed) % 2 == 1;
    let job = Job { work, shares: (0..threads).map(share).collect(), backwards, panic: Mutex::new(None) };
    board.job.store((&raw const job).cast_mut().cast(), SeqCst);
    board.epoch.fetch_add(1, SeqCst);
    if board.sleepers.load(SeqCst) > 0 || board.spawned.load(Relaxed) < threads - 1 {
        wake(threads - 1);
    }
    job.help(0);
    board.job.store(std::ptr::null_mut(), SeqCst);
    let mut spins = 0;
    while board.readers.load(SeqCst) > 0 {
        relax(&mut spins);
    }
    BUSY.0.store(false, SeqCst);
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
    let cut = |task: usize| len / tasks * task + task.min(len % tasks);
    for_each(tasks, &|task| work(cut(task)..cut(task + 1)));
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

fn wake(wanted: usize) {
    let mut workers = WORKERS.lock().unwrap_or_else(PoisonError::into_inner);
    while workers.len() < wanted {
        let me = workers.len() + 1;
        // If the system refuses a thread, the others take over its share.
        let Ok(handle) = thread::Builder::new().name(format!("tensor-core-{me}")).spawn(move || serve(me)) else {
            break;
        };
        workers.push(handle.thread().clone());
    }
    BOARD.0.spawned.fetch_max(wanted, Relaxed);
    workers.iter().take(wanted).for_each(Thread::unpark);
}

fn serve(me: usize) {
    let board = &BOARD.0;
    let (mut seen, mut idle_since) = (0, Instant::now());
    loop {
        let mut spins = 0;
        while board.epoch.load(SeqCst) == seen {
            relax(&mut spins);
            if spins % 64 == 0 && idle_since.elapsed() > SPIN {
                board.sleepers.fetch_add(1, SeqCst);
                if board.epoch.load(SeqCst) == seen {
                    thread::park();
                }
                board.sleepers.fetch_sub(1, SeqCst);
                idle_since = Instant::now();
            }
        }
        seen = board.epoch.load(SeqCst);
        board.readers.fetch_add(1, SeqCst);
        // SAFETY: this thread is counted in `readers` (the invariant of `Board`).
        let job = unsafe { board.job.load(SeqCst).cast::<Job>().as_ref() };
        if let Some(job) = job.filter(|job| me < job.shares.len()) {
            job.help(me);
        }
        board.readers.fetch_sub(1, SeqCst);
        if me < num_threads() {
            idle_since = Instant::now();
        }
    }
}

/// One turn of a wait loop. Now and then it yields, in case the awaited thread needs this core.
fn relax(spins: &mut u32) {
    *spins = spins.wrapping_add(1);
    if spins.is_multiple_of(512) { thread::yield_now() } else { std::hint::spin_loop() }
}
