//! Minimax polynomials, constant term first. Written by `scripts/math_polynomials.py`: edit that.

use super::real::Real;
use crate::dtype::level::Isa;

macro_rules! horner {
    ($x:ident; $last:expr) => { $last };
    ($x:ident; $first:expr, $($rest:expr),+) => { $x.mad::<I>(horner!($x; $($rest),+), $first) };
}

/// The `P` of each approximation.
pub trait Polynomials {
    /// `exp(x) = 1 + x + x² P(x)` for `|x| <= ln 2`.
    fn exp_polynomial<I: Isa>(x: Self) -> Self;
    /// `expm1(x) = x + x² P(x)` for `|x| <= ln 2 / 2`.
    fn expm1_polynomial<I: Isa>(x: Self) -> Self;
    /// `expm1(2x) / 2 = x + x² P(x)` for `|x| <= ln 2 / 4`.
    fn tanh_polynomial<I: Isa>(x: Self) -> Self;
    /// `2 atanh(x) = 2x + x³ P(x²)` for `|x| <= 3 - √8`.
    fn log_polynomial<I: Isa>(x: Self) -> Self;
    /// `cos(x) = 1 + x² P(x²)` for `|x| <= 0.83`.
    fn cos_polynomial<I: Isa>(x: Self) -> Self;
    /// `sin(x) = x + x³ P(x²)` for `|x| <= 0.83`.
    fn sin_polynomial<I: Isa>(x: Self) -> Self;
    /// `tan(x) = x + x³ P(x²)` for `|x| <= 0.83`.
    fn tan_polynomial<I: Isa>(x: Self) -> Self;
    /// `asin(x) = x + x³ P(x²)` for `|x| <= 0.5`.
    fn asin_polynomial<I: Isa>(x: Self) -> Self;
    /// `atan(x) = x + x³ P(x²)` for `|x| <= 0.5`.
    fn atan_polynomial<I: Isa>(x: Self) -> Self;
    /// `sinh(x) = x + x³ P(x²)` for `|x| <= 1`.
    fn sinh_polynomial<I: Isa>(x: Self) -> Self;
    /// `erfc(x) = (1 - (x + x P(x)) / 8)^8` until erf rounds to one.
    fn erf_polynomial<I: Isa>(x: Self) -> Self;
}

impl Polynomials for f32 {
    // Relative error 1.4e-08.
    #[inline(always)]
    fn exp_polynomial<I: Isa>(x: f32) -> f32 {
        horner!(x;
            0.50000036, 0.16666618, 0.04166123, 0.00833593,
            0.0014104751, 0.00019630553
        )
    }

    // Relative error 1.4e-08.
    #[inline(always)]
    fn expm1_polynomial<I: Isa>(x: f32) -> f32 {
        horner!(x;
            0.49999997, 0.16666546, 0.041667443, 0.008366257,
            0.0013869859
        )
    }

    // Relative error 1.4e-08.
    #[inline(always)]
    fn tanh_polynomial<I: Isa>(x: f32) -> f32 {
        horner!(x;
            0.99999994, 0.66666186, 0.33333954, 0.13386011,
            0.04438355
        )
    }

    // Relative error 8.1e-10.
    #[inline(always)]
    fn log_polynomial<I: Isa>(x: f32) -> f32 {
        horner!(x;
            0.66666776, 0.39977592, 0.29870516
        )
    }

    // Relative error 2.2e-10.
    #[inline(always)]
    fn cos_polynomial<I: Isa>(x: f32) -> f32 {
        horner!(x;
            -0.5, 0.041666638, -0.0013886951, 2.4392224e-05
        )
    }

    // Relative error 6.2e-09.
    #[inline(always)]
    fn sin_polynomial<I: Isa>(x: f32) -> f32 {
        horner!(x;
            -0.1666665, 0.008331838, -0.00019473351
        )
    }

    // Relative error 3.7e-09.
    #[inline(always)]
    fn tan_polynomial<I: Isa>(x: f32) -> f32 {
        horner!(x;
            0.33333376, 0.13331781, 0.05415709, 0.02079517,
            0.012059512, -0.0014127177, 0.0050933696
        )
    }

    // Relative error 4.9e-09.
    #[inline(always)]
    fn asin_polynomial<I: Isa>(x: f32) -> f32 {
        horner!(x;
            0.16666752, 0.074953094, 0.045469146, 0.024184838,
            0.04215813
        )
    }

