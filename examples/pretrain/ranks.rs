//! The processes that train together: those that `mpirun` started, in a build with the feature `mpi`, and else this one.

#[cfg(feature = "mpi")]
pub use tensor_core::distributed::World;

#[cfg(not(feature = "mpi"))]
pub use alone::World;

#[cfg(not(feature = "mpi"))]
mod alone {
    use tensor_core::{Result, prelude::*};

    /// What the example uses of the library's `World`, for one process.
    pub struct World;

    impl World {
        pub fn init() -> crate::Result<World> {
            // Each process would train a model of its own, and all would write to one folder.
            let has_others = |name| std::env::var(name).is_ok_and(|size| size != "1");
            if has_others("OMPI_COMM_WORLD_SIZE") || has_others("PMI_SIZE") {
                return Err("several ranks need a build with `--features mpi`".into());
            }
            Ok(World)
        }

        pub fn rank(&self) -> usize {
            0
        }

        pub fn local_rank(&self) -> usize {
            0
        }

        pub fn size(&self) -> usize {
            1
        }

        pub fn broadcast(&self, _: &mut dyn Module) -> Result<()> {
            Ok(())
        }

        pub fn backward(&self, loss: &Tensor<f32>, _: &dyn Module) -> Result<()> {
            loss.try_backward()
        }

        pub fn average(&self, tensor: &Tensor<f32>) -> Result<Tensor<f32>> {
            Ok(tensor.clone())
        }
    }
}
