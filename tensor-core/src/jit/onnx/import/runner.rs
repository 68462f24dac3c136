//! Runs a model fast: in pieces that are traced and fused for the shapes that they meet.
//!
//! A piece ends at a node that no trace can keep, such as one whose shape depends on data. That node runs eagerly, and
//! the shapes of its results choose the next piece. So a piece is found by all the shapes on the way to it, and whatever
//! it computes from shapes alone is a constant in it.
//!
//! A trace costs more than a run, so shapes are traced only when they come a second time. A decoder, whose cache has
//! another length at each step, just runs eagerly.

use super::Model;
use super::graph::{Node, Slot, Value};
use super::interpreter::{Frame, Mode, Session};
use crate::backend::{Array, Device, settle};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Type;
use crate::jit::fuse::{Plan, Weights};
use crate::layout::Dims;
use crate::tensor::trace::{Trace, is_free};
use crate::tensor::{Raw, no_grad};
use std::collections::{HashMap, HashSet};
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// When the pieces take more than this, all are dropped.
const MAX_BYTES: usize = 128 << 20;
/// About what a node or a key takes.
const ENTRY_BYTES: usize = 1024;

/// A model with weights that don't change, on one device.
pub struct Runner {
    model: Arc<Model>,
    session: Session,
    weights: Weights,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    /// `None` for shapes that have come once.
    pieces: HashMap<Key, Option<Arc<Piece>>>,
    serials: usize,
    bytes: usize,
}

/// The serial number of the piece before, or 0, and the types of the values that have been made since.
type Key = (usize, Vec<Option<(DType, Dims)>>);

struct Piece {
    serial: usize,
    /// It is missing if the piece computes nothing from data.
    plan: Option<Plan>,
    inputs: Vec<Slot>,
    outputs: Vec<Slot>,
    /// What it leaves behind that depends on shapes alone.
    known: Vec<(Slot, Value)>,
    /// The earlier values that nothing after it needs.
    last_uses: Vec<Slot>,
    /// The node after it.
    end: usize,
}

impl Runner {
    /// With an array for each of the model's [`weights`](Model::weights).
    pub fn new(model: Arc<Model>, weights: &[Array], device: Device) -> Result<Runner> {
        let mut session = Session::new(&model, device, &Vec::from_iter(weights.iter().cloned().map(Raw::from)))?;
        session.fold(&model);
        Ok(Runner { model, session, weights: Weights::default(), cache: Mutex::default() })
    }

