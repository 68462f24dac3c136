//! The table of GGUF's quantized kinds. `backend/cpu/quantized/formats.rs` has the layout of their blocks.

use crate::error::{Error, bail};
use std::{fmt, str::FromStr};

macro_rules! quantizations {
    ($($(#[$docs:meta])* $name:ident: $elements:literal in $bytes:literal, gguf = $code:literal;)*) => {
        /// How a [`Quantized`](crate::Quantized) packs its values: in blocks of small integers with scales, as GGUF does.
        ///
        /// It prints as GGUF names it, and parses from that name in any letter case.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Quantization { $($(#[$docs])* $name),* }

        impl Quantization {
            /// Every kind.
            pub const ALL: &'static [Quantization] = &[$(Quantization::$name),*];

            /// The elements in a block. A row is a whole number of blocks.
            pub const fn block_len(self) -> usize {
                [$($elements),*][self as usize]
            }

            /// The bytes in a block.
            pub const fn block_size(self) -> usize {
                [$($bytes),*][self as usize]
            }

            pub(crate) const fn name(self) -> &'static str {
                [$(stringify!($name)),*][self as usize]
            }

            pub(crate) const fn gguf_code(self) -> u32 {
                [$($code),*][self as usize]
            }
        }
    };
}

quantizations! {
    /// 4.5 bits an element: 32 share a scale.
    Q4_0: 32 in 18, gguf = 2;
    /// 5 bits an element: 32 share a scale and a least value.
    Q4_1: 32 in 20, gguf = 3;
    /// 5.5 bits an element: 32 share a scale.
    Q5_0: 32 in 22, gguf = 6;
    /// 6 bits an element: 32 share a scale and a least value.
    Q5_1: 32 in 24, gguf = 7;
    /// 8.5 bits an element: 32 share a scale.
    Q8_0: 32 in 34, gguf = 8;
    /// 2.625 bits an element, in blocks of 256.
    Q2_K: 256 in 84, gguf = 10;
    /// 3.4375 bits an element, in blocks of 256.
    Q3_K: 256 in 110, gguf = 11;
    /// 4.5 bits an element, in blocks of 256.
    Q4_K: 256 in 144, gguf = 12;
    /// 5.5 bits an element, in blocks of 256.
    Q5_K: 256 in 176, gguf = 13;
    /// 6.5625 bits an element, in blocks of 256.
    Q6_K: 256 in 210, gguf = 14;
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(text: &str) -> Result<Quantization, Error> {
        let Some(&kind) = Self::ALL.iter().find(|kind| kind.name().eq_ignore_ascii_case(text.trim())) else {
            bail!(Value, "{text:?} is not a quantization; they are {:?}", Self::ALL);
        };
        Ok(kind)
    }
}
