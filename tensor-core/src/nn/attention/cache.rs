//! The keys and values of the positions that have been decoded so far.

use crate::backend::{Array, profile};
use crate::dtype::{DType, Float, Integer};
use crate::error::{OrPanic, Result, bail};
use crate::layout::{Dims, Layout};
use crate::ops::layers::attention::{Settings, attend};
use crate::ops::layers::masks::Masks;
use crate::tensor::{Raw, Tensor, is_grad_enabled, trace};
use std::fmt;
use std::marker::PhantomData;

/// The positions that a cache first makes room for.
const LEAST_ROOM: usize = 32;

/// The keys and values of one attention layer, for decoding a few positions at a time.
///
/// It starts empty, takes its shape from the first call, and doubles its room when that is full. In between, a
/// step writes only its own positions. If gradients are tracked each step copies the cache instead, so decode
/// inside [`no_grad`](crate::no_grad). A clone is cheap, and goes its own way.
///
/// It holds the keys and values in their own dtype and with their own heads, which may be fewer than the queries'.
/// A program can't keep a cache from run to run, so a trace that writes to one from outside fails.
#[doc(alias = "past_key_values")]
#[derive(Clone, Default)]
pub struct KvCache<T> {
    pub(super) store: Store,
    dtype: PhantomData<T>,
}

#[derive(Clone, Default)]
pub(super) struct Store {
    /// The keys and the values, each with room for `len` positions or more along its last axis but one.
    buffers: Option<[Raw; 2]>,
    len: usize,
    /// What they are rounded to, if not to their own dtype.
    dtype: Option<DType>,
    home: trace::Home,
    /// For a decoder: the source and the weights that were last seen, and the keys and values made from them.
    pub source: Option<(Vec<Array>, [Raw; 2])>,
}

impl<T: Float> KvCache<T> {
    /// An empty cache, which holds no memory.
    pub fn new() -> KvCache<T> {
        KvCache::default()
    }

    /// An empty cache that rounds the keys and values to `S`: `stored_as::<f16>()` halves the memory of an f32 model's.
    pub fn stored_as<S: Float>() -> KvCache<T> {
        KvCache { store: Store { dtype: Some(S::DTYPE), ..Store::default() }, dtype: PhantomData }
    }

    /// The number of cached positions, which is the position of the next one.
    #[track_caller]
    pub fn len(&self) -> usize {
        self.store.read_len("KvCache::len")
    }

    /// Whether no position is cached.
    #[track_caller]
    pub fn is_empty(&self) -> bool {
        self.store.read_len("KvCache::is_empty") == 0
    }

    /// Forgets all but the first `len` positions, and keeps the room.
    #[doc(alias = "clear", alias = "crop")]
    #[track_caller]
    pub fn truncate(&mut self, len: usize) {
        if len == 0 {
            // No positions are none at any size of a trace's inputs.
            self.store.buffers.iter_mut().flatten().for_each(|buffer| buffer.trace = None);
        }
        self.store.len = self.store.read_len("KvCache::truncate").min(len);
    }

    /// Keeps the sequences of the batch at `indices`, in that order, as a beam search does.
    #[doc(alias = "reorder_cache")]
    #[track_caller]
    pub fn reorder<I: Integer>(&mut self, indices: &Tensor<I>) {
        if let Some([keys, values]) = &self.store.buffers
            && self.store.home.admits("KvCache", &[keys, values, &indices.raw])
        {
            assert!(keys.rank() > 2, "KvCache: keys of shape {:?} have no batch axis to reorder", keys.shape());
            let (keys, values) = (keys.index_select(0, &indices.raw), values.index_select(0, &indices.raw));
            self.store.buffers = Some([keys.or_panic(), values.or_panic()]);
        }
    }

    /// Adds `[.., positions, depth]` keys and `[.., positions, width]` values, and gives views of all so far.
    ///
    /// Drop the views before the next step, or it must copy the cache. For causal attention use
    /// [`attend`](Self::attend): with these views, [`Masks::causal`] would count from the first key.
    ///
    /// # Panics
    /// If the other axes differ from those of the cached keys and values. The cache is then as it was.
    #[track_caller]
    pub fn append(&mut self, key: &Tensor<T>, value: &Tensor<T>) -> (Tensor<T>, Tensor<T>) {
        if !self.store.home.admits("KvCache", &[&key.raw, &value.raw]) {
            // The trace has failed. It runs to its end on a copy, which spares this cache.
            let [keys, values] = self.store.clone().stage([&key.raw, &value.raw]).or_panic();
            return (keys.cast(T::DTYPE).or_panic().typed(), values.cast(T::DTYPE).or_panic().typed());
        }
        let [keys, values] = self.store.stage([&key.raw, &value.raw]).or_panic();
        self.store.len = positions(&keys);
        (keys.cast(T::DTYPE).or_panic().typed(), values.cast(T::DTYPE).or_panic().typed())
    }

    /// [`append`](Self::append), then [`scaled_dot_product_attention`](crate::nn::scaled_dot_product_attention) to all
    /// positions so far. For a causal mask, a window and documents, the queries come after those that were cached before.
    #[track_caller]
    pub fn attend(&mut self, query: &Tensor<T>, key: &Tensor<T>, value: &Tensor<T>, masks: &Masks) -> Tensor<T> {
        self.attend_with(query, key, value, masks, 0.0, None)
    }

