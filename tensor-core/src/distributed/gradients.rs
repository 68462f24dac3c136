//! Averages gradients in buckets, each of which leaves as soon as it is full.

use super::World;
use super::transport::Route;
use crate::autograd::engine::{LastUses, backward_watched};
use crate::backend::Array;
use crate::backend::collective::InFlight;
use crate::dtype::Float;
use crate::error::Result;
use crate::nn::{Module, visit};
use crate::ops::elementwise::{add, apply_raw};
use crate::optim::wide;
use crate::tensor::Argument::Owned;
use crate::tensor::{Edge, Raw, Tensor};
use std::collections::HashMap;
use std::ops::Range;

impl World {
    /// Replaces each parameter's gradient with its mean over the ranks. That of a half type is f32, as a sum of
    /// several is.
    ///
    /// A rank that has no gradient for a parameter counts as zeros. If none has, there stays none.
    ///
    /// # Errors
    /// On every rank, if their parameters differ in keys, dtypes or shapes. Nothing is changed then.
    #[doc(alias = "all_reduce")]
    pub fn average_gradients(&self, module: &dyn Module) -> Result<()> {
        self.exchange("average_gradients", module, Ok(None))
    }

    /// `loss.backward()` and then [`average_gradients`](Self::average_gradients). Between cards, the gradients of the last
    /// layers travel while those of the first are computed.
    ///
    /// What earlier backward passes have left is averaged too. So to accumulate, use it only for the last of them.
    ///
    /// # Errors
    /// On every rank, if their parameters differ, or if the backward pass fails on one. Nothing is averaged then.
    #[doc(alias = "DistributedDataParallel")]
    #[track_caller]
    pub fn backward<T: Float>(&self, loss: &Tensor<T>, module: &dyn Module) -> Result<()> {
        self.exchange("backward", module, loss.raw.seeded("backward", None).map(Some))
    }

    fn exchange(&self, op: &str, module: &dyn Module, pass: Result<Option<(&Edge, Raw)>>) -> Result<()> {
        let parameters = visit::parameters(visit::tensors(module));
        self.agree(op, parameters.iter().map(|(path, raw)| (path.as_str(), &raw.array)))?;
        let pass = self.on_all(op, pass)?;
        let uses = pass.as_ref().map(|(root, _)| LastUses::of(root)).unwrap_or_default();
        // A backward pass meets the parameters from last to first.
        let entries = parameters.iter().rev().map(|(_, raw)| Entry::new(raw, &uses));
        let mut buckets = Buckets::new(self, op, entries.collect());
        buckets.send_full();
        let outcome = pass.map_or(Ok(()), |(root, seed)| {
            backward_watched(root, seed, uses, &mut |leaf, gradient| buckets.arrive(leaf, gradient))
        });
        // Even a rank whose pass has failed sends the rest, for the others are waiting.
        let means = self.or_abort(op, buckets.finish());
        self.on_all(op, outcome)?;
        let reached = self.any_each(buckets.entries.iter().map(|entry| entry.is_reached));
        for ((entry, mean), _) in buckets.entries.iter().zip(means).zip(reached).filter(|(_, reached)| *reached) {
            entry.leaf.replace_gradient(Some(mean));
        }
        Ok(())
    }
}

struct Entry<'a> {
    values: &'a Array,
    leaf: &'a Edge,
    /// Whether the backward pass may yet bring it a gradient.
    is_awaited: bool,
    is_reached: bool,
    /// What the pass has brought, until it is sent.
    fresh: Option<Array>,
    /// What the leaf had before, likewise. Holding it keeps the pass from adding to it in place.
    earlier: Option<Array>,
}

impl<'a> Entry<'a> {
    fn new(parameter: &'a Raw, uses: &LastUses) -> Self {
        let leaf = visit::leaf(parameter).expect("a parameter is a leaf");
        let (earlier, is_awaited) = (leaf.gradient().flatten(), uses.has(leaf));
        Entry { values: &parameter.array, leaf, is_awaited, is_reached: earlier.is_some(), fresh: None, earlier }
    }

    /// The real numbers of its gradient.
    fn len(&self) -> usize {
        wide::form(self.values).1.iter().product()
    }

