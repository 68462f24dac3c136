//! Solvers and matrix decompositions, with the feature `linalg`.
//!
//! The last two axes of a tensor are a matrix, and those before them are a batch. Every function takes floats and
//! complex numbers, and has gradients of any order. Half types compute in f32 and are rounded once.
//!
//! A matrix that a function can't take, such as a singular one, is an error that names its place in the batch.
//! On CUDA most factorisations run by cuSOLVER, and elsewhere on the host. No function can be traced.
//!
//! ```
//! use tensor_core::{autograd, linalg, prelude::*};
//!
//! let a = Tensor::<f64>::new([[4.0, 2.0], [2.0, 5.0]]).with_grad();
//! assert_close!(linalg::solve(&a, &Tensor::new([6.0, 7.0])), Tensor::<f64>::ones([2]));
//! assert_close!(autograd::grad(&linalg::slogdet(&a).1, &a), linalg::inv(&a).t());
//! assert!(linalg::try_cholesky(&-&a).is_err());
//! ```

mod determinant;
mod exponential;
mod factor;
mod least_squares;
mod matrices;
mod solve;
mod spectral;

pub use determinant::{det, slogdet};
pub use exponential::matrix_exp;
pub use factor::{cholesky, qr, try_cholesky};
pub use least_squares::{lstsq, pinv, pinv_with, try_lstsq, try_pinv};
pub use solve::{
    Triangle, cholesky_solve, inv, solve, solve_triangular, try_cholesky_solve, try_inv, try_solve,
    try_solve_triangular,
};
pub use spectral::{eigh, svd, try_eigh, try_svd};
