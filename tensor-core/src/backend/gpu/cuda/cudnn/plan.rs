//! Describes a convolution as a graph, and picks an engine for it.

use super::api::Values::{self, Boolean, DataType, Float, Integers, Pointers};
use super::api::{Api, Descriptor, Descriptors, Failure, Pointer};
use crate::backend::gpu::conv::Pass;
use crate::dtype::DType;
use crate::layout::Dims;
use std::ffi::c_int;

/// In bytes, of every operand. With less, cuDNN has been seen to make a plan and then to give wrong results.
pub const ALIGNMENT: usize = 16;

/// A workspace may have this many bytes beyond four times those of the operands.
const WORKSPACE_SLACK: usize = 512 << 20;

macro_rules! numbers {
    ($($name:ident = $number:literal),* $(,)?) => {$(const $name: c_int = $number;)*};
}
// Kinds of descriptors, each followed by its attributes.
numbers! {
    CONVOLUTION = 1, COMPUTE_TYPE = 100, MODE = 101, DILATIONS = 102, FILTER_STRIDES = 103, POST_PADDINGS = 104,
    PRE_PADDINGS = 105, SPATIAL_DIMS = 106,
    ENGINE = 2, ENGINE_NOTES = 1303,
    CONFIG = 3, CONFIG_ENGINE = 300,
    HEURISTIC = 4, HEURISTIC_MODE = 200, HEURISTIC_GRAPH = 201, HEURISTIC_RESULTS = 202,
    PLAN = 5, PLAN_HANDLE = 400, PLAN_CONFIG = 401, PLAN_WORKSPACE_SIZE = 402,
    GRAPH = 15, GRAPH_HANDLE = 800, GRAPH_OPERATIONS = 801,
    VARIANT_PACK = 16, PACK_IDS = 1000, PACK_POINTERS = 1001, PACK_WORKSPACE = 1003,
    TENSOR = 17, BYTE_ALIGNMENT = 900, DATA_TYPE = 901, DIMENSIONS = 902, STRIDES = 903, UNIQUE_ID = 906,
    IS_VIRTUAL = 907, IS_BY_VALUE = 908,
}
// Values of attributes.
numbers! {
    FLOAT = 0, HALF = 2, BFLOAT16 = 9, CROSS_CORRELATION = 1, MODE_FALLBACK = 2, MODE_A = 3,
    DOWN_CONVERT_INPUTS = 1, REDUCED_PRECISION_REDUCTION = 2, FFT = 3, NONDETERMINISTIC = 4, WINOGRAD = 5,
}

/// An engine with one of these notes would lose digits, spread a NaN, or give other bits on each run.
const REFUSED_NOTES: [c_int; 5] = [DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION, FFT, NONDETERMINISTIC, WINOGRAD];

/// The unique ids of the input, the weight and the output.
const IDS: [i64; 3] = [1, 2, 3];

/// The kind of a pass's operation, and its attributes: the convolution, the three operands, alpha and beta.
fn operation(pass: Pass) -> (c_int, [c_int; 6]) {
    match pass {
        Pass::Forward => (10, [702, 704, 703, 705, 700, 701]),
        Pass::InputGradient => (12, [708, 710, 709, 711, 706, 707]),
        Pass::WeightGradient => (11, [714, 716, 715, 717, 712, 713]),
    }
}

/// All that a plan depends on. The operands are dense and channels last, and the groups follow from their shapes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Graph {
    pub pass: Pass,
    pub dtype: DType,
    /// Of the input, the weight and the output, with two or three axes after the channels.
    pub shapes: [Dims; 3],
    pub stride: Dims,
    pub padding: Dims,
    pub dilation: Dims,
    /// Whether the result is added to what its memory holds, before it is rounded.
    pub adds: bool,
}

fn signed(sizes: &[usize]) -> Vec<i64> {
    sizes.iter().map(|&size| size as i64).collect()
}

/// An axis of size 1 gets its stride too. With another one, a depthwise convolution takes ten times as long.
fn channels_last_strides(shape: &[usize]) -> Vec<i64> {
    let (mut strides, mut step) = (vec![0; shape.len()], 1);
    for axis in [1].into_iter().chain((2..shape.len()).rev()).chain([0]) {
        strides[axis] = step;
        step *= shape[axis] as i64;
    }
    strides
}

