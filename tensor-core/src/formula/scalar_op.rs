//! The primitives that every formula is made of.

/// Calls a macro with each primitive's variant and name. The name is that of its `#[primitive]` entry in
/// `ops/elementwise/`, of its functions in C, and of its calls in saved programs.
macro_rules! with_scalar_ops {
    ($callback:ident) => {
        $callback! {
            Add = add, Sub = sub, Mul = mul, Div = div, Neg = neg, Abs = abs, Sign = sign, Pow = pow,
            FloorDivide = floor_divide, Remainder = remainder, Floor = floor, Ceil = ceil, Trunc = trunc,
            Round = round,
            Eq = eq, Ne = ne, Lt = lt, Le = le, Gt = gt, Ge = ge, IsNan = is_nan, IsInf = is_inf,
            Maximum = maximum, Minimum = minimum,
            BitwiseAnd = bitwise_and, BitwiseOr = bitwise_or, BitwiseXor = bitwise_xor,
            BitwiseNot = bitwise_not, ShiftLeft = shift_left, ShiftRight = shift_right,
            IfElse = if_else,
            Sqrt = sqrt, Exp = exp, Exp2 = exp2, Expm1 = expm1, Log = log, Log1p = log1p, Log2 = log2,
            Log10 = log10, Erf = erf,
            Sin = sin, Cos = cos, Tan = tan, Asin = asin, Acos = acos, Atan = atan, Atan2 = atan2, Sinh = sinh,
            Cosh = cosh, Tanh = tanh, Asinh = asinh, Acosh = acosh, Atanh = atanh,
            Conj = conj, Imag = imag, Complex = complex,
        }
    };
}
pub(crate) use with_scalar_ops;

macro_rules! define {
    ($($variant:ident = $name:ident,)*) => {
        /// An elementwise op that is not composed of others, so that each back end has to spell it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum ScalarOp {
            $($variant,)*
        }

        impl ScalarOp {
            pub(crate) const ALL: &[ScalarOp] = &[$(ScalarOp::$variant),*];

            pub(crate) const fn name(self) -> &'static str {
                [$(stringify!($name)),*][self as usize]
            }

            #[allow(non_upper_case_globals)]
            pub(crate) const fn named(name: &[u8]) -> Option<ScalarOp> {
                $(const $name: &[u8] = stringify!($name).as_bytes();)*
                match name {
                    $($name => Some(ScalarOp::$variant),)*
                    _ => None,
                }
            }
        }
    };
}
with_scalar_ops!(define);

impl ScalarOp {
    /// Whether an integer zero is an error as its second argument.
    pub(crate) const fn divides(self) -> bool {
        matches!(self, ScalarOp::FloorDivide | ScalarOp::Remainder)
    }
}
