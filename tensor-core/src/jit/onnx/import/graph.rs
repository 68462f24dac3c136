//! An ONNX graph as it is run: its names are numbered, its functions inlined, and its operators looked up.

use super::ops::Operator;
use crate::backend::Array;
use crate::ir::printable;
use crate::jit::Port;
use crate::tensor::Raw;
use smallvec::SmallVec;
use std::sync::Arc;

/// The number of a value, in whatever graph of the model.
pub type Slot = usize;

#[derive(Clone)]
pub enum Value {
    Tensor(Raw),
    Sequence(Arc<Vec<Raw>>),
    /// An optional without a value. One with a value is that value.
    Nothing,
}

pub type Values = SmallVec<[Value; 1]>;

/// The main graph, a branch or a loop's body. It sees the values of the graphs around it.
pub struct Block {
    pub inputs: Vec<Slot>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Slot>,
    /// What the file says of the outputs.
    pub declared: Vec<Port>,
}

pub struct Node {
    /// Its number among all the nodes of the model.
    pub index: usize,
    pub name: String,
    pub operator: &'static Operator,
    pub opset: i64,
    pub attributes: Vec<(&'static str, Attribute)>,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    /// What its blocks use of the graphs around them.
    pub captures: Vec<Slot>,
    /// The values of its own block that nothing after it needs.
    pub last_uses: Vec<Slot>,
    /// Whether its first input has four bits in the file.
    pub four_bit: bool,
}

pub enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Array),
    Graph(Block),
    /// One that no operator reads, such as a type.
    Other,
}

impl Node {
    pub fn uses(&self) -> impl Iterator<Item = Slot> {
        self.inputs.iter().flatten().chain(&self.captures).copied()
    }

    pub fn results(&self) -> impl Iterator<Item = Slot> {
        self.outputs.iter().flatten().copied()
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.attributes.iter().filter_map(|(_, attribute)| match attribute {
            Attribute::Graph(block) => Some(block),
            _ => None,
        })
    }

    /// How errors name it.
    pub fn label(&self) -> String {
        format!("{} at node \"{}\"", self.operator.name(), printable(&self.name))
    }
}

impl Block {
    /// Visits every node, each before those of its blocks.
    pub fn walk<'a>(&'a self, visit: &mut dyn FnMut(&'a Node)) {
        for node in &self.nodes {
            visit(node);
            node.blocks().for_each(|block| block.walk(visit));
        }
    }
}