impl Graph {
    fn describe(&self, owner: &mut Descriptors, handle: Pointer) -> Result<Descriptor, Failure> {
        let [stride, padding, dilation] = [&self.stride, &self.padding, &self.dilation].map(|sizes| signed(sizes));
        let settings = [
            (COMPUTE_TYPE, DataType(FLOAT)),
            (MODE, Values::ConvolutionMode(CROSS_CORRELATION)),
            (SPATIAL_DIMS, Integers(&[stride.len() as i64])),
            (PRE_PADDINGS, Integers(&padding)),
            (POST_PADDINGS, Integers(&padding)),
            (FILTER_STRIDES, Integers(&stride)),
            (DILATIONS, Integers(&dilation)),
        ];
        let mut values = vec![Values::Descriptor(owner.describe(CONVOLUTION, &settings)?)];
        for (id, shape) in IDS.into_iter().zip(&self.shapes) {
            let (sizes, strides) = (signed(shape), channels_last_strides(shape));
            let attributes = [
                (UNIQUE_ID, Integers(&[id])),
                (DATA_TYPE, DataType(if self.dtype == DType::BFloat16 { BFLOAT16 } else { HALF })),
                (DIMENSIONS, Integers(&sizes)),
                (STRIDES, Integers(&strides)),
                (BYTE_ALIGNMENT, Integers(&[ALIGNMENT as i64])),
                (IS_VIRTUAL, Boolean(false)),
                (IS_BY_VALUE, Boolean(false)),
            ];
            values.push(Values::Descriptor(owner.describe(TENSOR, &attributes)?));
        }
        // Without alpha and beta the plan builds and runs, and gives a wrong result.
        values.extend([Float(1.0), Float(self.adds.into())]);
        let (kind, names) = operation(self.pass);
        let operation = owner.describe(kind, &Vec::from_iter(names.into_iter().zip(values)))?;
        owner.describe(
            GRAPH,
            &[(GRAPH_OPERATIONS, Values::Descriptor(operation)), (GRAPH_HANDLE, Values::Handle(handle))],
        )
    }
}

/// An engine that is ready to run one graph.
pub struct Plan {
    /// In bytes.
    pub workspace: usize,
    descriptor: Descriptor,
    _owner: Descriptors,
}

/// Turns a refusal into `None`.
fn unless_refused<T>(outcome: Result<T, Failure>) -> Result<Option<T>, Failure> {
    outcome.map(Some).or_else(|failure| if failure.is_refusal() { Ok(None) } else { Err(failure) })
}

impl Plan {
    /// For the heuristic's first engine that suits and builds, if there is one. Nothing is timed, so every process picks
    /// the same engine, and gets the same bits.
    pub fn new(api: &'static Api, handle: Pointer, graph: &Graph) -> Result<Option<Plan>, Failure> {
        let elements: usize = graph.shapes.iter().map(|shape| shape.iter().product::<usize>()).sum();
        let most = WORKSPACE_SLACK + 4 * elements * graph.dtype.size();
        let mut owner = Descriptors::new(api);
        let Some(graph) = unless_refused(graph.describe(&mut owner, handle))? else { return Ok(None) };
        for mode in [MODE_A, MODE_FALLBACK] {
            let question =
                [(HEURISTIC_GRAPH, Values::Descriptor(graph)), (HEURISTIC_MODE, Values::HeuristicMode(mode))];
            let answer = owner.describe(HEURISTIC, &question);
            let configs = answer.and_then(|answer| owner.list(answer, HEURISTIC_RESULTS, CONFIG, 32));
            for config in unless_refused(configs)?.unwrap_or_default() {
                match unless_refused(build(&mut owner, handle, config))?.flatten() {
                    Some((descriptor, workspace)) if workspace <= most => {
                        return Ok(Some(Plan { workspace, descriptor, _owner: owner }));
                    }
                    _ => {}
                }
            }
        }
        Ok(None)
    }

    /// Queues the work.
    ///
    /// # Safety
    /// The handle is the plan's, and its device is current. The operands are aligned, live and as the graph describes
    /// them, and the workspace is large enough.
    pub unsafe fn execute(
        &self,
        api: &'static Api,
        handle: Pointer,
        operands: [Pointer; 3],
        workspace: Pointer,
    ) -> Result<(), Failure> {
        let mut owner = Descriptors::new(api);
        let attributes = [
            (PACK_IDS, Integers(&IDS)),
            (PACK_POINTERS, Pointers(&operands)),
            (PACK_WORKSPACE, Pointers(&[workspace])),
        ];
        let pack = owner.describe(VARIANT_PACK, &attributes)?;
        // SAFETY: the caller's.
        api.checked(unsafe { api.cudnnBackendExecute(handle, self.descriptor.0, pack.0) })
    }
}

/// The plan of a configuration and the size of its workspace, unless its engine has a note that we refuse.
fn build(owner: &mut Descriptors, handle: Pointer, config: Descriptor) -> Result<Option<(Descriptor, usize)>, Failure> {
    let Some(engine) = owner.list(config, CONFIG_ENGINE, ENGINE, 1)?.pop() else { return Ok(None) };
    if owner.notes(engine, ENGINE_NOTES)?.iter().any(|note| REFUSED_NOTES.contains(note)) {
        return Ok(None);
    }
    let plan =
        owner.describe(PLAN, &[(PLAN_HANDLE, Values::Handle(handle)), (PLAN_CONFIG, Values::Descriptor(config))])?;
    Ok(Some((plan, owner.integer(plan, PLAN_WORKSPACE_SIZE)? as usize)))
}
