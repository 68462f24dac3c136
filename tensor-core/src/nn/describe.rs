//! `Debug` for layers.

use super::Module;
use std::fmt;

/// Lists a module's tensors by their shapes.
pub fn describe(name: &str, module: &dyn Module, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let mut fields = f.debug_struct(name);
    for (key, tensor) in module.state_dict().iter() {
        fields.field(key, &format_args!("{} {:?}", tensor.dtype(), tensor.raw.shape()));
    }
    fields.finish()
}

macro_rules! debug_as_shapes {
    ($($layer:ident),*) => {$(
        /// Shows shapes, but no values.
        impl<T> std::fmt::Debug for $layer<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $crate::nn::describe::describe(stringify!($layer), self, f)
            }
        }
    )*};
}

pub(super) use debug_as_shapes;
