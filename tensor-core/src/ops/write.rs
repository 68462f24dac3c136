//! What a write to a tensor means for its gradient.
//!
//! A write replaces the tensor with the result of an op on it, between `begin_write` and `end_write`.
//! Outside `no_grad` that op is recorded, and a tracked leaf refuses. Inside, the tensor keeps its place
//! in the graph: a leaf keeps its identity and its gradient.

use crate::error::{Result, bail};
use crate::tensor::{Edge, Raw, is_grad_enabled};

impl Raw {
    /// Returns the place in the graph that the write must keep.
    pub(crate) fn begin_write(&self, op: &str) -> Result<Option<Edge>> {
        match &self.origin {
            Some(edge) if !is_grad_enabled() => Ok(Some(edge.clone())),
            Some(edge) if edge.is_leaf() => bail!(
                Autograd,
                "{op}: can't write to a tracked leaf while gradients are \
                recorded; update it inside `no_grad(|| ..)`, or compute a new tensor"
            ),
            _ => Ok(None),
        }
    }

    pub(crate) fn end_write(&mut self, kept: Option<Edge>) {
        if kept.is_some() {
            self.origin = kept;
        }
    }
}
