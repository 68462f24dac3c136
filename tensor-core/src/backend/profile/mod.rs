//! The profiler. An op opens a [`Span`], and all that its thread computes until the span ends counts for that op.
//!
//! Only the outermost span counts, so a composed op is one row. While no thread profiles, each call here is one load.

mod report;

pub use report::{Profile, ProfileKernel, ProfileRow};

use super::{Array, Device};
use crate::dtype::DType;
use crate::dtype::level::Level;
use crate::error::Result;
use indexmap::IndexMap;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Waits for some queued work, and gives the time that the device took for it.
pub(super) type Timer = Box<dyn FnOnce() -> Result<Duration>>;

/// Past this many timers the oldest are read, which bounds a long profile's memory. No driver queues as much work.
const MOST_TIMERS: usize = 4096;

/// The profiles that are running, on all threads.
static RUNNING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Those of this thread, the innermost last.
    static RECORDERS: RefCell<Vec<Recorder>> = const { RefCell::new(Vec::new()) };
    static SPANS_OPENED: Cell<u64> = const { Cell::new(0) };
}

/// In a browser WebAssembly has no clock, and asking for one panics. All times are zero there.
struct Stopwatch(Option<Instant>);

impl Stopwatch {
    fn start() -> Stopwatch {
        Stopwatch(cfg!(not(all(target_family = "wasm", target_os = "unknown"))).then(Instant::now))
    }

    fn elapsed(&self) -> Duration {
        self.0.map_or(Duration::ZERO, |start| start.elapsed())
    }
}

#[derive(Default)]
struct Recorder {
    /// By op, device and implementation.
    rows: IndexMap<(String, Device, String), ProfileRow>,
    open: Option<OpenOp>,
    /// With the places of the row and of its kernel.
    timers: VecDeque<(usize, usize, Timer)>,
}

struct OpenOp {
    span: u64,
    name: String,
    start: Stopwatch,
    device: Device,
    implementations: Vec<&'static str>,
    advice: Vec<String>,
    kernels: Vec<(ProfileKernel, Option<Timer>)>,
}

/// Runs `work`, and gives its result beside each op's calls, time, launches, bytes and implementation.
///
/// It covers forward and backward ops, optimizers and transfers, on any device. Only ops that this thread calls are
/// counted, and those that only make a view are left out. On a GPU the time is the device's own, and the profile waits
/// for the work before it returns. Kernels are compiled at their first use, so run the work once beforehand.
///
/// ```
/// use tensor_core::{nn, prelude::*};
///
/// let (layer, x) = (nn::Linear::<f32>::new(64, 32), Tensor::<f32>::randn([8, 64]));
/// let ((), profile) = tensor_core::profile(|| layer.forward(&x).tanh().sum(..).backward());
/// println!("{profile}"); // or "{profile:#}", with each op's kernels
///
/// let tanh = profile.rows().iter().find(|row| row.op == "tanh").unwrap();
/// assert_eq!((tanh.calls, tanh.launches, tanh.bytes), (1, 1, 2 * 8 * 32 * 4));
/// assert!(profile.rows().iter().any(|row| row.op == "linear_backward"));
/// ```
#[doc(alias = "profiler")]
#[must_use]
pub fn profile<R>(work: impl FnOnce() -> R) -> (R, Profile) {
    let (mut rows, start) = (Vec::new(), Stopwatch::start());
    let session = Session::new(&mut rows);
    let output = work();
    drop(session);
    (output, Profile::new(&rows, start.elapsed()))
}

/// Records until it is dropped, which a panic does too. The rows then also count for the profile around it.
struct Session<'a>(&'a mut Vec<ProfileRow>);

impl Session<'_> {
    fn new(rows: &mut Vec<ProfileRow>) -> Session<'_> {
        RUNNING.fetch_add(1, Relaxed);
        end_op();
        _ = RECORDERS.try_with(|recorders| recorders.borrow_mut().push(Recorder::default()));
        Session(rows)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Ok(Some(mut recorder)) = RECORDERS.try_with(|recorders| recorders.borrow_mut().pop()) {
            recorder.read_timers(0);
            self.0.extend(recorder.rows.into_values());
            with_recorder(&mut |outer| self.0.iter().for_each(|row| _ = outer.add(row)));
        }
        RUNNING.fetch_sub(1, Relaxed);
    }
}

impl Recorder {
    /// Gives the place of the row that it has been added to.
    fn add(&mut self, row: &ProfileRow) -> usize {
        let entry = self.rows.entry((row.op.clone(), row.device, row.implementation.clone()));
        let place = entry.index();
        entry.or_insert_with(|| ProfileRow::new(&row.op, row.device, &row.implementation)).add(row);
        place
    }

    fn close(&mut self) {
        let Some(op) = self.open.take().filter(|op| !op.kernels.is_empty()) else { return };
        let host_time = op.start.elapsed();
        let implementation = match op.device {
            _ if !op.implementations.is_empty() => op.implementations.join(", "),
            _ if op.kernels.iter().all(|(kernel, _)| kernel.launches == 0) => "driver".into(),
            Device::Cpu => format!("{} loops", Level::current()),
            _ => "own kernels".into(),
        };
        let time = if op.device == Device::Cpu { host_time } else { Duration::ZERO };
        let new = ProfileRow::new(&op.name, op.device, &implementation);
        let row = self.add(&ProfileRow { calls: 1, time, host_time, advice: op.advice, ..new });
        for (kernel, timer) in op.kernels {
            let place = self.rows[row].add_kernel(&kernel);
            self.timers.extend(timer.map(|timer| (row, place, timer)));
        }
        self.read_timers(MOST_TIMERS);
    }

