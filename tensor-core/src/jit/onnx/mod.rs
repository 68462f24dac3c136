//! Programs as ONNX files.
//!
//! The graph in a file has standard ops only, for any runtime. One of our ops often becomes several of
//! them, so the file's metadata also holds the program as we recorded it, which shares the graph's
//! weights. Loading reads that, and so runs the same fused kernels as eager code. A checksum over both
//! makes sure that the two still say the same.

mod builder;
mod cast;
mod elementwise;
mod export;
mod formula;
#[cfg(feature = "onnx")]
pub(super) mod import;
mod layers;
mod lower;
mod math;
mod movement;
mod native;
mod proto;
pub(super) mod recipe;
mod recurrent;
mod reduce;
pub(super) mod weights;
mod windows;
mod wire;

use super::program::{Names, Program};
use super::text::{Text, Words, unknown_op};
use crate::backend::{Array, with_room};
use crate::dtype::Kind;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::ir::{Id, Type};
use crate::tensor::trace::{Copies, Graph};
use proto::{Initializer, Model};
use recipe::{CopyCache, Recipe};
use std::collections::HashMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

/// Changes only if older files would be misread. New ops don't change it.
const FORMAT: &str = "1";
const FORMAT_KEY: &str = "tensor_core.format";
const PROGRAM_KEY: &str = "tensor_core.program";
const CHECKSUM_KEY: &str = "tensor_core.checksum";
/// The limit of a protocol buffer.
const MOST_BYTES: usize = i32::MAX as usize;

/// Every op that any version of the lowering has written.
const OPS: &str = "Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization \
    BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Clip Compress Concat Conv Cos CumSum Div Equal Erf \
    Exp Expand Floor GRU Gather GatherElements Gelu Greater GreaterOrEqual Identity If IsInf IsNaN LSTM \
    LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop MatMul Max MaxPool Min Mod Mul Neg NonZero Not \
    Or Pad Pow Range Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Round ScatterElements Shape \
    Sign Sin Slice Softmax Split Sqrt Squeeze Sub Tan Tanh TopK Transpose Unsqueeze Where Xor";

fn is_known(op: &str) -> bool {
    OPS.split(' ').any(|known| known == op)
}

/// The file, in pieces.
pub(super) fn encode(source: &Graph, names: &Names) -> Result<[Vec<u8>; 3]> {
    let plan = weights::plan(source, Copies::LEAST)?;
    let size = plan.weights.iter().map(weights::size).fold(0, usize::saturating_add);
    check_size(size)?;
    let lowered = export::lower(source, names, &plan)?;
    let (mut graph, mut outcome) = (wire::Writer::default(), Ok(()));
    lowered.graph.write(&mut graph, |_| {});
    // All the room is asked for at once, in a way that can fail. A number takes ten bytes at most.
    let head = |name: &String, shape: &[usize]| name.len() + 11 * (shape.len() + 4);
    let heads = plan.weights.iter().zip(&lowered.weights).map(|(array, name)| head(name, array.shape()));
    let literals = lowered.literals.iter().map(|(name, literal)| head(name, &literal.shape) + literal.bytes.len());
    graph.0 = with_room(graph.0.len() + size + heads.chain(literals).sum::<usize>())?;
    lowered.graph.write(&mut graph, |graph| {
        outcome = plan.weights.iter().zip(&lowered.weights).try_for_each(|(array, name)| {
            let array = array.host()?;
            let bytes = array.bytes().expect("it is contiguous");
            Initializer { name, dtype: array.dtype(), shape: array.shape().into(), bytes }.write(graph);
            Ok(())
        });
        for (name, literal) in &lowered.literals {
            Initializer { name, dtype: literal.dtype, shape: literal.shape.clone(), bytes: &literal.bytes }
                .write(graph);
        }
    });
    outcome?;

    // A constant that the graph computes has a name that no weight has, which a version without recipes refuses.
    let mut recipes = Vec::new();
    for ((_, name), (weight, stages)) in lowered.constants.iter().zip(plan.constants) {
        if *name != lowered.weights[weight] {
            recipes.push((name.clone(), Recipe { weight: lowered.weights[weight].clone(), stages }));
        }
    }
    let text = [names.to_text(), source.to_text(), lowered.constants.to_text(), recipes.to_text()].concat();
    let checksum = checksum(&graph.0, &text);
    let [before, after] =
        Model::frame(graph.0.len(), &[(FORMAT_KEY, FORMAT), (PROGRAM_KEY, &text), (CHECKSUM_KEY, &checksum)]);
    check_size(before.len() + graph.0.len() + after.len())?;
    Ok([before, graph.0, after])
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes > MOST_BYTES {
        bail!(Format, "it takes {bytes} bytes, and an ONNX file holds 2 GiB at most; cast the weights to a half type");
    }
    Ok(())
}

