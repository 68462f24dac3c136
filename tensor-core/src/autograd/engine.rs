//! Walks a graph from its youngest node to its oldest, without recursion.

use crate::error::{Error, ErrorKind, Result, bail};
use crate::sort::order_by;
use crate::tensor::graph::{Node, Saved};
use crate::tensor::{Backward, Edge, Gradients, Raw, is_grad_enabled, no_grad};
use smallvec::SmallVec;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// The nodes that a gradient has reached, by age, with what each of their results has so far.
#[derive(Default)]
struct Frontier(BTreeMap<u64, Waiting>);

struct Waiting {
    node: Arc<Node>,
    gradients: SmallVec<[Option<Raw>; 1]>,
}

impl Frontier {
    fn add(&mut self, edge: &Edge, gradient: Raw) -> Result<()> {
        let waiting = self.0.entry(edge.node.age).or_insert_with(|| {
            let mut gradients = SmallVec::new();
            (0..edge.node.results).for_each(|_| gradients.push(None));
            Waiting { node: edge.node.clone(), gradients }
        });
        let sum = &mut waiting.gradients[edge.result];
        *sum = Some(match sum.take() {
            Some(earlier) => earlier.accumulate(gradient)?,
            None => gradient,
        });
        Ok(())
    }

    /// The youngest node. All that use its results are younger, so its gradients are complete.
    fn pop(&mut self) -> Option<Waiting> {
        Some(self.0.pop_last()?.1)
    }

    /// Runs a node's derivative, and passes the gradients on to the inputs that are `wanted`.
    fn step(&mut self, waiting: Waiting, free: bool, wanted: impl Fn(&Edge) -> bool) -> Result<()> {
        let Waiting { node, gradients } = waiting;
        let mut needs = SmallVec::<[bool; 8]>::new();
        node.inputs.iter().for_each(|edge| needs.push(edge.as_ref().is_some_and(&wanted)));
        if !needs.contains(&true) {
            return Ok(());
        }
        let blame = |error: Error| error.within(format_args!("backward of `{}` at {}", node.name, node.at));
        let mut parts = derive(&node, &gradients, &needs, free).map_err(blame)?;
        drop(gradients);
        for (input, ((edge, part), needed)) in node.inputs.iter().zip(&mut parts).zip(&needs).enumerate() {
            if let (Some(edge), Some(part), true) = (edge, part.take(), needed) {
                let device = node.devices.get(input).copied().unwrap_or_default();
                part.to(device).and_then(|part| self.add(edge, part)).map_err(blame)?;
            }
        }
        Ok(())
    }
}

fn derive(node: &Arc<Node>, gradients: &[Option<Raw>], needs: &[bool], free: bool) -> Result<Gradients> {
    let Some(derivative) = &node.derivative else { return Ok(Gradients::new()) };
    let mut tensors = SmallVec::<[Raw; 2]>::new();
    {
        let mut state = node.state();
        let Some(saved) = &mut state.saved else {
            bail!(
                Autograd,
                "an earlier backward pass freed its saved tensors; run the forward pass again, add the \
                losses up before one `backward`, or use `autograd::grad`, which keeps the graph"
            );
        };
        // As in PyTorch, an op that saved nothing can be passed any number of times.
        if free && !saved.is_empty() {
            saved.drain(..).for_each(|saved| tensors.push(saved.raw));
            state.saved = None;
        } else {
            for Saved { raw, result } in saved {
                let own = result.map(|result| Edge { node: node.clone(), result });
                tensors.push(Raw { origin: own.or_else(|| raw.origin.clone()), ..raw.detached() });
            }
        }
    }
    let differentiate = |y: &Raw, inputs: &[&Raw]| super::grad::gradients("grad", y, None, inputs);
    // Typed ops in a derivative panic on failure. That becomes an error with the forward op's line.
    catch_unwind(AssertUnwindSafe(|| derivative(&Backward { gradients, saved: &tensors, needs, differentiate })))
        .unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(Error::new(ErrorKind::Autograd, message.unwrap_or("it panicked")))
        })
}

