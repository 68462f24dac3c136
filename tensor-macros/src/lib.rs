//! The procedural macros of `tensor-core`. Depend on that crate, which re-exports and documents them.