pub(super) fn load(path: &Path) -> Result<Program> {
    #[cfg(feature = "onnx")]
    if let Some(model) = import::Model::read(path)? {
        return Ok(model.into_program());
    }
    decode(&read(path)?)
}

pub(super) fn load_bytes(file: &[u8]) -> Result<Program> {
    #[cfg(feature = "onnx")]
    if let Some(model) = import::Model::from_bytes(file)? {
        return Ok(model.into_program());
    }
    decode(file)
}

fn refuse_pointer(file: &[u8]) -> Result<()> {
    if file.starts_with(b"version https://git-lfs") {
        bail!(Format, "it is a Git LFS pointer, not the file itself; run `git lfs pull`");
    }
    Ok(())
}

/// Reads no more than an ONNX file can hold.
fn read(path: &Path) -> Result<Vec<u8>> {
    let failed = |error: std::io::Error| Error::new(ErrorKind::Io, error.to_string()).with_source(error);
    let file = std::fs::File::open(path).map_err(failed)?;
    let Ok(len @ ..=MOST_BYTES) = usize::try_from(file.metadata().map_err(failed)?.len()) else {
        return Err(failed(std::io::Error::other("it is larger than an ONNX file can be, 2 GiB")));
    };
    let mut bytes = with_room(len)?;
    file.take(MOST_BYTES as u64).read_to_end(&mut bytes).map_err(failed)?;
    Ok(bytes)
}

fn decode(file: &[u8]) -> Result<Program> {
    let damaged = |cause: String| Error::new(ErrorKind::Format, format!("it is damaged, or not an ONNX file: {cause}"));
    refuse_pointer(file)?;
    let model = Model::read(file).map_err(damaged)?;
    let [format, text, stated] = [FORMAT_KEY, PROGRAM_KEY, CHECKSUM_KEY].map(|key| model.metadata.get(key).copied());
    if let Some(format) = format.filter(|&format| format != FORMAT) {
        bail!(Format, "it has format {format:?}, and this version of tensor-core reads format {FORMAT}");
    }
    if format.or(text).or(stated).is_none() {
        bail!(
            Format,
            "it is not a whole file from `Program::save`; other ONNX files need tensor-core's feature `onnx`"
        );
    }
    let (Some(_), Some(text), Some(stated)) = (format, text, stated) else {
        return Err(damaged("it is from `Program::save`, but some of its metadata is missing".into()));
    };
    if let Some(op) = model.find_op(is_known).map_err(damaged)? {
        bail!(Format, "{}", unknown_op(op));
    }
    let (mut words, unreadable) = (Words::new(text), |cause| Error::new(ErrorKind::Format, cause));
    let (names, (mut graph, constants)) = words.read::<(Names, (Graph, Vec<(Id, String)>))>().map_err(unreadable)?;
    let recipes: Vec<(String, Recipe)> =
        if words.is_empty() { Vec::new() } else { words.read().map_err(unreadable)? };
    if checksum(model.graph, text) != stated {
        bail!(Format, "it is damaged, or was edited after it was saved: its checksum does not match");
    }

    let mut values = HashMap::new();
    for (name, weight) in model.initializers().map_err(damaged)? {
        let fill = |bytes: &mut [u8]| {
            bytes.copy_from_slice(weight.bytes);
            Ok(())
        };
        values.insert(name, Array::from_bytes_with(Kind::of(weight.dtype), &weight.shape, fill)?);
    }
    let (missing, mut made) = (|name: &str| damaged(format!("{name:?} is missing")), CopyCache::new());
    let mut derived = Vec::new();
    for (name, recipe) in &recipes {
        let weight = values.get(recipe.weight.as_str()).ok_or_else(|| missing(&recipe.weight))?;
        derived.push((name.as_str(), recipe.make(weight, &mut made, &mut graph.copies)?));
    }
    values.extend(derived);
    for (id, name) in constants {
        let array = values.get(name.as_str()).ok_or_else(|| missing(&name))?;
        if graph.types.get(id) != Some(&Type::fixed(array.dtype(), array.shape())) {
            return Err(damaged(format!("{name:?} is not of the type that the program declares")));
        }
        graph.constants.push((id, array.clone()));
    }
    graph.check().map_err(damaged)?;
    graph.find_last_uses();
    Program::new(Arc::new(graph), names)
}

/// Against accidents, not forgery. Each step is a bijection, so a change within one word always shows.
fn checksum(graph: &[u8], text: &str) -> String {
    let mix = |sum: u64, word: u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    let sum = [graph, text.as_bytes()].iter().fold(0, |sum, part| {
        let (words, rest) = part.as_chunks();
        let sum = words.iter().fold(mix(sum, part.len() as u64), |sum, word| mix(sum, u64::from_le_bytes(*word)));
        rest.iter().fold(sum, |sum, &byte| mix(sum, byte.into()))
    });
    format!("{sum:016x}")
}
