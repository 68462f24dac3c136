//! Every op against PyTorch's recorded values and gradients.
//!
//! `table/` has a row per op, and `scripts/record_conformance.py` records the cases of each row into
//! `tests/fixtures/conformance/`. A pass is a test that calls [`harness::check_each`]. To check only some rows,
//! list their ops in `CONFORMANCE_OPS`, with commas between.

mod compare;
mod coverage;
mod derivatives;
mod fixture;
mod gradients;
mod harness;
mod layouts;
mod replay;
mod row;
mod table;
mod traced;
mod values;
