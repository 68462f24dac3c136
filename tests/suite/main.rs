//! The tests that use the library as an outside crate does. One binary, so that they link once.
