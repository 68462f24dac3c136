//! The processes that train together: those that `mpirun` started, in a build with the feature `mpi`, and else this one.
#![cfg_attr(not(feature = "mpi"), expect(unused_variables, reason = "one process has nothing to exchange"))]

use tensor_core::{Result, prelude::*};

pub struct Ranks {
    pub count: usize,
    /// This process's number among all, and among those of its machine.
    pub own: usize,
    pub local: usize,
    /// `None` for one process, which then needs no NCCL.
    #[cfg(feature = "mpi")]
    world: Option<tensor_core::distributed::World>,
}

impl Ranks {
    #[cfg(feature = "mpi")]
    pub fn join() -> crate::Result<Ranks> {
        let world = tensor_core::distributed::World::init()?;
        let (count, own, local) = (world.size(), world.rank(), world.local_rank());
        Ok(Ranks { count, own, local, world: (count > 1).then_some(world) })
    }

    #[cfg(not(feature = "mpi"))]
    pub fn join() -> crate::Result<Ranks> {
        // Each process would train a model of its own, and all would write to one folder.
        let has_others = |name| std::env::var(name).is_ok_and(|size| size != "1");
        if has_others("OMPI_COMM_WORLD_SIZE") || has_others("PMI_SIZE") {
            return Err("several ranks need a build with `--features mpi`".into());
        }
        Ok(Ranks { count: 1, own: 0, local: 0 })
    }

    pub fn broadcast(&self, model: &mut dyn Module) -> Result<()> {
        #[cfg(feature = "mpi")]
        if let Some(world) = &self.world {
            return world.broadcast(model);
        }
        Ok(())
    }

    /// The backward pass, and the mean of the gradients.
    pub fn backward(&self, loss: &Tensor<f32>, model: &dyn Module) -> Result<()> {
        #[cfg(feature = "mpi")]
        if let Some(world) = &self.world {
            return world.backward(loss, model);
        }
        loss.try_backward()
    }

    pub fn average(&self, tensor: Tensor<f32>) -> Result<Tensor<f32>> {
        #[cfg(feature = "mpi")]
        if let Some(world) = &self.world {
            return world.average(&tensor);
        }
        Ok(tensor)
    }
}