    fn read_timers(&mut self, kept: usize) {
        for (row, kernel, timer) in self.timers.drain(..self.timers.len().saturating_sub(kept)) {
            // A device that has failed says so at its next use.
            let (time, row) = (timer().unwrap_or_default(), &mut self.rows[row]);
            row.time += time;
            *row.kernels[kernel].time.get_or_insert_default() += time;
        }
    }
}

/// Whether any thread is profiling.
#[inline(always)]
pub fn is_running() -> bool {
    RUNNING.load(Relaxed) != 0
}

/// Whether this thread is.
#[inline]
pub(super) fn is_recording() -> bool {
    is_running() && RECORDERS.try_with(|recorders| !recorders.borrow().is_empty()).unwrap_or(false)
}

/// Ops may run while the thread's locals are being destroyed, and are then not recorded.
#[cold]
fn with_recorder(work: &mut dyn FnMut(&mut Recorder)) {
    _ = RECORDERS.try_with(|recorders| recorders.borrow_mut().last_mut().map(work));
}

#[inline(always)]
fn with_open_op(mut work: impl FnMut(&mut OpenOp)) {
    if is_running() {
        with_recorder(&mut |recorder| recorder.open.iter_mut().for_each(&mut work));
    }
}

/// Ends its op when it is dropped. Its number is 0 if it has opened none.
#[must_use]
pub struct Span(u64);

impl Drop for Span {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0 != 0 {
            close(self.0);
        }
    }
}

#[cold]
fn open(name: &str, suffix: &str) -> Span {
    let mut span = 0;
    with_recorder(&mut |recorder| {
        recorder.open.get_or_insert_with(|| {
            span = SPANS_OPENED.get() + 1;
            SPANS_OPENED.set(span);
            let (name, device) = ([name, suffix].concat(), Device::Cpu);
            let (implementations, advice, kernels) = Default::default();
            OpenOp { span, name, device, implementations, advice, kernels, start: Stopwatch::start() }
        });
    });
    Span(span)
}

#[cold]
fn close(span: u64) {
    with_recorder(&mut |recorder| {
        if recorder.open.as_ref().is_some_and(|op| op.span == span) {
            recorder.close();
        }
    });
}

/// Starts an op, unless it is part of another.
#[inline(always)]
pub fn op(name: &str) -> Span {
    if is_running() { open(name, "") } else { Span(0) }
}

/// Likewise, for an op's gradient.
#[inline(always)]
pub fn backward(name: &str) -> Span {
    if is_running() { open(name, "_backward") } else { Span(0) }
}

/// Ends the open op early, so that the ops that follow get rows of their own. It is for an op that runs a user's code.
pub fn end_op() {
    if is_running() {
        with_recorder(&mut Recorder::close);
    }
}

/// Runs work of the library's own that is no part of any op.
pub(super) fn paused<R>(work: impl FnOnce() -> R) -> R {
    let recorders = RECORDERS.try_with(RefCell::take).unwrap_or_default();
    let output = work();
    _ = RECORDERS.try_with(|own| own.replace(recorders));
    output
}

/// Names the way in which the open op is computed.
#[inline]
pub fn implementation(name: &'static str) {
    with_open_op(|op| {
        if !op.implementations.contains(&name) {
            op.implementations.push(name);
        }
    });
}

/// Says why the open op takes a slow way, and what to install.
#[inline]
pub(crate) fn advise(advice: &dyn Display) {
    with_open_op(|op| op.advice.push(advice.to_string()));
}

/// Like [`op`], for one loop that reads these arrays and writes this many bytes. On the CPU it counts as a launch. A GPU
/// counts its own.
#[inline(always)]
pub fn kernel<'a>(name: &str, read: impl IntoIterator<Item = &'a Array>, written: impl FnOnce() -> usize) -> Span {
    if is_running() { open_kernel(name, &mut read.into_iter(), written()) } else { Span(0) }
}

/// Like [`kernel`], for a loop of the open op that has just read or written these arrays.
#[inline(always)]
pub fn ran<'a>(name: &str, operands: impl IntoIterator<Item = &'a Array>) {
    drop(kernel(name, operands, || 0));
}

#[cold]
fn open_kernel(name: &str, read: &mut dyn Iterator<Item = &Array>, written: usize) -> Span {
    let (span, read) = (open(name, ""), Vec::from_iter(read));
    if read.iter().all(|array| array.device() == Device::Cpu) {
        let bytes = read.iter().fold(written, |bytes, array| bytes.saturating_add(stored_bytes(array)));
        record(Device::Cpu, name, 1, bytes, None);
    }
    span
}

/// Adds a launch or a transfer to the open op.
pub(super) fn record(device: Device, name: &str, launches: usize, bytes: usize, mut timer: Option<Timer>) {
    with_open_op(|op| {
        // The host's share of an op on a GPU is no launch.
        match (op.device, device) {
            (Device::Cpu, Device::Cpu) => {}
            (_, Device::Cpu) => return,
            (Device::Cpu, _) => (op.device, op.kernels) = (device, Vec::new()),
            _ => {}
        }
        op.kernels.push((ProfileKernel { name: name.into(), launches, bytes, time: None }, timer.take()));
    });
}

/// The bytes of a result that is still to be made.
pub(super) fn bytes(shape: &[usize], dtype: DType) -> usize {
    shape.iter().copied().fold(dtype.size(), usize::saturating_mul)
}

/// The bytes of an array's elements, with those that a broadcast repeats counted once.
pub fn stored_bytes(array: &Array) -> usize {
    if array.layout().is_contiguous() {
        return array.numel().saturating_mul(array.kind().size);
    }
    let sizes = array.shape().iter().zip(array.layout().strides());
    let sizes = sizes.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size });
    sizes.fold(array.dtype().size(), usize::saturating_mul)
}
