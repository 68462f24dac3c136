//! The nodes that tracked tensors point to.

use super::steps::{Steps, Use};
use super::{Backward, Gradients, Raw};
use crate::backend::{Array, Device};
use crate::error::Result;
use smallvec::SmallVec;
use std::panic::{Location, RefUnwindSafe, UnwindSafe};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// One result of a node.
pub struct Edge {
    pub(crate) node: Arc<Node>,
    result: u32,
    /// For a leaf, which of its [`Steps`] wrote this tensor's values.
    version: u32,
}

impl Clone for Edge {
    #[inline]
    fn clone(&self) -> Edge {
        self.at_version(self.version)
    }
}

impl Drop for Edge {
    #[inline]
    fn drop(&mut self) {
        if self.version != 0 {
            self.node.steps.count(self.version, false);
        }
    }
}

/// Numbers the nodes in the order that they are made.
static CLOCK: AtomicU64 = AtomicU64::new(0);

pub(crate) type Derivative = Box<dyn Fn(&Backward) -> Result<Gradients> + Send + Sync>;
pub(crate) type Edges = SmallVec<[Option<Edge>; 2]>;

/// A leaf, or an op that was applied.
pub(crate) struct Node {
    pub name: &'static str,
    pub at: &'static Location<'static>,
    /// Grows with time, so that a node is younger than its inputs.
    pub age: u64,
    /// `None` where an input is not tracked.
    pub inputs: Edges,
    /// Where the inputs were, and so where their gradients go. Empty if all were on the CPU.
    pub devices: Box<[Device]>,
    pub results: usize,
    /// `None` for a leaf.
    pub derivative: Option<Derivative>,
    pub steps: Steps,
    state: Mutex<State>,
}

// A panic can't leave a node half changed, so tensors may cross `catch_unwind`.
impl RefUnwindSafe for Node {}
impl UnwindSafe for Node {}

pub(crate) struct State {
    /// `None` once a backward pass has freed them.
    pub saved: Option<SmallVec<[Saved; 2]>>,
    /// The results that keep their gradient, and what they have: a leaf's only one, and the retained. It is f32 for
    /// a half type that has had several, and may have any strides.
    pub kept: Vec<(usize, Option<Array>)>,
    pub hooks: Vec<Arc<Hook>>,
}

/// A hook is given the gradient of one result, and may replace it.
pub(crate) struct Hook {
    pub result: usize,
    pub at: &'static Location<'static>,
    pub function: Box<dyn Fn(Raw) -> Option<Raw> + Send + Sync>,
}

pub(crate) struct Saved {
    pub raw: Raw,
    /// Set for the node's own result, which is held untracked: it must not keep its node alive.
    pub result: Option<usize>,
}

impl Node {
    pub fn new(
        name: &'static str,
        at: &'static Location<'static>,
        (inputs, devices): (Edges, Box<[Device]>),
        results: usize,
        derivative: Option<Derivative>,
        saved: SmallVec<[Saved; 2]>,
    ) -> Arc<Node> {
        let kept = if derivative.is_none() { vec![(0, None)] } else { Vec::new() };
        let state = Mutex::new(State { saved: Some(saved), kept, hooks: Vec::new() });
        let (age, steps) = (CLOCK.fetch_add(1, Relaxed), Steps::default());
        Arc::new(Node { name, at, age, inputs, devices, results, derivative, steps, state })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Moves out everything that points to another node.
    fn unlink(&mut self, into: &mut SmallVec<[Arc<Node>; 8]>) {
        let saved = &mut self.state.get_mut().unwrap_or_else(PoisonError::into_inner).saved;
        let saved = saved.iter_mut().flatten().map(|saved| &mut saved.raw.origin);
        for edge in saved.chain(&mut self.inputs) {
            if let Some(edge) = edge.take() {
                into.push(edge.node.clone());
            }
        }
    }
}

/// With a loop, because recursion would overflow the stack on a long chain.
impl Drop for Node {
    fn drop(&mut self) {
        let mut pending = SmallVec::new();
        self.unlink(&mut pending);
        while let Some(node) = pending.pop() {
            if let Some(mut node) = Arc::into_inner(node) {
                node.unlink(&mut pending);
            }
        }
    }
}

impl State {
    pub fn kept_mut(&mut self, result: usize) -> Option<&mut Option<Array>> {
        self.kept.iter_mut().find(|(kept, _)| *kept == result).map(|(_, gradient)| gradient)
    }
}

impl Edge {
    #[inline]
    pub(crate) fn new(node: &Arc<Node>, result: usize) -> Edge {
        Edge { node: node.clone(), result: result.try_into().expect("an op has fewer than 2^32 results"), version: 0 }
    }

    #[track_caller]
    pub(crate) fn leaf() -> Edge {
        let node = Node::new("with_grad", Location::caller(), Default::default(), 1, None, SmallVec::new());
        Edge { node, result: 0, version: 0 }
    }

    #[inline]
    pub(crate) fn result(&self) -> usize {
        self.result as usize
    }

    #[inline]
    pub(crate) fn version(&self) -> u32 {
        self.version
    }

    #[inline]
    fn at_version(&self, version: u32) -> Edge {
        if version != 0 {
            self.node.steps.count(version, true);
        }
        Edge { node: self.node.clone(), result: self.result, version }
    }

    /// This leaf, for the values that an optimizer has just written.
    pub(crate) fn stepped(&self) -> Edge {
        self.at_version(self.node.steps.advance(self.version, CLOCK.load(Relaxed)))
    }

    /// This leaf, for values that were loaded, which count as up to date.
    pub(crate) fn loaded(&self) -> Edge {
        let edge = self.at_version(self.node.steps.newest());
        edge.note(Use::Computed);
        edge
    }

    /// Records a use of this tensor's values, for the checks of [`Steps`].
    #[inline]
    pub(crate) fn note(&self, usage: Use) {
        if self.version != 0 {
            self.node.steps.note(self.version, usage);
        }
    }

    pub(crate) fn is_leaf(&self) -> bool {
        self.node.derivative.is_none()
    }

    /// Equal for a leaf and its clones, and never reused.
    pub(crate) fn identity(&self) -> u64 {
        self.node.age
    }

    /// The op that made the tensor, and where.
    pub(crate) fn maker(&self) -> (&'static str, &'static Location<'static>) {
        (self.node.name, self.node.at)
    }

    /// `None` if the tensor keeps no gradient, and `Some(None)` if it has none yet.
    pub(crate) fn gradient(&self) -> Option<Option<Array>> {
        self.node.state().kept_mut(self.result()).cloned()
    }

    /// Replaces the gradient, and forgets the backward passes that added to it.
    pub(crate) fn reset_gradient(&self, gradient: Option<Array>) {
        if gradient.is_none() {
            self.node.steps.note_cleared();
        }
        self.replace_gradient(gradient);
        self.node.steps.forget_gradient();
    }

    /// Makes the tensor keep a gradient, and swaps it for this one.
    pub(crate) fn replace_gradient(&self, gradient: Option<Array>) -> Option<Array> {
        let mut state = self.node.state();
        match state.kept_mut(self.result()) {
            Some(kept) => std::mem::replace(kept, gradient),
            None => {
                state.kept.push((self.result(), gradient));
                None
            }
        }
    }
}
