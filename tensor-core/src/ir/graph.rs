//! A program: blocks of nodes over numbered values, each of which is defined once.

use super::Primitive;
use crate::dtype::DType;
use std::fmt;
use std::panic::Location;

/// The number of a value.
pub type Id = usize;

/// What is known of a value whatever the inputs are.
#[derive(Clone, PartialEq)]
pub struct Type {
    pub dtype: DType,
    /// `None` for a size that may differ from the example's.
    pub shape: Vec<Option<usize>>,
}

/// The whole program, a branch, or a loop's body. It sees the values of the blocks around it.
#[derive(Clone)]
pub struct Block {
    pub inputs: Vec<Id>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Id>,
}

#[derive(Clone)]
pub struct Node {
    /// The op as the user called it.
    pub name: String,
    pub origin: Origin,
    pub op: Primitive,
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
    /// The values that nothing after this node needs.
    pub last_uses: Vec<Id>,
}

/// The place in the source that made a node.
#[derive(Clone)]
pub struct Origin {
    pub file: String,
    pub line: u32,
    pub column: u32,
}

impl Type {
    pub fn fixed(dtype: DType, shape: &[usize]) -> Type {
        Type { dtype, shape: shape.iter().copied().map(Some).collect() }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn admits(&self, shape: &[usize]) -> bool {
        shape.len() == self.rank() && self.shape.iter().zip(shape).all(|(own, &size)| own.is_none_or(|own| own == size))
    }

    /// The type of a value that may be either, if they have one rank.
    pub fn union(&self, other: &Type) -> Option<Type> {
        let shape = self.shape.iter().zip(&other.shape).map(|(a, b)| a.filter(|_| a == b)).collect();
        (self.rank() == other.rank()).then_some(Type { dtype: self.dtype, shape })
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.shape.iter().map(|size| size.map_or("?".into(), |size| size.to_string())).collect();
        write!(f, "{}[{}]", self.dtype, sizes.join(", "))
    }
}

impl From<&Location<'_>> for Origin {
    fn from(location: &Location) -> Origin {
        Origin { file: location.file().into(), line: location.line(), column: location.column() }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", printable(&self.file), self.line, self.column)
    }
}

/// Names may come from a file, and must not steer a terminal.
pub fn printable(name: &str) -> String {
    name.chars().map(|c| if c.is_control() { c.escape_default().collect() } else { String::from(c) }).collect()
}

impl Node {
    pub fn new(name: &str, location: &Location, op: Primitive, inputs: Vec<Id>, outputs: Vec<Id>) -> Node {
        Node { name: name.into(), origin: location.into(), op, inputs, outputs, last_uses: Vec::new() }
    }

    /// How errors name it.
    pub fn label(&self) -> String {
        format!("{} at {}", printable(&self.name), self.origin)
    }

    pub fn blocks(&self) -> Vec<&Block> {
        match &self.op {
            Primitive::If { then, otherwise } => vec![then, otherwise],
            Primitive::Loop { body } => vec![body],
            _ => Vec::new(),
        }
    }

    pub fn blocks_mut(&mut self) -> Vec<&mut Block> {
        match &mut self.op {
            Primitive::If { then, otherwise } => vec![then, otherwise],
            Primitive::Loop { body } => vec![body],
            _ => Vec::new(),
        }
    }
}
