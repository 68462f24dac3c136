//! Vector levels, messages and random inputs.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};
use tensor_core::cpu::Level;

/// Runs `check` at each vector level that this CPU has.
pub fn at_every_level(mut check: impl FnMut(Level)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    for level in Level::available() {
        level.force();
        check(level);
    }
}

/// Asserts that `work` panics with a message that has all of `words`.
#[track_caller]
pub fn assert_panics<R>(words: &[&str], work: impl FnOnce() -> R) {
    let Err(payload) = catch_unwind(AssertUnwindSafe(work)) else { panic!("expected a panic with {words:?}") };
    assert_says(payload.downcast_ref::<String>().expect("a formatted message"), words);
}

#[track_caller]
pub fn assert_says(message: impl ToString, words: &[&str]) {
    let message = message.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

/// SplitMix64, so that the tests don't depend on the library's generator.
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }
}