    /// [`attend`](Self::attend) that drops each weight with probability `dropout`, and takes a `scale` in place of
    /// `1 / sqrt(depth)`.
    #[track_caller]
    pub fn attend_with(
        &mut self,
        query: &Tensor<T>,
        key: &Tensor<T>,
        value: &Tensor<T>,
        masks: &Masks,
        dropout: f64,
        scale: Option<f64>,
    ) -> Tensor<T> {
        self.store.attend([&query.raw, &key.raw, &value.raw], masks, dropout, scale).or_panic().typed()
    }
}

fn positions(x: &Raw) -> usize {
    x.shape()[x.rank() - 2]
}

fn with_positions(x: &Raw, positions: usize) -> Dims {
    let mut shape = Dims::from_slice(x.shape());
    shape[x.rank() - 2] = positions;
    shape
}

impl Store {
    #[track_caller]
    fn read_len(&self, op: &'static str) -> usize {
        for buffer in self.buffers.iter().flatten() {
            trace::read_size(op, buffer, Some(buffer.rank() - 2));
        }
        self.len
    }

    #[track_caller]
    pub fn attend(
        &mut self,
        [query, key, value]: [&Raw; 3],
        masks: &Masks,
        dropout: f64,
        scale: Option<f64>,
    ) -> Result<Raw> {
        // A failed trace runs to its end on a copy, which spares this cache.
        let mut copy = (!self.home.admits("KvCache", &[key, value])).then(|| self.clone());
        let store = copy.as_mut().unwrap_or(self);
        let [keys, values] = store.stage([key, value])?;
        let result = attend([query, &keys, &values], masks, Settings { dropout, scale, past: store.len })?;
        store.len = positions(&keys);
        Ok(result)
    }

    /// Writes past the end and gives all the keys and values. They count only once the caller has moved the end.
    #[track_caller]
    fn stage(&mut self, [key, value]: [&Raw; 2]) -> Result<[Raw; 2]> {
        let _op = profile::op("kv_cache");
        let dtype = self.dtype.unwrap_or(key.dtype());
        let new @ [key, value] = [&key.cast(dtype)?, &value.cast(dtype)?];
        if key.rank() < 2 || value.rank() < 2 || positions(key) != positions(value) {
            bail!(
                Shape,
                "KvCache: keys {:?} and values {:?} must both be [.., positions, width]",
                key.shape(),
                value.shape()
            );
        }
        self.read_len("KvCache");
        let fits = |old: &[Raw; 2]| {
            old.iter()
                .zip(new)
                .all(|(old, new)| with_positions(old, 0) == with_positions(new, 0) && old.device() == new.device())
        };
        match &self.buffers {
            Some(old) if fits(old) => {}
            Some([keys, _]) if self.len > 0 && keys.device() != key.device() => {
                return Err(keys.device().clash(key.device()).within("KvCache"));
            }
            Some([keys, values]) if self.len > 0 => bail!(
                Shape,
                "KvCache: it holds keys {:?} and values {:?}, which {:?} and {:?} can't follow",
                with_positions(keys, self.len),
                with_positions(values, self.len),
                key.shape(),
                value.shape()
            ),
            _ => self.buffers = Some([key.array.clone().into(), value.array.clone().into()]),
        }
        let [keys, values] = self.buffers.as_mut().expect("they were just set");
        let total = self.len + positions(key);
        match [make_room(keys, self.len, key)?, make_room(values, self.len, value)?] {
            [Some(of_key), Some(of_value)] => {
                Array::write_pair([(&mut keys.array, of_key, &key.array), (&mut values.array, of_value, &value.array)])?
            }
            [Some(room), None] => keys.array.write(&room, &key.array)?,
            [None, Some(room)] => values.array.write(&room, &value.array)?,
            [None, None] => {}
        }
        Ok([keys, values].map(|all| match positions(all) == total {
            true => all.clone(),
            false => all.array.view(span(&all.array, 0, total)).into(),
        }))
    }
}

fn span(array: &Array, start: usize, len: usize) -> Layout {
    array.layout().slice(array.shape().len() - 2, start, len, 1)
}

/// Where `new` is to be written, after the first `len` positions of `buffer`. If autograd or a trace has to see that,
/// the buffer becomes those and `new` instead.
#[track_caller]
fn make_room(buffer: &mut Raw, len: usize, new: &Raw) -> Result<Option<Layout>> {
    let total = len + positions(new);
    let recorded = |x: &Raw| x.trace.is_some() || x.origin.is_some() && is_grad_enabled();
    if len == 0 && recorded(new) {
        *buffer = new.clone();
        return Ok(None);
    }
    if len > 0 && (recorded(new) || recorded(buffer)) {
        *buffer = Raw::cat("KvCache", &[&buffer.narrow("KvCache", -2, 0, len as i128)?, new], -2)?;
        return Ok(None);
    }
    let room = positions(buffer);
    if total > room || !buffer.array.is_writable() {
        let room = if total > room { total.max(2 * room) } else { room }.max(LEAST_ROOM);
        let mut larger = Array::zeros_on(new.device(), new.kind(), &with_positions(new, room))?;
        larger.write(&span(&larger, 0, len), &buffer.array.view(span(&buffer.array, 0, len)))?;
        buffer.array = larger;
    }
    (buffer.origin, buffer.trace) = (None, None);
    Ok(Some(span(&buffer.array, len, total - len)))
}

impl<T> fmt::Debug for KvCache<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvCache").field("len", &self.store.len).finish_non_exhaustive()
    }
}
