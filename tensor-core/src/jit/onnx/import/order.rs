//! The order in which a block's nodes run, and when its values die.

use super::graph::{Block, Node, Slot};
use super::message::damaged;
use crate::error::Result;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

/// Puts each node after those whose results it uses, and otherwise keeps the file's order.
pub fn sort(nodes: Vec<Node>) -> Result<Vec<Node>> {
    let makers: HashMap<Slot, usize> =
        nodes.iter().enumerate().flat_map(|(at, node)| node.results().map(move |slot| (slot, at))).collect();
    let needs = |at: usize| nodes[at].uses().filter_map(|slot| makers.get(&slot).copied());
    if (0..nodes.len()).all(|at| needs(at).all(|maker| maker < at)) {
        return Ok(nodes);
    }
    let mut users = vec![Vec::new(); nodes.len()];
    (0..nodes.len()).for_each(|at| needs(at).for_each(|maker| users[maker].push(at)));
    let mut waits: Vec<usize> = (0..nodes.len()).map(|at| needs(at).count()).collect();
    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&at| waits[at] == 0).map(Reverse).collect();
    let (mut left, mut sorted): (Vec<_>, _) = (nodes.into_iter().map(Some).collect(), Vec::new());
    while let Some(Reverse(at)) = ready.pop() {
        sorted.extend(left[at].take());
        for &user in &users[at] {
            waits[user] -= 1;
            ready.extend((waits[user] == 0).then_some(Reverse(user)));
        }
    }
    match left.iter().flatten().next() {
        Some(node) => Err(damaged(format_args!("{} depends on a cycle", node.label()))),
        None => Ok(sorted),
    }
}

/// Marks the last uses of the block's own slots, which start at `first`, and gives the outer ones that it uses.
pub fn find_last_uses(block: &mut Block, first: Slot) -> Vec<Slot> {
    let mut seen: HashSet<Slot> = block.outputs.iter().copied().collect();
    for node in block.nodes.iter_mut().rev() {
        node.last_uses = node.uses().chain(node.results()).filter(|&slot| seen.insert(slot) && slot >= first).collect();
    }
    let uses = block.nodes.iter().flat_map(Node::uses).chain(block.outputs.iter().copied());
    uses.filter(|&slot| slot < first && seen.remove(&slot)).collect()
}
