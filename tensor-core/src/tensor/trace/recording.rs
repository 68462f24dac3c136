//! The graph of a trace in progress.

use super::{Closure, Copies, Graph};
use crate::backend::Array;
use crate::dtype::DType;
use crate::error::{Error, ErrorKind};
use crate::ir::{Block, Id, Node, Type};
use crate::layout::Dims;
use crate::tensor::Raw;
use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub type Place = &'static Location<'static>;

thread_local! {
    /// The innermost trace that this thread started.
    static CURRENT: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

/// Traced tensors hold it too, so their ops are recorded on whatever thread they run.
#[derive(Clone)]
pub struct Trace(Arc<Mutex<Recording>>);

/// Which value of which trace a tensor is. Once that trace is over, it is a tensor like any other.
#[derive(Clone)]
pub struct Traced(Arc<(Trace, Id)>);

/// Where something with changing state was made: in which trace, if any, and how deep in its branches and loops.
pub struct Home(Option<(std::sync::Weak<Mutex<Recording>>, usize)>);

impl Default for Home {
    fn default() -> Home {
        Home(Trace::current().map(|trace| (Arc::downgrade(&trace.0), trace.lock().scopes.len())))
    }
}

/// A clone belongs to the trace and the scope in which it is made.
impl Clone for Home {
    fn clone(&self) -> Home {
        Home::default()
    }
}

impl Home {
    /// Whether a program can keep a write of these tensors to `what`. If not, their trace fails.
    #[track_caller]
    pub fn admits(&self, what: &str, written: &[&Raw]) -> bool {
        let Some(trace) = written.iter().find_map(|raw| Trace::of(raw)) else { return true };
        let depth = trace.lock().scopes.len();
        let here = self.0.as_ref().is_some_and(|(own, made)| own.as_ptr() == Arc::as_ptr(&trace.0) && depth <= *made);
        if !here {
            let fix = "a program has no changing state: make it or clone it there, or trace the model without it";
            trace.fail(
                std::panic::Location::caller(),
                format_args!("a write to a `{what}` from outside the trace, branch or loop can't be kept; {fix}"),
            );
        }
        here
    }
}

impl Traced {
    pub fn trace(&self) -> &Trace {
        &self.0.0
    }

    pub fn id(&self) -> Id {
        self.0.1
    }
}

#[derive(Default)]
pub struct Recording {
    pub types: Vec<Type>,
    /// For each value, the serial number of the scope that defines it.
    homes: Vec<usize>,
    pub constants: Vec<(Id, Array)>,
    pub copies: Copies,
    constant_ids: HashMap<(Contents, DType), Id>,
    /// The open blocks, outermost first. None is left when the trace is over.
    scopes: Vec<Scope>,
    serials: usize,
    /// The examples of the values that open loops use, to run those loops on.
    pub examples: HashMap<Id, Array>,
    pub open_loops: usize,
    /// The user's line, for the ops that a branch or a loop itself records.
    pub place: Option<Place>,
    pub failure: Option<Error>,
    /// Set if it records a closure on a stand-in, and no program.
    pub(super) closure: Option<Closure>,
}

/// Equal only for constants that hold the same. The recording keeps their buffers from being reused or written.
#[derive(PartialEq, Eq, Hash)]
enum Contents {
    Scalar(Vec<u8>),
    /// The buffer, offset, shape and strides.
    View(usize, usize, Dims, Dims),
}

struct Scope {
    serial: usize,
    nodes: Vec<Node>,
    /// Where it was opened, if the example does not get there.
    skipped: Option<Place>,
}

/// Ends a trace, also on unwinding.
pub struct Running {
    pub trace: Trace,
    outer: Option<Trace>,
}

impl Drop for Running {
    fn drop(&mut self) {
        CURRENT.set(self.outer.take());
        *self.trace.lock() = Recording::default();
    }
}

impl Trace {
    pub fn start() -> Running {
        let trace = Trace(Arc::default());
        trace.lock().open(None);
        Running { outer: CURRENT.replace(Some(trace.clone())), trace }
    }

    pub fn current() -> Option<Trace> {
        // Ops may run while the thread's locals are being destroyed.
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    /// The unfinished trace that a tensor belongs to.
    pub fn of(raw: &Raw) -> Option<&Trace> {
        raw.trace.as_ref().map(Traced::trace).filter(|trace| !trace.lock().scopes.is_empty())
    }

    pub fn is(&self, other: &Trace) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether one of its tensors is alive, given that it is running and is the innermost trace of this thread.
    pub(super) fn has_tensors(&self) -> bool {
        // `Running` and `CURRENT` hold it too.
        Arc::strong_count(&self.0) > 2
    }

    pub fn lock(&self) -> MutexGuard<'_, Recording> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the example does not get to the ops being recorded.
    pub fn is_skipping(&self) -> bool {
        self.lock().skipped().is_some()
    }

    pub fn traced(&self, id: Id) -> Traced {
        Traced(Arc::new((self.clone(), id)))
    }

    pub fn tensor(&self, id: Id, example: Array) -> Raw {
        let mut raw = Raw::from(example);
        raw.trace = Some(self.traced(id));
        raw
    }

    /// The number of a tensor that the innermost scope uses. One that is not traced becomes a constant.
    pub fn id(&self, raw: &Raw, place: Place) -> Id {
        let owner = Trace::of(raw).zip(raw.trace.as_ref());
        let mut recording = self.lock();
        match owner {
            Some((trace, _)) if !trace.is(self) => {
                recording.fail(place, "this uses a tensor of another trace that is still running");
            }
            Some((_, traced)) if recording.scopes.iter().any(|scope| scope.serial == recording.homes[traced.id()]) => {
                if recording.open_loops > 0 {
                    recording.examples.insert(traced.id(), raw.array.clone());
                }
                return traced.id();
            }
            Some(_) => recording.fail(place, ESCAPED),
            None => {}
        }
        recording.constant(&raw.array)
    }

    /// Fails the trace. Its function goes on with the example, unless the values there are made up.
    pub fn fail(&self, place: Place, message: impl Display) {
        let mut recording = self.lock();
        recording.fail(place, message);
        if recording.skipped().is_some() && !std::thread::panicking() && Trace::current().is_some() {
            drop(recording);
            std::panic::resume_unwind(Box::new(()));
        }
    }

    /// [`fail`](Self::fail), because of an op. The `reason` follows its name, unless a closure is being recorded.
    pub fn refuse(&self, op: &str, place: Place, reason: impl Display) {
        let mut recording = self.lock();
        let Some(error) = recording.closure.as_ref().map(|closure| closure.refusal(op, place)) else {
            drop(recording);
            return self.fail(place, format_args!("`{op}` {reason}"));
        };
        recording.failure.get_or_insert(error);
    }

    /// Records the ops of `compute` as made at `place`.
    pub fn at<R>(&self, place: Place, compute: impl FnOnce() -> R) -> R {
        self.lock().place = Some(place);
        let result = compute();
        self.lock().place = None;
        result
    }
}

const ESCAPED: &str = "this uses a tensor that left a captured branch or loop by a side door, such as a `RefCell`; \
                       assign it to a local variable instead";

impl Recording {
    /// Keeps the first failure: the later ones may only follow from it.
    pub fn fail(&mut self, place: Place, message: impl Display) {
        self.failure.get_or_insert_with(|| Error::new(ErrorKind::Trace, format!("can't trace {place}: {message}")));
    }

    /// The innermost branch around here that the example does not take.
    pub fn skipped(&self) -> Option<Place> {
        self.scopes.iter().rev().find_map(|scope| scope.skipped)
    }

    pub fn open(&mut self, skipped: Option<Place>) {
        self.scopes.push(Scope { serial: self.serials, nodes: Vec::new(), skipped });
        self.serials += 1;
    }

    pub fn close(&mut self) -> Vec<Node> {
        self.scopes.pop().map_or_else(Vec::new, |scope| scope.nodes)
    }

    pub fn define(&mut self, value: Type) -> Id {
        self.types.push(value);
        self.homes.push(self.scopes.last().map_or(0, |scope| scope.serial));
        self.types.len() - 1
    }

    pub fn constant(&mut self, array: &Array) -> Id {
        // A number is read by listings and by the export, and goes with any device from the CPU.
        let number = array.shape().is_empty().then(|| array.host()).transpose().unwrap_or_else(|error| {
            self.failure.get_or_insert(error);
            None
        });
        let array = number.as_ref().unwrap_or(array);
        let layout = array.layout();
        let contents = match array.bytes() {
            Some(bytes) if array.shape().is_empty() => Contents::Scalar(bytes.into()),
            _ => Contents::View(array.buffer_id(), layout.offset(), layout.shape().into(), layout.strides().into()),
        };
        *self.constant_ids.entry((contents, array.dtype())).or_insert_with(|| {
            self.constants.push((self.types.len(), array.clone()));
            self.types.push(Type::fixed(array.dtype(), array.shape()));
            self.homes.push(0);
            self.types.len() - 1
        })
    }

    /// Adds a node to the innermost scope.
    pub fn add(&mut self, node: Node) {
        if let Some(scope) = self.scopes.last_mut() {
            scope.nodes.push(node);
        }
    }

    pub fn finish(&mut self, inputs: Vec<Id>, outputs: Vec<Id>) -> Result<Graph, Error> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let main = Block { inputs, nodes: self.close(), outputs };
        let Recording { types, constants, copies, .. } = std::mem::take(self);
        Ok(Graph { types, main, constants, copies })
    }
}
