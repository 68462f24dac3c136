//! Into and out of complex numbers. Gradients follow PyTorch's conjugate convention.

use super::apply;
use crate::dtype::arithmetic::Arithmetic;
use crate::dtype::convert::Convert;
use crate::dtype::{Differentiable, Element, Float, Number};
use crate::tensor::{Argument, Operand, Tensor, argument};
use num_complex::Complex;

tensor_core_macros::define_builtin_ops! {
    #[primitive]
    #[complex_only]
    #[grad(z = grad.conj())]
    fn conj<T: Number>(z: T) -> T { z.conjugate() }

    /// The imaginary part: zeros for a real dtype.
    #[primitive]
    #[grad(where T: Differentiable, z = grad.cast::<T>() * T::UNIT)]
    pub fn imag<T: Number>(z: T) -> T::Part { z.imaginary() }

    /// The argument, in -π to π: 0 or π for a real number.
    #[doc(alias = "arg")]
    #[grad(z = if T::IS_COMPLEX && z != 0 { grad.cast::<T>() * T::UNIT / z.conj() } else { 0 })]
    pub fn angle<T: Differentiable>(z: T) -> T::Part {
        let re = z.real();
        if T::IS_COMPLEX { z.imag().atan2(re) } else if re.is_nan() { re } else if re < 0 { std::f64::consts::PI } else { 0 }
    }

    #[primitive]
    #[grad(re = grad.real().cast(), im = grad.imag().cast())]
    fn complex<T: Float>(re: T, im: T) -> T::Complex { <T::Complex>::cast_from_parts(re, im) }

    // The derived gradient would multiply `grad` by the magnitude first, which can overflow.
    #[grad(magnitude = grad.real().cast::<T>() * angle.cos() + grad.imag().cast::<T>() * angle.sin(),
        angle = grad.imag().cast::<T>() * (magnitude * angle.cos())
            - grad.real().cast::<T>() * (magnitude * angle.sin()))]
    fn polar<T: Float>(magnitude: T, angle: T) -> T::Complex {
        (magnitude * angle.cos()).complex(magnitude * angle.sin())
    }
}

impl<T: Element> Tensor<T> {
    /// The complex conjugate. A real tensor is its own.
    #[track_caller]
    pub fn conj(&self) -> Tensor<T>
    where
        T: Number,
    {
        if T::IS_COMPLEX { conj::run(self) } else { self.clone() }
    }

    /// The real part. A real tensor is its own.
    #[track_caller]
    pub fn real(&self) -> Tensor<T::Part>
    where
        T: Number,
    {
        self.cast()
    }

    /// `re + im * i`, from f32 or f64 parts: `Tensor::complex(&re, &im)`.
    #[track_caller]
    pub fn complex(&self, im: impl Operand<T>) -> Tensor<Complex<T>>
    where
        Complex<T>: Element,
    {
        apply(complex::kernel::<T>(), &mut [Argument::Borrowed(&self.raw), argument(im)]).typed()
    }

    /// The complex number of this magnitude and that angle: `Tensor::polar(&magnitude, &angle)`.
    #[track_caller]
    pub fn polar(&self, angle: impl Operand<T>) -> Tensor<Complex<T>>
    where
        Complex<T>: Element,
    {
        apply(polar::kernel::<T>(), &mut [Argument::Borrowed(&self.raw), argument(angle)]).typed()
    }
}
