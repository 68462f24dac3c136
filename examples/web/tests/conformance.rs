//! The conformance table, on WebAssembly's own arithmetic and vectors. A panic can't be caught here, so the cases that
//! must be refused are left out.
#![allow(dead_code, unused_imports, unexpected_cfgs, reason = "the modules are those of a test of the workspace")]

#[path = "../src/mailbox.rs"]
mod mailbox;

#[path = "../../../tests/conformance"]
mod conformance {
    pub mod compare;
    #[path = "../support/device.rs"]
    pub mod device;
    pub mod fixture;
    pub mod gradients;
    pub mod harness;
    pub mod layouts;
    pub mod replay;
    pub mod row;
    pub mod table;
    pub mod values;
}

use conformance::*;
use layouts::Layout;

/// From the bytes of a fixture to the number of cases that have passed, as text.
#[unsafe(no_mangle)]
extern "C" fn check() -> bool {
    mailbox::answer(|bytes| {
        let (mut count, mut failures) = (0, Vec::new());
        for case in fixture::read(&bytes).iter().filter(|case| !case.refused) {
            let Some(row) = table::rows().find(|row| row.name == case.row) else { continue };
            // Long enough for the vector loops, with a remainder.
            let long = case.pointwise.then(|| replay::cycled(case, 0, &[129]));
            for case in long.iter().chain([case]) {
                for layout in [Layout::Contiguous, Layout::Transposed] {
                    failures.extend(replay::replay(row, case, &[layout]).err().map(|error| format!("{case}: {error}")));
                }
            }
            count += 1;
        }
        if failures.is_empty() { Ok(count.to_string().into_bytes()) } else { Err(failures.join("\n").into()) }
    })
}
