//! The two floats of one byte. They only store: `convert.rs` has their rounding.

use super::convert::convert;
use std::cmp::Ordering;
use std::fmt;

macro_rules! float8 {
    ($($(#[$docs:meta])* $name:ident, max: $max:literal, epsilon: $epsilon:literal;)*) => {$(
        $(#[$docs])*
        ///
        /// Its tensors cast, move, compare, print and save. To compute with one, cast it, as in `.float()`.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The least finite value.
            pub const MIN: Self = Self($max | 0x80);
            /// The greatest finite value.
            pub const MAX: Self = Self($max);
            /// The step from 1 to the next value.
            pub const EPSILON: Self = Self($epsilon);

            /// The value with this code.
            #[inline(always)]
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its code.
            #[inline(always)]
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds to nearest even.
            #[inline]
            pub fn from_f32(value: f32) -> Self {
                convert(value)
            }

            /// Rounds once, to nearest even.
            #[inline]
            pub fn from_f64(value: f64) -> Self {
                convert(value)
            }

            /// The same value.
            #[inline]
            pub fn to_f32(self) -> f32 {
                convert(self)
            }

            /// The same value.
            #[inline]
            pub fn to_f64(self) -> f64 {
                convert(self)
            }
        }

        impl From<$name> for f32 {
            fn from(value: $name) -> f32 {
                value.to_f32()
            }
        }

        impl From<$name> for f64 {
            fn from(value: $name) -> f64 {
                value.to_f64()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    )*};
}

float8! {
    /// PyTorch's `float8_e4m3fn`, with 4 significant bits. It has no infinity: casts saturate at ±448.
    f8e4m3, max: 0x7e, epsilon: 0x20;
    /// PyTorch's `float8_e5m2`, with 3 significant bits. It reaches ±57,344, and has infinities.
    f8e5m2, max: 0x7b, epsilon: 0x34;
}
