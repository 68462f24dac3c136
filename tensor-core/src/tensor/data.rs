//! Rust values that a tensor can be made from.

use crate::dtype::ToScalar;
use crate::error::{Result, bail};
use crate::layout::Dims;

/// A number, or arrays, slices and `Vec`s of numbers, nested to any depth. Rows must be equally long.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a number, nor an array, slice or `Vec` of numbers")]
pub trait Data: Nested {
    /// The type of the numbers.
    type Elem: ToScalar;

    #[doc(hidden)]
    fn for_each(this: &Self, visit: &mut impl FnMut(&[Self::Elem]) -> Result<()>) -> Result<()>;

    #[doc(hidden)]
    fn for_each_in(items: &[Self], visit: &mut impl FnMut(&[Self::Elem]) -> Result<()>) -> Result<()>
    where
        Self: Sized,
    {
        items.iter().try_for_each(|item| Self::for_each(item, visit))
    }
}

/// Seals [`Data`].
pub trait Nested {
    /// Appends the shape of the first item at each depth; with no item, what the type says.
    fn first_shape(this: Option<&Self>, shape: &mut Dims);
    fn check_shape(this: &Self, shape: &[usize]) -> Result<()>;
}

/// The shape of `data`, if its rows agree.
pub fn shape_of<D: Data>(data: &D) -> Result<Dims> {
    let mut shape = Dims::new();
    D::first_shape(Some(data), &mut shape);
    D::check_shape(data, &shape).map(|()| shape)
}

// One impl for all numbers, so that `Elem = T` steers a literal.
impl<N: ToScalar> Nested for N {
    fn first_shape(_: Option<&N>, _: &mut Dims) {}

    fn check_shape(_: &N, _: &[usize]) -> Result<()> {
        Ok(())
    }
}

impl<N: ToScalar> Data for N {
    type Elem = N;

    fn for_each(this: &N, visit: &mut impl FnMut(&[N]) -> Result<()>) -> Result<()> {
        visit(&[*this])
    }

    fn for_each_in(items: &[N], visit: &mut impl FnMut(&[N]) -> Result<()>) -> Result<()> {
        visit(items)
    }
}

macro_rules! lists {
    ($([$($generics:tt)*] $ty:ty, $len:expr;)*) => {$(
        impl<D: Data, $($generics)*> Nested for $ty {
            fn first_shape(this: Option<&Self>, shape: &mut Dims) {
                shape.push(this.map_or($len, |items| items.len()));
                D::first_shape(this.and_then(|items| items.first()), shape);
            }

            fn check_shape(this: &Self, shape: &[usize]) -> Result<()> {
                if this.len() != shape[0] {
                    bail!(Shape, "the data is ragged: one row has {} items and another has {}", shape[0], this.len());
                }
                this.iter().take(if shape.len() > 1 { usize::MAX } else { 0 }).try_for_each(|item| D::check_shape(item, &shape[1..]))
            }
        }

        impl<D: Data, $($generics)*> Data for $ty {
            type Elem = D::Elem;

            fn for_each(this: &Self, visit: &mut impl FnMut(&[D::Elem]) -> Result<()>) -> Result<()> {
                D::for_each_in(&this[..], visit)
            }
        }
    )*};
}
lists! {
    [const N: usize] [D; N], N;
    [const N: usize] &[D; N], N;
    [] &[D], 0;
    [] Vec<D>, 0;
    [] &Vec<D>, 0;
}