    pub fn run(&self, inputs: &[Array]) -> Result<Vec<Array>> {
        let inputs = Vec::from_iter(inputs.iter().cloned().map(Raw::from));
        let attempt = |fused: bool| {
            let mut frame = Frame::new(&self.session);
            self.model.start(&mut frame, &inputs);
            if fused { self.pieces(&mut frame) } else { frame.nodes(&self.model.main.nodes) }?;
            let outputs = self.model.finish(&frame);
            settle(self.session.device).and(outputs)
        };
        // Only an eager run knows which node an error comes from.
        let outputs = no_grad(|| attempt(true).or_else(|error| attempt(false).and(Err(error))))?;
        Ok(outputs.into_iter().map(|output| output.array).collect())
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn pieces(&self, frame: &mut Frame) -> Result<()> {
        let nodes = &self.model.main.nodes;
        // Whether each value may differ between two runs with the same shapes.
        let mut is_data = vec![false; self.model.slots];
        let (mut fresh, mut serial, mut start, mut tracing) = (self.model.main.inputs.clone(), 0, 0, false);
        loop {
            let type_of = |&slot: &Slot| match frame.get(slot) {
                Some(Value::Tensor(raw)) => Some((raw.dtype(), Dims::from_slice(raw.shape()))),
                _ => None,
            };
            let key = (serial, fresh.iter().map(type_of).collect());
            fresh.iter().for_each(|&slot| is_data[slot] = true);
            let found = self.cache().pieces.get(&key).cloned();
            let piece = match found {
                Some(Some(piece)) => piece.run(frame).map(|()| piece)?,
                None if !tracing => {
                    self.cache().insert(key, None, 0);
                    return frame.nodes(&nodes[start..]);
                }
                _ => {
                    tracing = true;
                    let (piece, bytes) = self.record(frame, start, &is_data)?;
                    let piece = Arc::new(piece);
                    self.cache().insert(key, Some(piece.clone()), bytes);
                    piece
                }
            };
            piece.outputs.iter().for_each(|&slot| is_data[slot] = true);
            let Some(node) = nodes.get(piece.end) else { return Ok(()) };
            frame.nodes(std::slice::from_ref(node))?;
            (fresh, serial, start) = (node.results().collect(), piece.serial, piece.end + 1);
        }
    }

    /// Runs the nodes from `start` under a trace, as far as that goes. It gives the piece, and the memory that it takes.
    fn record(&self, frame: &mut Frame, start: usize, is_data: &[bool]) -> Result<(Piece, usize)> {
        let (nodes, running) = (&self.model.main.nodes, Trace::start());
        let (trace, mut inputs, mut input_ids, mut end) = (&running.trace, Vec::new(), Vec::new(), start);
        frame.mode = Mode::Traced;
        'nodes: for node in &nodes[start..] {
            if !self.session.is_folded(node) {
                for slot in node.uses().filter(|&slot| is_data[slot]) {
                    let Some(Value::Tensor(raw)) = frame.get(slot) else { break 'nodes };
                    if raw.trace.is_none() {
                        let id = trace.lock().define(Type::fixed(raw.dtype(), raw.shape()));
                        frame.set(slot, Some(Value::Tensor(trace.tensor(id, raw.array.clone()))));
                        inputs.push(slot);
                        input_ids.push(id);
                    }
                }
                let is_fixed = |value: &Value| match value {
                    Value::Tensor(raw) => !(0..raw.rank()).any(|axis| is_free(raw, axis)),
                    _ => false,
                };
                let results = frame.results(node);
                let failure = trace.lock().failure.take();
                match results {
                    Ok(results) if failure.is_none() && results.iter().all(is_fixed) => frame.store(node, results),
                    _ => break,
                }
            }
            end += 1;
        }
        frame.mode = Mode::Eager;

        let made: HashSet<Slot> = nodes[start..end].iter().flat_map(Node::results).collect();
        let (mut outputs, mut output_ids, mut known, mut bytes) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for slot in nodes[start..end].iter().flat_map(Node::results).chain(inputs.iter().copied()) {
            let Some(Value::Tensor(raw)) = frame.set(slot, None) else { continue };
            let value = Value::Tensor(raw.array.clone().into());
            match &raw.trace {
                _ if !made.contains(&slot) => {}
                Some(_) => {
                    outputs.push(slot);
                    output_ids.push(trace.id(&raw, Location::caller()));
                }
                None => {
                    bytes += raw.array.unbroadcast()?.numel() * raw.dtype().size();
                    known.push((slot, value.clone()));
                }
            }
            frame.set(slot, Some(value));
        }
        let graph = trace.lock().finish(input_ids, output_ids)?;
        drop(running);
        bytes += graph.main.nodes.len() * ENTRY_BYTES + self.session.bytes_beside(&graph.constants)?;
        let plan = (!outputs.is_empty()).then(|| Plan::new(graph, self.session.device, &self.weights)).transpose()?;
        let last_uses = nodes[start..end].iter().flat_map(|node| &node.last_uses).filter(|slot| !made.contains(slot));
        let mut cache = self.cache();
        cache.serials += 1;
        let last_uses = last_uses.copied().collect();
        Ok((Piece { serial: cache.serials, plan, inputs, outputs, known, last_uses, end }, bytes))
    }
}

impl Cache {
    fn insert(&mut self, key: Key, piece: Option<Arc<Piece>>, bytes: usize) {
        if self.bytes > MAX_BYTES && key.0 == 0 || self.bytes > 2 * MAX_BYTES {
            (self.pieces, self.bytes) = (HashMap::new(), 0);
        }
        self.bytes += bytes + ENTRY_BYTES + 64 * key.1.len();
        self.pieces.insert(key, piece);
    }
}

impl Piece {
    fn run(&self, frame: &mut Frame) -> Result<()> {
        let array = |&slot: &Slot| match frame.get(slot) {
            Some(Value::Tensor(raw)) => Some(raw.array.clone()),
            _ => None,
        };
        let inputs = self.inputs.iter().filter_map(array).collect();
        frame.free(&self.last_uses);
        let outputs = self.plan.as_ref().map(|plan| plan.run(inputs)).transpose()?.unwrap_or_default();
        let outputs = self.outputs.iter().zip(outputs).map(|(&slot, array)| (slot, Value::Tensor(array.into())));
        outputs.chain(self.known.iter().cloned()).for_each(|(slot, value)| _ = frame.set(slot, Some(value)));
        Ok(())
    }
}
