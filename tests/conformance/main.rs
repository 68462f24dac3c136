//! Every op against PyTorch's recorded values and gradients.
//!
//! `table/` has a row per op, and `scripts/record_conformance.py` records the cases of each row into
//! `tests/fixtures/conformance/`. A pass is a test that calls [`harness::check_each`]. To check only some rows,
//! list their ops in `CONFORMANCE_OPS`, with commas between; `CONFORMANCE_DTYPES` does so for dtypes. `TEST_DEVICE`
//! moves them all to a device.

mod compare;
mod coverage;
mod derivatives;
#[path = "../support/device.rs"]
mod device;
mod fixture;
mod gradients;
mod harness;
mod layouts;
mod memory;
mod replay;
mod row;
mod table;
mod traced;
mod values;