    // Relative error 5.4e-09.
    #[inline(always)]
    fn atan_polynomial<I: Isa>(x: f32) -> f32 {
        horner!(x;
            -0.33333233, 0.19994168, -0.14174213, 0.10155786,
            -0.05124937
        )
    }

    // Relative error 3.0e-10.
    #[inline(always)]
    fn sinh_polynomial<I: Isa>(x: f32) -> f32 {
        horner!(x;
            0.16666667, 0.0083333105, 0.00019842896, 2.782212e-06
        )
    }

    // Relative error 7.7e-09.
    #[inline(always)]
    fn erf_polynomial<I: Isa>(x: f32) -> f32 {
        horner!(x;
            0.12837917, 0.5570428, 0.016713293, -0.052716404,
            -0.001489347, 0.0041011837, -0.0007105599, 3.8359325e-05
        )
    }
}

impl Polynomials for f64 {
    // Relative error 1.0e-17.
    #[inline(always)]
    fn exp_polynomial<I: Isa>(x: f64) -> f64 {
        let square = x * x;
        let odd = horner!(square;
            0.16666666666666935, 0.008333333333270222, 0.0001984126989258973, 2.7557300703701735e-06,
            2.5055026843774326e-08, 1.5935865739751746e-10
        );
        let even = horner!(square;
            0.041666666666702074, 0.0013888888883580553, 2.4801590827869812e-05, 2.7556158522412073e-07,
            2.1062292570644908e-09
        );
        x.mad::<I>(x.mad::<I>(even, odd), 0.4999999999999993)
    }

    // Relative error 2.8e-19.
    #[inline(always)]
    fn expm1_polynomial<I: Isa>(x: f64) -> f64 {
        let square = x * x;
        let odd = horner!(square;
            0.16666666666666677, 0.008333333333321775, 0.00019841269885346948, 2.7557245205984836e-06,
            2.5108650293847536e-08
        );
        let even = horner!(square;
            0.04166666666666669, 0.0013888888888886717, 2.4801587295051897e-05, 2.755731562190151e-07,
            2.0898045319682213e-09
        );
        x.mad::<I>(x.mad::<I>(even, odd), 0.5)
    }

    // Relative error 1.8e-17.
    #[inline(always)]
    fn tanh_polynomial<I: Isa>(x: f64) -> f64 {
        let square = x * x;
        let odd = horner!(square;
            0.666666666666666, 0.133333333333767, 0.012698412652428187, 0.0007054686795597243,
            2.566529780911632e-05
        );
        let even = horner!(square;
            0.3333333333326105, 0.04444444458039063, 0.003174592721240147, 0.00014144449527659565
        );
        x.mad::<I>(x.mad::<I>(even, odd), 1.000000000000001)
    }

    // Relative error 1.2e-18.
    #[inline(always)]
    fn log_polynomial<I: Isa>(x: f64) -> f64 {
        horner!(x;
            0.6666666666666734, 0.3999999999941693, 0.2857142874193478, 0.2222219861605846,
            0.18183562246792723, 0.15314100579926912, 0.14795476285851297
        )
    }

    // Relative error 1.4e-19.
    #[inline(always)]
    fn cos_polynomial<I: Isa>(x: f64) -> f64 {
        horner!(x;
            -0.5, 0.04166666666666652, -0.0013888888888860624, 2.4801587281355882e-05,
            -2.755731208991276e-07, 2.0875426913923234e-09, -1.1344859446217988e-11
        )
    }

    // Relative error 8.0e-18.
    #[inline(always)]
    fn sin_polynomial<I: Isa>(x: f64) -> f64 {
        horner!(x;
            -0.16666666666666596, 0.008333333333313726, -0.0001984126982301568, 2.7557311395703616e-06,
            -2.505040832126282e-08, 1.587709206429345e-10
        )
    }

    // Relative error 6.9e-18.
    #[inline(always)]
    fn tan_polynomial<I: Isa>(x: f64) -> f64 {
        let square = x * x;
        let odd = horner!(square;
            0.13333333333285594, 0.021869487877562113, 0.003592022860234673, 0.0005864079526810139,
            6.358014316309096e-05, -6.684556478675828e-05, -3.959146399621798e-05
        );
        let even = horner!(square;
            0.05396825399318705, 0.008863245861058452, 0.001456567697843097, 0.0002520164145290275,
            0.00010163449851306055, 8.12398391657664e-05, 1.3034877503380608e-05
        );
        x.mad::<I>(x.mad::<I>(even, odd), 0.33333333333333653)
    }

