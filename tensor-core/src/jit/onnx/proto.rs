//! The messages of an ONNX file. The field numbers are those of `onnx.proto`.

use super::wire::{Writer, for_each_field};
use crate::DType;
use std::collections::HashMap;

/// The deepest nesting of graphs that protobuf's own parsers read.
pub(super) const MAX_DEPTH: usize = 30;

pub(super) struct Graph {
    pub name: String,
    pub nodes: Vec<Node>,
    pub inputs: Vec<ValueInfo>,
    pub outputs: Vec<ValueInfo>,
}

pub(super) struct Node {
    pub op: &'static str,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<(&'static str, Attribute)>,
    pub origin: String,
}

pub(super) enum Attribute {
    Float(f32),
    Int(i64),
    DType(DType),
    Text(&'static str),
    Graph(Graph),
    Ints(Vec<i64>),
}

macro_rules! attributes {
    ($($type:ty: $value:ident => $attribute:expr;)*) => {$(
        impl From<$type> for Attribute {
            fn from($value: $type) -> Self {
                $attribute
            }
        }
    )*};
}

attributes! {
    i32: value => Self::Int(value.into());
    bool: value => Self::Int(value.into());
    usize: value => Self::Int(value as i64);
    &'static str: value => Self::Text(value);
    Vec<i64>: value => Self::Ints(value);
}

pub(super) struct ValueInfo {
    pub name: String,
    pub dtype: DType,
    pub shape: Option<Vec<Size>>,
}

#[derive(Clone)]
pub(super) enum Size {
    Fixed(usize),
    Named(String),
    Unknown,
}

fn code(dtype: DType) -> i64 {
    dtype.codes().onnx
}

impl Graph {
    pub fn write(&self, out: &mut Writer, initializers: impl FnOnce(&mut Writer)) {
        self.nodes.iter().for_each(|node| out.message(1, |out| node.write(out)));
        out.bytes(2, &self.name);
        initializers(out);
        self.inputs.iter().for_each(|input| out.message(11, |out| input.write(out)));
        self.outputs.iter().for_each(|output| out.message(12, |out| output.write(out)));
    }
}

impl Node {
    fn write(&self, out: &mut Writer) {
        self.inputs.iter().for_each(|name| out.bytes(1, name));
        self.outputs.iter().for_each(|name| out.bytes(2, name));
        // Other runtimes quote a failing node's name, which must be unique.
        out.bytes(3, format!("{} ({})", self.origin, self.outputs.join(", ")));
        out.bytes(4, self.op);
        for (name, attribute) in &self.attributes {
            out.message(5, |out| {
                out.bytes(1, name);
                attribute.write(out);
            });
        }
    }
}

impl Attribute {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Float(value) => out.float(2, *value),
            Self::Int(value) => out.int(3, *value),
            Self::DType(dtype) => out.int(3, code(*dtype)),
            Self::Text(text) => out.bytes(4, text),
            Self::Graph(graph) => out.message(6, |out| graph.write(out, |_| {})),
            Self::Ints(values) => values.iter().for_each(|value| out.int(8, *value)),
        }
        let kind = match self {
            Self::Float(_) => 1,
            Self::Int(_) | Self::DType(_) => 2,
            Self::Text(_) => 3,
            Self::Graph(_) => 5,
            Self::Ints(_) => 7,
        };
        out.int(20, kind);
    }
}

impl ValueInfo {
    fn write(&self, out: &mut Writer) {
        let mut tensor = Writer::default();
        tensor.int(1, code(self.dtype));
        if let Some(shape) = &self.shape {
            tensor.message(2, |out| shape.iter().for_each(|size| out.message(1, |out| size.write(out))));
        }
        out.bytes(1, &self.name);
        out.message(2, |out| out.bytes(1, tensor.0));
    }
}

impl Size {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Fixed(size) => out.int(1, *size as i64),
            Self::Named(name) => out.bytes(2, name),
            Self::Unknown => {}
        }
    }
}

/// A constant of the main graph.
pub(super) struct Initializer<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Little-endian, in row-major order.
    pub bytes: &'a [u8],
}

impl<'a> Initializer<'a> {
    pub fn write(&self, graph: &mut Writer) {
        let mut head = Writer::default();
        self.shape.iter().for_each(|&size| head.int(1, size as i64));
        head.int(2, code(self.dtype));
        head.bytes(8, self.name);
        head.header(9, self.bytes.len());
        graph.header(5, head.0.len() + self.bytes.len());
        graph.0.extend(head.0);
        graph.0.extend_from_slice(self.bytes);
    }

