//! What is computed from weights alone: folded, packed and moved ones.

use crate::backend::{Array, Packed};
use crate::error::Result;
use std::collections::HashMap;
use std::fmt::Write;
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// A cache for the plans of one model. An entry lasts as long as a plan holds it.
#[derive(Default)]
pub struct Weights(Mutex<HashMap<String, Weak<Derived>>>);

#[derive(Default)]
pub(super) struct Derived {
    pub arrays: Vec<Array>,
    pub packed: Option<Packed>,
    /// They are known by their addresses, which must not be given to other arrays.
    sources: Vec<Array>,
}

impl From<Vec<Array>> for Derived {
    fn from(arrays: Vec<Array>) -> Derived {
        Derived { arrays, ..Derived::default() }
    }
}

impl From<Option<Packed>> for Derived {
    fn from(packed: Option<Packed>) -> Derived {
        Derived { packed, ..Derived::default() }
    }
}

impl Weights {
    /// What `make` gives. `key` names its work, with every setting.
    pub(super) fn derive(
        &self,
        mut key: String,
        sources: &[&Array],
        make: &dyn Fn() -> Result<Derived>,
    ) -> Result<Arc<Derived>> {
        for source in sources {
            let (layout, dtype) = (source.layout(), source.dtype());
            let (buffer, offset, shape, strides) =
                (source.buffer_id(), layout.offset(), layout.shape(), layout.strides());
            // Each trace makes its numbers anew.
            _ = match source.bytes().filter(|_| shape.is_empty()) {
                Some(bytes) => write!(key, " {dtype} {bytes:?}"),
                None => write!(key, " {dtype} {buffer} {offset} {shape:?} {strides:?}"),
            };
        }
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = lock().get(&key).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let mut made = make()?;
        made.sources.extend(sources.iter().copied().cloned());
        let (made, mut all) = (Arc::new(made), lock());
        if all.len() == all.capacity() {
            all.retain(|_, entry| entry.strong_count() > 0);
        }
        all.insert(key, Arc::downgrade(&made));
        Ok(made)
    }
}
