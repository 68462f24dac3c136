//! A hash for keys of a few words, where the standard one would cost more than the work that they stand for.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

pub type Fast = BuildHasherDefault<Folded>;
pub type FastMap<K, V> = HashMap<K, V, Fast>;

/// One multiplication for each word, whose halves are folded so that every bit of a key counts.
#[derive(Default)]
pub struct Folded(u64);

impl Hasher for Folded {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks();
        words.iter().for_each(|&word| self.write_u64(u64::from_ne_bytes(word)));
        if !rest.is_empty() {
            self.write_u64(rest.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
    }

    #[inline]
    fn write_u64(&mut self, key: u64) {
        let product = u128::from(key ^ self.0) * 0x9e37_79b9_7f4a_7c15;
        self.0 = (product >> 64) as u64 ^ product as u64;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