    pub fn read(message: &'a [u8]) -> Result<Self, String> {
        let (mut name, mut dtype, mut shape, mut bytes) = ("", 0, Vec::new(), &[][..]);
        for_each_field(message, |number, field| {
            match number {
                1 => shape.push(usize::try_from(field.int()?).map_err(|_| "a weight has a negative size")?),
                2 => dtype = field.int()?,
                8 => name = field.text()?,
                9 => bytes = field.bytes()?,
                _ => {}
            }
            Ok(())
        })?;
        let known = DType::with_code(|codes| codes.onnx == dtype);
        let dtype = known.ok_or_else(|| format!("the weight {name:?} has the unknown data type {dtype}"))?;
        if shape.iter().try_fold(dtype.size(), |len, &size| len.checked_mul(size)) != Some(bytes.len()) {
            return Err(format!("the weight {name:?} has {} bytes, which is not {dtype} {shape:?}", bytes.len()));
        }
        Ok(Self { name, dtype, shape, bytes })
    }
}

/// The parts of a file that loading needs, still encoded.
#[derive(Default)]
pub(super) struct Model<'a> {
    pub graph: &'a [u8],
    pub metadata: HashMap<&'a str, &'a str>,
}

impl<'a> Model<'a> {
    const IR_VERSION: i64 = 10;
    const OPSET: i64 = 21;

    /// The bytes that go before the graph and after it.
    pub fn frame(graph_len: usize, metadata: &[(&str, &str)]) -> [Vec<u8>; 2] {
        let (mut before, mut after) = (Writer::default(), Writer::default());
        before.int(1, Self::IR_VERSION);
        before.bytes(2, env!("CARGO_PKG_NAME"));
        before.bytes(3, env!("CARGO_PKG_VERSION"));
        before.header(7, graph_len);
        after.message(8, |out| {
            out.bytes(1, "");
            out.int(2, Self::OPSET);
        });
        for (key, value) in metadata {
            after.message(14, |out| {
                out.bytes(1, key);
                out.bytes(2, value);
            });
        }
        [before.0, after.0]
    }

    pub fn read(file: &'a [u8]) -> Result<Self, String> {
        let mut model = Self::default();
        for_each_field(file, |number, field| {
            match number {
                7 => model.graph = field.bytes()?,
                14 => {
                    let [key, value] = [1, 2].map(|number| last(field.bytes()?, number));
                    model.metadata.insert(key?, value?);
                }
                _ => {}
            }
            Ok(())
        })?;
        if model.graph.is_empty() { Err("it holds no graph".into()) } else { Ok(model) }
    }

    pub fn initializers(&self) -> Result<HashMap<&'a str, Initializer<'a>>, String> {
        let mut all = HashMap::new();
        for_each(self.graph, 5, |message| Initializer::read(message).map(|one| _ = all.insert(one.name, one)))?;
        Ok(all)
    }

    /// The first op, in any graph, for which `known` is false.
    pub fn find_op(&self, known: impl Fn(&str) -> bool) -> Result<Option<&'a str>, String> {
        let (mut graphs, mut unknown) = (vec![self.graph], None);
        while let Some(graph) = graphs.pop() {
            for_each(graph, 1, |node| {
                let op = last(node, 4)?;
                unknown = unknown.or((!known(op)).then_some(op));
                for_each(node, 5, |attribute| {
                    for_each(attribute, 6, |graph| {
                        graphs.push(graph);
                        Ok(())
                    })
                })
            })?;
        }
        Ok(unknown)
    }
}

fn for_each<'a>(
    message: &'a [u8],
    wanted: u64,
    mut visit: impl FnMut(&'a [u8]) -> Result<(), String>,
) -> Result<(), String> {
    for_each_field(message, |number, field| if number == wanted { visit(field.bytes()?) } else { Ok(()) })
}

/// A string field, which is empty if it is missing.
fn last(message: &[u8], wanted: u64) -> Result<&str, String> {
    let mut text = "";
    for_each_field(
        message,
        |number, field| if number == wanted { field.text().map(|found| text = found) } else { Ok(()) },
    )?;
    Ok(text)
}
