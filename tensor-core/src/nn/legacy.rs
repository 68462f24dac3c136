//! What PyTorch's strict load forgives in older and converted checkpoints.

use crate::dtype::{DType, Scalar};
use crate::error::Result;
use crate::tensor::{AnyTensor, Raw, TensorMap};
use std::borrow::Cow;

/// `state`, with each field that has no axes in the form that the module has.
///
/// Old versions stored those with shape `[1]`. A batch norm's counter may also be missing, and then stays as it is, or
/// have been cast with the weights.
pub(super) fn upgraded<'a>(fields: &[(String, &mut Raw)], state: &'a TensorMap) -> Result<Cow<'a, TensorMap>> {
    let mut state = Cow::Borrowed(state);
    for (path, field) in fields.iter().filter(|(_, field)| field.rank() == 0) {
        let is_counter = field.dtype() == DType::Int64 && path.rsplit('.').next() == Some("num_batches_tracked");
        let raw = match state.get_any(path).map(|given| &given.raw) {
            None if is_counter => field.detached(),
            Some(given) if is_counter && given.dtype() != DType::Int64 && matches!(given.shape(), [] | [1]) => {
                // A cast to f16 makes a large count infinite.
                match given.read("load_state_dict").host()?.scalar(0) {
                    Scalar::Float(count) if !count.is_finite() => field.detached(),
                    _ => given.reshape(&[])?.cast(DType::Int64)?,
                }
            }
            Some(given) if given.shape() == [1] => given.reshape(&[])?,
            _ => continue,
        };
        state.to_mut().insert(path.clone(), AnyTensor { raw });
    }
    Ok(state)
}
