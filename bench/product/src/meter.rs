//! Measures the time or the memory of a piece of work.

use crate::timing;
use std::{fs, hint::black_box};
use tensor_core::cpu::set_cache_limit;

/// The library's default cap. Once set it is strict, which changes nothing for work that stays below it.
const CACHE_LIMIT: usize = 256 << 20;

// SAFETY: this is glibc's signature, and the function only gives free pages back to the system.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
unsafe extern "C" {
    safe fn malloc_trim(keep: usize) -> std::ffi::c_int;
}

#[derive(Clone, Copy)]
pub enum Meter {
    /// Microseconds.
    Time,
    /// The KiB by which the process's resident memory peaks above where it started. Linux only.
    Memory,
}

impl Meter {
    /// Prints `name<TAB>value`.
    pub fn report<R>(self, name: &str, mut work: impl FnMut() -> R) {
        match self {
            Meter::Time => timing::time(name, work),
            Meter::Memory => {
                // The first call pays for what stays: code pages, threads and an optimizer's state.
                black_box(work());
                // Blocks that are kept for reuse would hide what the work needs.
                set_cache_limit(0);
                set_cache_limit(CACHE_LIMIT);
                #[cfg(all(target_os = "linux", target_env = "gnu"))]
                malloc_trim(0);
                fs::write("/proc/self/clear_refs", "5").expect("Linux resets the peak");
                let before = status("VmRSS:");
                let result = black_box(work());
                println!("{name}\t{}", status("VmHWM:").saturating_sub(before));
                drop(result);
            }
        }
    }
}

fn status(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").expect("Linux reports memory");
    let line = status.lines().find_map(|line| line.strip_prefix(field)).expect("the status has the field");
    line.trim_end_matches("kB").trim().parse().expect("a number of KiB")
}
