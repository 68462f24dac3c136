//! Two ranks against one process with twice the batch. The test starts itself with `mpirun`, and runs on
//! `TEST_DEVICE` or else on the CPU.

#[path = "support/device.rs"]
mod device;

use std::process::{Command, Output};
use tensor_core::{Result, assert_close, distributed::World, nn, optim, prelude::*};

#[derive(Module)]
struct Net {
    embedding: nn::Embedding<f64>,
    hidden: nn::Linear<f64>,
    tied: nn::Linear<f64>,
    unused: Tensor<f32>,
    seen: nn::Buffer<i64>,
}

impl Net {
    fn new(seed: u64) -> Net {
        manual_seed(seed);
        let embedding = nn::Embedding::new(5, 4);
        let tied = nn::Linear::from_weights(embedding.weight.clone(), None);
        let (unused, seen) = (Tensor::randn([3]).with_grad(), nn::Buffer::new(Tensor::randint(0, 1000, [2])));
        Net { embedding, hidden: nn::Linear::new(4, 4), tied, unused, seen }
    }

    fn loss(&self, pairs: &Tensor<i64>) -> Tensor<f64> {
        let hidden = self.hidden.forward(&self.embedding.forward(&pairs.select(1, 0))).tanh();
        nn::cross_entropy(&self.tied.forward(&hidden), &pairs.select(1, 1))
    }
}

fn two_ranks_match_twice_the_batch(world: &World) -> Result<()> {
    let (mut shared, mut alone) = (Net::new(world.rank() as u64), Net::new(0));
    world.broadcast(&mut shared)?;
    let (mut shared_optimizer, mut optimizer) = (optim::AdamW::new(0.01), optim::AdamW::new(0.01));
    for _ in 0..20 {
        let batch = Tensor::<i64>::randint(0, 5, [16, 2]);
        let (loss, own_loss) = (alone.loss(&batch), shared.loss(&batch.narrow(0, 8 * world.rank(), 8)));
        assert_close!(world.average(&own_loss)?, loss, rtol = 1e-12, atol = 0.0);
        alone.zero_grad();
        shared.zero_grad();
        (loss + own_loss).backward();
        world.average_gradients(&shared)?;
        // Adam hides a gradient's scale, so a sum in place of the mean would show only here.
        assert_close!(shared.tied.weight.grad().unwrap(), alone.tied.weight.grad().unwrap(), rtol = 0.0, atol = 1e-12);
        optimizer.step(&mut alone);
        shared_optimizer.step(&mut shared);
    }
    let state = shared.state_dict();
    for (key, expected) in &alone.state_dict() {
        assert_close!(state[key].cast::<f64>(), expected.cast::<f64>(), rtol = 0.0, atol = 1e-12);
    }
    assert!(shared.unused.grad().is_none());
    Ok(())
}

fn every_dtype_is_averaged_and_a_missing_gradient_is_zero(world: &World) -> Result<()> {
    let half = Tensor::<f16>::zeros([2]).with_grad();
    let complex = Tensor::<Complex<f32>>::zeros([1]).with_grad();
    let (lonely, empty) = (Tensor::<f32>::zeros([2, 2]).with_grad(), Tensor::<f64>::zeros([0]).with_grad());
    half.set_grad(Some(&to_tensor([60000, 1 + world.rank()])));
    complex.set_grad(Some(&Tensor::new([Complex::new(world.rank() as f32, 4.0)])));
    empty.set_grad(Some(&Tensor::zeros([0])));
    if world.rank() == 1 {
        lonely.set_grad(Some(&Tensor::new([[2.0, 4.0], [6.0, 8.0]]).transpose(0, 1)));
    }
    let all = (half, complex, lonely, empty);
    world.average_gradients(&all)?;
    assert_eq!(all.0.grad().unwrap().float().to_vec(), [60000.0, 1.5]);
    assert_eq!(all.0.gradients()[""].dtype(), DType::Float16);
    assert_eq!(all.1.grad().unwrap().item(), Complex::new(0.5, 4.0));
    assert_eq!(all.2.grad().unwrap().to_vec(), [1.0, 3.0, 2.0, 4.0]);
    Ok(())
}

fn different_modules_are_refused_on_every_rank(world: &World) {
    let mut layer = nn::Linear::<f32>::new(2, 3 + world.rank());
    let before = layer.weight.to_vec();
    for error in [world.broadcast(&mut layer), world.average_gradients(&layer)] {
        assert!(error.unwrap_err().to_string().contains("\"weight\" as float32"));
    }
    assert_eq!(layer.weight.to_vec(), before);
    let error = world
        .broadcast(&mut vec![layer; 1 + world.rank()].iter().map(|layer| layer.weight.detach()).collect::<Vec<_>>());
    assert!(error.unwrap_err().to_string().contains("different numbers of tensors"));
    assert!(World::init().is_err());
}

fn launch(scenario: &str) -> Output {
    // Containers are often root, with one core and no network: the ranks talk through shared memory.
    let settings = [
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("OMPI_MCA_mpi_yield_when_idle", "1"),
        ("OMPI_MCA_btl", "self,vader"),
        ("OMPI_MCA_btl_vader_single_copy_mechanism", "none"),
        ("MPIEXEC_TIMEOUT", "120"),
        ("MPI_TEST_SCENARIO", scenario),
    ];
    let test = std::env::current_exe().expect("the test has a path");
    Command::new("mpirun")
        .args(["-n", "2", "--bind-to", "none"])
        .arg(test)
        .envs(settings)
        .output()
        .expect("mpirun is installed")
}

fn main() -> Result<()> {
    let Ok(scenario) = std::env::var("MPI_TEST_SCENARIO") else {
        let trained = launch("train");
        let passed = String::from_utf8_lossy(&trained.stdout).matches("passed").count();
        assert!(trained.status.success() && passed == 2, "{}", String::from_utf8_lossy(&trained.stderr));
        assert_eq!(launch("panic").status.code(), Some(101), "a panic on one rank ends the others");
        let left = launch("leave");
        assert!(
            String::from_utf8_lossy(&left.stderr).contains("another rank has ended"),
            "an early return fails the others"
        );
        println!("two ranks match one process with twice the batch");
        return Ok(());
    };
    let world = World::init()?;
    assert_eq!(world.size(), 2);
    if ["TENSOR_CORE_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS"]
        .iter()
        .all(|name| std::env::var_os(name).is_none())
    {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        assert_eq!(tensor_core::cpu::num_threads(), (cores / 2).max(1), "each rank has its share of the cores");
    }
    if scenario == "leave" {
        return if world.rank() == 1 { Ok(()) } else { world.broadcast(&mut Tensor::<f32>::ones([1])) };
    }
    assert!(scenario == "train" || world.rank() == 0, "rank 1 gives up");
    world.barrier();
    device::chosen().scope(|| {
        two_ranks_match_twice_the_batch(&world)?;
        different_modules_are_refused_on_every_rank(&world);
        every_dtype_is_averaged_and_a_missing_gradient_is_zero(&world)
    })?;
    println!("rank {} passed", world.rank());
    Ok(())
}
