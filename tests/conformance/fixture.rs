//! Reads the recorded cases. `scripts/conformance/fixture.py` describes the format.

use crate::values::{Host, Value, Values, typed};
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use tensor_core::prelude::*;

/// In the order of the fixtures' dtype indices.
pub const DTYPES: [DType; 15] = {
    use DType::*;
    [
        Bool, UInt8, UInt16, UInt32, UInt64, Int8, Int16, Int32, Int64, Float16, BFloat16, Float32, Float64, Complex64,
        Complex128,
    ]
};

/// How an element is compared. The recording script gives any mark but `Compare` by a named rule.
#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    Compare,
    /// A zero may have either sign.
    AnyZero,
    Skip,
}

/// An output or a gradient.
#[derive(Clone)]
pub struct Expected {
    pub values: Arc<Values>,
    /// One per element, or none if all are `Compare`.
    pub marks: Vec<Mark>,
}

impl From<Values> for Expected {
    fn from(values: Values) -> Expected {
        Expected { values: Arc::new(values), marks: Vec::new() }
    }
}

/// One call of an op, with PyTorch's answers.
#[derive(Clone)]
pub struct Case {
    pub row: String,
    /// The `T` of the row.
    pub dtype: DType,
    /// The arguments that are no tensors, as in `axes=0,-1 keep=1`.
    pub settings: String,
    /// Far from every kink and pole, and in double precision, so that finite differences hold.
    pub smooth: bool,
    /// All tensors have one shape and each element stands alone.
    pub pointwise: bool,
    /// The op must panic.
    pub refused: bool,
    pub inputs: Vec<Arc<Values>>,
    pub outputs: Vec<Expected>,
    /// A gradient for each float or complex output, or none if the op has no gradient.
    pub upstream: Vec<Arc<Values>>,
    /// The gradient of each float or complex input, or none.
    pub gradients: Vec<Expected>,
}

impl Case {
    /// The inputs, contiguous and untracked.
    pub fn tensors(&self) -> Vec<AnyTensor> {
        self.inputs.iter().map(|input| input.tensor()).collect()
    }

    /// A pointwise case of the elements at `positions`.
    pub fn rearranged(&self, positions: &[usize], shape: &[usize]) -> Case {
        let values = |values: &Arc<Values>| Arc::new(values.pick(positions, shape));
        let expected = |expected: &Expected| Expected {
            values: values(&expected.values),
            marks: positions.iter().filter_map(|&at| expected.marks.get(at).copied()).collect(),
        };
        Case {
            row: self.row.clone(),
            settings: self.settings.clone(),
            inputs: self.inputs.iter().map(values).collect(),
            outputs: self.outputs.iter().map(expected).collect(),
            upstream: self.upstream.iter().map(values).collect(),
            gradients: self.gradients.iter().map(expected).collect(),
            ..*self
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shapes: Vec<_> = self.inputs.iter().map(|input| &input.shape).collect();
        write!(f, "{} {} {shapes:?} {}", self.row, self.dtype, self.settings)
    }
}

/// The cases of every fixture file.
pub fn read_all() -> Vec<Case> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/conformance");
    let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|extension| extension == "bin"));
    files.flat_map(|path| read(&std::fs::read(path).unwrap())).collect()
}

pub fn read(bytes: &[u8]) -> Vec<Case> {
    let mut reader = Reader { rest: bytes, pool: Vec::new() };
    reader.pool = (0..reader.short()).map(|_| Arc::new(reader.values())).collect();
    std::iter::from_fn(|| (!reader.rest.is_empty()).then(|| reader.case())).collect()
}

struct Reader<'a> {
    rest: &'a [u8],
    pool: Vec<Arc<Values>>,
}

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> &'a [u8] {
        self.rest.split_off(..count).expect("a fixture ends early")
    }

    fn byte(&mut self) -> usize {
        self.take(1)[0].into()
    }

    fn short(&mut self) -> usize {
        u16::from_bytes(self.take(2)).into()
    }

    fn text(&mut self) -> String {
        let length = self.byte();
        String::from_utf8(self.take(length).to_vec()).unwrap()
    }

    fn list<T>(&mut self, item: fn(&mut Self) -> T) -> Vec<T> {
        (0..self.byte()).map(|_| item(self)).collect()
    }

    fn values(&mut self) -> Values {
        let dtype = DTYPES[self.byte()];
        let shape = self.list(Self::short);
        let (size, read): (usize, fn(&[u8]) -> Value) =
            typed!(dtype, T: Element => (size_of::<T>(), |bytes| T::from_bytes(bytes).value()));
        let elements = self.take(size * shape.iter().product::<usize>()).chunks(size).map(read).collect();
        Values { dtype, shape, elements }
    }

    fn pooled(&mut self) -> Arc<Values> {
        let index = self.short();
        self.pool[index].clone()
    }

    fn expected(&mut self) -> Expected {
        let mark = |&code: &Value| [Mark::Compare, Mark::AnyZero, Mark::Skip][usize::from(u8::from_value(code))];
        Expected { values: self.pooled(), marks: self.pooled().elements.iter().map(mark).collect() }
    }

    fn case(&mut self) -> Case {
        let (row, dtype, settings, flags) = (self.text(), DTYPES[self.byte()], self.text(), self.byte());
        Case {
            row,
            dtype,
            settings,
            smooth: flags & 1 != 0,
            pointwise: flags & 2 != 0,
            refused: flags & 4 != 0,
            inputs: self.list(Self::pooled),
            outputs: self.list(Self::expected),
            upstream: self.list(Self::pooled),
            gradients: self.list(Self::expected),
        }
    }
}