/// Adds into the gradient of each leaf and retained tensor, and frees the saved tensors.
pub(super) fn backward(root: &Edge, seed: Raw) -> Result<()> {
    no_grad(|| {
        let (mut frontier, mut arrived) = (Frontier::default(), Vec::new());
        frontier.add(root, seed.detached())?;
        while let Some(mut waiting) = frontier.pop() {
            let node = &waiting.node;
            for &(result, _) in &node.state().kept {
                let gradient = &mut waiting.gradients[result];
                let gradient = if node.derivative.is_some() { gradient.clone() } else { gradient.take() };
                arrived.extend(gradient.map(|gradient| (Edge { node: node.clone(), result }, gradient.array)));
            }
            frontier.step(waiting, true, |_| true)?;
        }
        // Only now, so that a pass that fails changes no gradient.
        for (edge, gradient) in arrived {
            let mut state = edge.node.state();
            let Some(kept) = state.kept_mut(edge.result) else { continue };
            if let Some(earlier) = kept.as_ref().filter(|earlier| earlier.shape() != gradient.shape()) {
                bail!(
                    Autograd,
                    "backward: a leaf has gradients of shapes {:?} and {:?}",
                    earlier.shape(),
                    gradient.shape()
                );
            }
            *kept = Some(match kept.take() {
                Some(earlier) => Raw::from(earlier).accumulate(gradient.into())?.array,
                None => gradient.contiguous()?,
            });
        }
        Ok(())
    })
}

/// Takes gradients from some results to the leaves and to the nodes that are older than `age`, and no further.
pub(super) fn until(seeds: Vec<(Edge, Raw)>, age: u64) -> Result<Vec<(Edge, Raw)>> {
    let (mut frontier, mut arrived) = (Frontier::default(), Vec::new());
    seeds.into_iter().try_for_each(|(root, seed)| frontier.add(&root, seed))?;
    while let Some(waiting) = frontier.pop() {
        if waiting.node.age >= age && waiting.node.derivative.is_some() {
            frontier.step(waiting, !is_grad_enabled(), |_| true)?;
            continue;
        }
        for (result, gradient) in waiting.gradients.into_iter().enumerate() {
            arrived.extend(gradient.map(|gradient| (Edge { node: waiting.node.clone(), result }, gradient)));
        }
    }
    Ok(arrived)
}

/// The gradient of each target, with the graph kept. It is `None` where nothing flows, and the whole is
/// the index of a target that the root does not reach, if there is one and `all` must be reached.
pub(super) fn gradients(
    root: &Edge,
    seed: Raw,
    targets: &[&Edge],
    all: bool,
) -> Result<Result<Vec<Option<Raw>>, usize>> {
    let mut places: HashMap<(u64, usize), Vec<usize>> = HashMap::new();
    for (place, target) in targets.iter().enumerate() {
        places.entry(key(target)).or_default().push(place);
    }
    let oldest = targets.iter().map(|target| target.node.age).min().unwrap_or(u64::MAX);
    let (mut reached, mut nodes, mut next) = (HashSet::from([key(root)]), vec![&root.node], 0);
    let mut seen = HashSet::from([root.node.age]);
    while let Some(node) = nodes.get(next).copied() {
        for edge in node.inputs.iter().flatten().filter(|edge| edge.node.age >= oldest) {
            reached.insert(key(edge));
            nodes.extend(seen.insert(edge.node.age).then_some(&edge.node));
        }
        next += 1;
    }
    if let Some(unreached) = targets.iter().position(|target| all && !reached.contains(&key(target))) {
        return Ok(Err(unreached));
    }

    let mut on_path = HashSet::new();
    let leads =
        |on_path: &HashSet<u64>, edge: &Edge| on_path.contains(&edge.node.age) || places.contains_key(&key(edge));
    for node in order_by(&nodes, |node| node.age).map(|at| nodes[at]) {
        if node.inputs.iter().flatten().any(|edge| leads(&on_path, edge)) {
            on_path.insert(node.age);
        }
    }

    let (mut frontier, mut found) = (Frontier::default(), vec![None; targets.len()]);
    frontier.add(root, seed)?;
    while let Some(waiting) = frontier.pop() {
        for (result, gradient) in waiting.gradients.iter().enumerate() {
            places
                .get(&(waiting.node.age, result))
                .into_iter()
                .flatten()
                .for_each(|&place| found[place] = gradient.clone());
        }
        frontier.step(waiting, false, |edge| leads(&on_path, edge))?;
    }
    Ok(Ok(found))
}

pub(super) fn key(edge: &Edge) -> (u64, usize) {
    (edge.node.age, edge.result)
}
