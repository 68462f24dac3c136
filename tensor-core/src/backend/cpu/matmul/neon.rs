//! What products need to know of an Arm CPU.

use super::squares::SquareProduct;
use std::arch::{aarch64::float32x4_t, asm};

impl SquareProduct for float32x4_t {
    #[inline]
    #[target_feature(enable = "bf16")]
    unsafe fn add_square(mut self, rows: Self, columns: Self) -> Self {
        // SAFETY: the caller's.
        unsafe {
            asm!(
                "bfmmla {0:v}.4s, {1:v}.8h, {2:v}.8h",
                inout(vreg) self, in(vreg) rows, in(vreg) columns,
                options(pure, nomem, nostack, preserves_flags)
            );
        }
        self
    }
}

/// Whether the CPU has BFMMLA, and is not Apple's, whose four units for a fused multiply-add leave it nothing to gain.
pub fn use_bfmmla() -> bool {
    !cfg!(target_vendor = "apple") && std::arch::is_aarch64_feature_detected!("bf16")
}
