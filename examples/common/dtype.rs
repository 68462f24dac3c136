//! The flag `--dtype`. An example passes its value to `with_dtype!`.

use tensor_core::{DType, with_dtype};

/// The dtypes that a model can run in, by any of their names.
pub fn float(name: &str) -> tensor_core::Result<DType> {
    with_dtype!(name.parse::<DType>()?, |T: Float| <T as tensor_core::Element>::DTYPE)
}
