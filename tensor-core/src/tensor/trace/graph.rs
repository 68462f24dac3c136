//! A whole program.

use crate::backend::Array;
use crate::ir::{Block, Id, Type};

pub struct Graph {
    pub types: Vec<Type>,
    pub main: Block,
    pub constants: Vec<(Id, Array)>,
}