    // Relative error 1.5e-17.
    #[inline(always)]
    fn asin_polynomial<I: Isa>(x: f64) -> f64 {
        let square = x * x;
        let odd = horner!(square;
            0.07500000000337159, 0.03038195914278193, 0.01735970707811119, 0.012169370649541659,
            0.01953020828870178, 0.03191438650756442
        );
        let even = horner!(square;
            0.044642856828196804, 0.022371757903269722, 0.013885211844114344, 0.006527274628643405,
            -0.016227327995269127
        );
        x.mad::<I>(x.mad::<I>(even, odd), 0.16666666666665408)
    }

    // Relative error 4.1e-18.
    #[inline(always)]
    fn atan_polynomial<I: Isa>(x: f64) -> f64 {
        let square = x * x;
        let odd = horner!(square;
            0.199999999999031, 0.11111110659556826, 0.07692073868315125, 0.05858295201619396,
            0.04186451701950937, 0.010116199136107451
        );
        let even = horner!(square;
            -0.14285714276384537, -0.09090896242293674, -0.06663810113038615, -0.05121988094699381,
            -0.027434062115762048
        );
        x.mad::<I>(x.mad::<I>(even, odd), -0.3333333333333298)
    }

    // Relative error 2.5e-19.
    #[inline(always)]
    fn sinh_polynomial<I: Isa>(x: f64) -> f64 {
        horner!(x;
            0.16666666666666669, 0.008333333333332912, 0.0001984126984159341, 2.7557319106756084e-06,
            2.5052130999017247e-08, 1.6056659118054972e-10, 7.776602793286263e-13
        )
    }

    // Relative error 1.7e-17.
    #[inline(always)]
    fn erf_polynomial<I: Isa>(x: f64) -> f64 {
        let square = x * x;
        let odd = horner!(square;
            0.5570423008216404, -0.05275390562008501, 0.003933323149138312, -0.00011506420025806396,
            -2.5324559227448627e-05, 3.682203024606733e-06, 2.2054103026564326e-07, -1.3929608444252738e-07,
            -1.722211760745257e-08, -6.532047612075656e-10, -7.987296599819303e-12, -2.1469761350900894e-14
        );
        let even = horner!(square;
            0.016720440616533078, -0.0013885001759701885, -0.000519185813930644, 8.271785125969678e-05,
            2.5757625875119057e-07, -1.7088635660400935e-06, 1.747850703012942e-07, 5.830201296819288e-08,
            3.835431669913075e-09, 8.424587043789821e-11, 5.25745667102959e-13, 4.096239016514149e-16
        );
        x.mad::<I>(x.mad::<I>(even, odd), 0.12837916709551256)
    }
}

/// `2 atanh(x) / ln 2 = x P(x²)` for `|x| <= 3 - √8`, for f32 powers.
// Relative error 4.2e-12.
#[inline(always)]
pub fn short_log2_polynomial<I: Isa>(x: f64) -> f64 {
    horner!(x;
        2.885390081790087, 0.9617966733418789, 0.5770835850061681, 0.4116726790296392,
        0.34073165311935316
    )
}

/// `2^x = P(x)` for `|x| <= 1/2`, for f32 powers.
// Relative error 1.9e-09.
#[inline(always)]
pub fn short_exp2_polynomial<I: Isa>(x: f64) -> f64 {
    horner!(x;
        1.0000000005539635, 0.6931472057381843, 0.240226468919257, 0.05550328776269389,
        0.009618488947951177, 0.0013399932089850526, 0.00015345764573166382
    )
}

/// `2 atanh(x) = 2x + 2x³/3 + x⁵ P(x²)` for `|x| <= 3 - √8`, for f64 powers.
// Relative error 7.6e-23.
#[inline(always)]
pub fn long_log_polynomial<I: Isa>(x: f64) -> f64 {
    horner!(x;
        0.3999999999999998, 0.28571428571443835, 0.22222222217791784, 0.18181818843697298,
        0.15384558450205588, 0.13336263642608734, 0.1167579813369955, 0.11981610169043275
    )
}
