//! The inputs and outputs of a model, as its file declares them.

use super::lacks::Lacks;
use super::message::{Message, damaged};
use super::stored::{MAX_RANK, dtype_of};
use crate::error::{Result, bail};
use crate::jit::{Port, Size};

impl Port {
    pub(super) fn read(value: Message) -> Result<Port> {
        let name = value.text(1)?.to_string();
        let tensor = value.message(2)?.unwrap_or_default().message(1)?.unwrap_or_default();
        let dtype = dtype_of(tensor.int(1)?.unwrap_or(0)).ok();
        let Some(sizes) = tensor.message(2)? else { return Ok(Port { name, dtype, shape: None }) };
        let mut shape = Vec::new();
        for size in sizes.messages(1) {
            let size = size?;
            if shape.len() == MAX_RANK {
                bail!(Format, "{name:?} has more than {MAX_RANK} axes, which is the limit");
            }
            // Some exporters write -1 for a free size.
            shape.push(match size.int(1)?.map(usize::try_from) {
                Some(Ok(size)) => Size::Fixed(size),
                _ => Size::Free(size.text(2)?.into()),
            });
        }
        Ok(Port { name, dtype, shape: Some(shape) })
    }

    /// With 0 for each free size.
    pub(super) fn least_shape(&self) -> Vec<usize> {
        self.shape.iter().flatten().map(|size| if let Size::Fixed(size) = size { *size } else { 0 }).collect()
    }
}

/// Notes what we lack for the input or output of a graph. Those of the `main` graph must be tensors.
pub fn check_type(value: Message, main: bool, lacks: &mut Lacks) -> Result<()> {
    let mut declared = value.message(2)?.unwrap_or_default();
    // An optional of a sequence of tensors is the deepest that there is.
    for _ in 0..3 {
        if let Some(tensor) = declared.message(1)? {
            if let Some(Err(name)) = tensor.int(1)?.filter(|&code| code != 0).map(dtype_of) {
                lacks.dtype(name);
            }
            return Ok(());
        }
        let kinds = [(4, "sequences"), (9, "optionals"), (5, "maps"), (8, "sparse tensors"), (7, "opaque values")];
        let Some((field, kind)) = kinds.into_iter().find(|&(field, _)| declared.has(field)) else { return Ok(()) };
        if main || !matches!(field, 4 | 9) {
            lacks.other(format_args!("{kind} as inputs or outputs"));
            return Ok(());
        }
        declared = declared.message(field)?.unwrap_or_default().message(1)?.unwrap_or_default();
    }
    Err(damaged("a type is nested too deeply"))
}
