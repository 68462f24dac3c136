//! A traced function, ready to run or save.

use super::onnx;
use super::run::Machine;
use crate::backend::{Array, Device, settle, with_room};
use crate::error::{Result, bail};
use crate::ir::{Id, printable};
use crate::tensor::trace::Graph;
use crate::tensor::{AnyTensor, Raw, trace};
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

/// A static graph with its weights, from [`trace`](super::trace) or from a file.
///
/// It is `Send + Sync` and cheap to clone. Printing it lists each op with the line that made it.
#[derive(Clone)]
pub struct Program {
    pub(super) graph: Arc<Graph>,
    pub(super) names: Names,
    /// The weights on each device that they had to be moved to.
    placed: Arc<Mutex<HashMap<Device, Weights>>>,
}

type Weights = Vec<(Id, Array)>;

#[derive(Clone)]
pub(super) struct Names {
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
}

impl Program {
    pub(super) fn new(graph: Arc<Graph>, names: Names) -> Result<Program> {
        let main = &graph.main;
        for (role, names, ids) in [("inputs", &names.inputs, &main.inputs), ("outputs", &names.outputs, &main.outputs)]
        {
            if names.len() != ids.len() {
                bail!(Value, "the program has {} {role}, but {} names for them", ids.len(), names.len());
            }
        }
        let mut seen = HashSet::new();
        if let Some(name) =
            names.inputs.iter().chain(&names.outputs).find(|name| name.is_empty() || !seen.insert(*name))
        {
            bail!(Value, "each input and output needs a name of its own, and {name:?} is not one");
        }
        Ok(Program { graph, names, placed: Arc::default() })
    }

    /// Names the outputs, in order, in place of `output_0`, `output_1` and so on.
    pub fn with_output_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Result<Program> {
        Program::new(self.graph, Names { outputs: names.into_iter().map(Into::into).collect(), ..self.names })
    }

    /// The names of the inputs, in the order that [`run`](Self::run) takes them.
    pub fn input_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.names.inputs.iter().map(String::as_str)
    }

    /// The names of the outputs, in the order that [`run`](Self::run) returns them.
    pub fn output_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.names.outputs.iter().map(String::as_str)
    }

    /// Runs the program. Each input has the dtype and the shape of its example, but for its free axes.
    ///
    /// An op that fails is named with the line that made it. No gradients are recorded.
    ///
    /// It runs on the device of its inputs, and keeps a copy of its weights there. Integer inputs, and those with no
    /// axes, may stay on the CPU.
    #[track_caller]
    pub fn run(&self, inputs: &[AnyTensor]) -> Result<Vec<AnyTensor>> {
        let Graph { types, main, .. } = &*self.graph;
        if inputs.len() != main.inputs.len() {
            let (count, names) = (main.inputs.len(), printable(&self.names.inputs.join(", ")));
            let plural = if count == 1 { "" } else { "s" };
            bail!(Value, "the program takes {count} input{plural} ({names}), but got {}", inputs.len());
        }
        let mut arrays = Vec::new();
        for (i, (input, name)) in inputs.iter().zip(&self.names.inputs).enumerate() {
            let place = std::panic::Location::caller();
            trace::refuse_traced(&input.raw, place, "a `Program` can't run inside a trace; call its function");
            let (array, wanted) = (&input.raw.array, &types[main.inputs[i]]);
            if array.dtype() != wanted.dtype {
                bail!(DType, "input {i} ({name:?}) has dtype {}, but the program takes {wanted}", array.dtype());
            }
            if !wanted.admits(array.shape()) {
                bail!(Shape, "input {i} ({name:?}) has shape {:?}, but the program takes {wanted}", array.shape());
            }
            arrays.push(array.clone());
        }
        let device =
            Device::of(arrays.iter().filter(|array| array.device() != Device::Cpu || !array.dtype().is_integer()))?;
        // An error from before must not be blamed on the program's first op.
        settle(device)?;
        let outputs = Machine::run(device, types.len(), &self.weights_on(device)?, main, &arrays)?;
        outputs.into_iter().map(|array| Ok(AnyTensor { raw: Raw::from(array).to(device)? })).collect()
    }

    fn weights_on(&self, device: Device) -> Result<Vec<(Id, Array)>> {
        let (constants, stays) =
            (&self.graph.constants, |array: &Array| array.shape().is_empty() || array.device() == device);
        if constants.iter().all(|(_, array)| stays(array)) {
            return Ok(constants.clone());
        }
        let place = |(id, array): &(Id, Array)| Ok((*id, if stays(array) { array.clone() } else { array.to(device)? }));
        Ok(match self.placed.lock().unwrap_or_else(PoisonError::into_inner).entry(device) {
            Entry::Occupied(weights) => weights.get().clone(),
            Entry::Vacant(room) => room.insert(constants.iter().map(place).collect::<Result<_>>()?).clone(),
        })
    }

    /// Writes an ONNX file. If that fails, a file that was at `path` stays whole.
    ///
    /// What ONNX can't express, such as complex arithmetic, is an error that names the op and its line.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_at(path.as_ref())
    }

    fn save_at(&self, path: &Path) -> Result<()> {
        let parts = onnx::encode(self).map_err(|error| error.within(format_args!("can't save {}", path.display())))?;
        crate::io::write_atomically(path, |file| parts.iter().try_for_each(|part| file.write_all(part)))
    }

    /// The bytes of the file that [`save`](Self::save) writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let parts = onnx::encode(self).map_err(|error| error.within("can't save the program"))?;
        let mut bytes = with_room(parts.iter().map(Vec::len).sum())?;
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        Ok(bytes)
    }

    /// [`load`](Self::load), from the bytes of a file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Program> {
        onnx::decode(bytes).map_err(|error| error.within("can't load the program"))
    }

    /// Reads a file from [`save`](Self::save). Any other file, or one that has changed since, is an error.
    pub fn load(path: impl AsRef<Path>) -> Result<Program> {
        Program::load_from(path.as_ref())
    }

    fn load_from(path: &Path) -> Result<Program> {
        onnx::read(path)
            .and_then(|file| onnx::decode(&file))
            .map_err(|error| error.within(format_args!("can't load {}", path.display())))
    }
}