    /// Its whole gradient, as those numbers.
    fn take_flat(&mut self) -> Result<Array> {
        let (kind, device) = (wide::form(self.values).0, self.values.device());
        let len = self.len();
        let flat = |gradient: Array| wide::widen(&gradient.to(device)?)?.reshape(&[len]);
        let [earlier, fresh] = [self.earlier.take(), self.fresh.take()].map(|part| part.map(flat).transpose());
        match (earlier?, fresh?) {
            (Some(a), Some(b)) => {
                Ok(apply_raw(add::kernels().at(kind.dtype), &mut [Owned(a.into()), Owned(b.into())])?.array)
            }
            (a, b) => a.or(b).map_or_else(|| Array::zeros_on(device, kind, &[len]), Ok),
        }
    }
}

/// All ranks have the same buckets, and send them in the same order.
struct Buckets<'a> {
    world: &'a World,
    op: &'a str,
    entries: Vec<Entry<'a>>,
    /// Of each leaf among the entries.
    places: HashMap<u64, usize>,
    /// Runs of entries, each with one dtype.
    runs: Vec<(Range<usize>, Route<'a>)>,
    sent: Vec<InFlight>,
}

impl<'a> Buckets<'a> {
    fn new(world: &'a World, op: &'a str, entries: Vec<Entry<'a>>) -> Self {
        let wanted = world.any_each(entries.iter().map(|entry| entry.is_awaited || entry.is_reached));
        let entries: Vec<_> =
            entries.into_iter().zip(wanted).filter_map(|(entry, is_wanted)| is_wanted.then_some(entry)).collect();
        let routes = world.routes(&entries.iter().map(|entry| entry.values.device()).collect::<Vec<_>>());
        let most = world.largest(&[world.bucket_bytes.min(1 << 40) as u64])[0] as usize;
        let (mut runs, mut bytes) = (Vec::<(Range<usize>, Route)>::new(), 0);
        let dtype = |place: usize| wide::form(entries[place].values).0.dtype;
        for (place, route) in routes.into_iter().enumerate() {
            let own = entries[place].len() * dtype(place).size();
            bytes += own;
            match runs.last_mut() {
                Some((run, way))
                    if bytes <= most && dtype(run.start) == dtype(place) && way.is_some() == route.is_some() =>
                {
                    run.end += 1;
                }
                _ => {
                    runs.push((place..place + 1, route));
                    bytes = own;
                }
            }
        }
        let places = entries.iter().map(|entry| entry.leaf.identity()).zip(0..).collect();
        Buckets { world, op, entries, places, runs, sent: Vec::new() }
    }

    fn arrive(&mut self, leaf: &Edge, gradient: &Array) {
        let Some(entry) = self.places.get(&leaf.identity()).map(|&place| &mut self.entries[place]) else { return };
        (entry.is_awaited, entry.is_reached, entry.fresh) = (false, true, Some(gradient.clone()));
        self.send_full();
    }

    fn send_full(&mut self) {
        while let Some((run, route)) = self.runs.get(self.sent.len()).cloned()
            && !self.entries[run.clone()].iter().any(|entry| entry.is_awaited)
        {
            let started = packed(&mut self.entries[run], route).and_then(|flat| self.world.start_average(flat, route));
            self.sent.push(self.world.or_abort(self.op, started));
        }
    }

    /// The mean of each entry, as a view of its bucket.
    fn finish(&mut self) -> Result<Vec<Array>> {
        self.entries.iter_mut().for_each(|entry| entry.is_awaited = false);
        self.send_full();
        let mut means = Vec::new();
        for ((run, _), arrival) in self.runs.iter().zip(self.sent.drain(..)) {
            let (flat, mut start) = (arrival()?, 0);
            for entry in &self.entries[run.clone()] {
                let part =
                    flat.view(flat.layout().slice(0, start, entry.len(), 1)).reshape(&wide::form(entry.values).1)?;
                means.push(wide::narrow(&part, entry.values.kind().compute())?.to(entry.values.device())?);
                start += entry.len();
            }
        }
        Ok(means)
    }
}

fn packed(entries: &mut [Entry], route: Route) -> Result<Array> {
    let flat =
        |entry: &mut Entry| entry.take_flat().and_then(|flat| if route.is_some() { Ok(flat) } else { flat.host() });
    let parts = entries.iter_mut().map(flat).collect::<Result<Vec<_>>>()?;
    Array::concatenate(parts[0].kind(), &[parts.iter().map(Array::numel).sum()], 0, &Vec::from_iter(&parts))
}
