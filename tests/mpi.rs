//! Two ranks against one process with twice the batch. The test starts itself with `mpirun`, and runs on
//! `TEST_DEVICE` or else on the CPU. On CUDA it needs two cards, or the stand-in.

#[path = "support/device.rs"]
mod device;

use std::process::{Command, Output};
use std::sync::mpsc::channel;
use tensor_core::{Result, assert_close, autograd, distributed::World, nn, optim, prelude::*};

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

#[track_caller]
fn assert_same(found: &TensorMap, expected: &TensorMap, tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    for (key, expected) in expected {
        assert_close!(found[key].cast::<f64>().cpu(), expected.cast::<f64>().cpu(), rtol = 0.0, atol = tolerance);
    }
}

/// Two passes make each gradient, and the state moves from one process to two and back.
fn a_sharded_optimizer_matches_one_process(world: &World, is_linked: bool) -> Result<()> {
    let (mut shared, mut alone) = (Net::new(0), Net::new(0));
    let (mut sharded, mut optimizer) = (world.shard(optim::AdamW::new(0.01)), optim::AdamW::new(0.01));
    for step in 0..6 {
        let batch = Tensor::<i64>::randint(0, 5, [16, 2]);
        let own = |pass: usize| shared.loss(&batch.narrow(0, 8 * world.rank() + 4 * pass, 4)) / 2;
        alone.zero_grad();
        alone.loss(&batch).backward();
        optimizer.step(&mut alone);
        shared.zero_grad();
        own(0).backward();
        let loss = own(1);
        // The batch has been checked, so nothing but a tensor's way through the host would download.
        loss.item();
        let (device, downloads) = (loss.device(), loss.device().stats().downloads);
        world.backward(&loss, &shared)?;
        sharded.step(&mut shared);
        assert!(!is_linked || device.stats().downloads == downloads);
        assert_same(&shared.state_dict(), &alone.state_dict(), 1e-12);
        assert_same(&sharded.state_dict(), &optimizer.state_dict(), 1e-12);
        // Of the three parameters, rank 0 has the largest.
        let held = sharded.local().state_dict().keys().filter(|key| key.ends_with(".exp_avg")).count();
        assert_eq!(held, 1 + world.rank());
        if step == 2 {
            let (of_one, of_two) = (optimizer.state_dict(), sharded.state_dict());
            (sharded, optimizer) = (world.shard(optim::AdamW::new(0.5)), optim::AdamW::new(0.5));
            sharded.load_state_dict(&of_one)?;
            optimizer.load_state_dict(&of_two)?;
        }
    }
    assert!(shared.unused.grad().is_none());
    Ok(())
}

/// Each step is below the precision of a bf16, so only the owners' master copies keep it.
fn sharded_halves_keep_their_master_copies(world: &World) -> Result<()> {
    let mut halves = [(); 2].map(|()| Tensor::<bf16>::ones([2]).with_grad()).to_vec();
    let mut sharded = world.shard(optim::Sgd::new(1.0 / 1024.0));
    for _ in 0..8 {
        halves.zero_grad();
        world.backward(&((&halves[0] + &halves[1]).sum(..) * (2 * world.rank()) as f64), &halves)?;
        sharded.step(&mut halves);
    }
    let masters = sharded.master_weights(&halves);
    for (half, key) in halves.iter().zip(["0", "1"]) {
        assert_eq!([half.float().to_vec(), masters[key].cast::<f32>().to_vec()], [[1.0 - 1.0 / 128.0; 2]; 2]);
    }
    Ok(())
}

/// The stand-in keeps a file for each collective that has started, and that no kernel waits for yet.
fn buckets_leave_while_the_backward_pass_runs(world: &World) -> Result<()> {
    let layers = [(); 3].map(|()| nn::Linear::<f32>::new(8, 8)).to_vec();
    let (first, (sender, in_flight)) = (layers[0].forward(&Tensor::ones([8])), channel());
    let own = format!(".{0}.{0}", world.rank());
    first.register_hook(move |_| {
        let files = std::fs::read_dir(std::env::var("STAND_IN_NCCL").unwrap()).unwrap().flatten();
        sender.send(files.filter(|file| file.file_name().to_string_lossy().ends_with(&own)).count()).unwrap();
        None
    });
    let last = autograd::checkpoint_with(&layers[2], layers[1].forward(&first), |layer, x| layer.forward(x));
    world.backward(&last.sum(..), &layers)?;
    assert_eq!(in_flight.recv().unwrap(), 4, "the weights and biases of the later layers have left");
    Ok(())
}

fn a_failure_on_one_rank_is_an_error_on_all(world: &World) {
    let x = Tensor::<f32>::ones([2]).with_grad();
    let loss = x.exp().sum(..);
    if world.rank() == 1 {
        loss.backward();
    }
    let error = world.backward(&loss, &x).unwrap_err().to_string();
    assert!(error.contains(["failed on rank 1", "freed its saved tensors"][world.rank()]), "{error}");
    x.zero_grad();
    x.set_grad((world.rank() == 0).then_some(&x.ones_like()));
    let error = world.shard(optim::Sgd::new(0.1)).try_step(&mut x.clone()).unwrap_err();
    assert!(error.to_string().contains("averaged first"));
}

fn launch(scenario: &str) -> Output {
    let folder = std::env::temp_dir().join(format!("tensor-core-nccl-{}", std::process::id()));
    std::fs::create_dir_all(&folder).expect("the folder can be made");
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
    let output = Command::new("mpirun")
        .args(["-n", "2", "--bind-to", "none"])
        .arg(test)
        .envs(settings)
        .env("STAND_IN_NCCL", &folder)
        .envs((scenario == "no join").then_some(("STAND_IN_NO_JOIN", "1")))
        .output();
    _ = std::fs::remove_dir_all(folder);
    output.expect("mpirun is installed")
}

fn main() -> Result<()> {
    let is_stand_in = std::env::var_os("STAND_IN").is_some();
    let Ok(scenario) = std::env::var("MPI_TEST_SCENARIO") else {
        // Where NCCL can't be had, the host is the way.
        for scenario in &["train", "one card", "no join"][..if is_stand_in { 3 } else { 1 }] {
            let trained = launch(scenario);
            let passed = String::from_utf8_lossy(&trained.stdout).matches("passed").count();
            assert!(
                trained.status.success() && passed == 2,
                "{scenario}: {}",
                String::from_utf8_lossy(&trained.stderr)
            );
        }
        assert_eq!(launch("die").status.code(), Some(128 + 6), "a rank that dies amid a backward pass ends the others");
        assert_eq!(launch("panic").status.code(), Some(101), "a panic on one rank ends the others");
        let left = launch("leave");
        assert!(
            String::from_utf8_lossy(&left.stderr).contains("another rank has ended"),
            "an early return fails the others"
        );
        println!("two ranks match one process with twice the batch");
        return Ok(());
    };
    let world = World::init()?.bucket_bytes(200);
    assert_eq!((world.size(), world.local_rank()), (2, world.rank()));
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
    assert!(scenario != "panic" || world.rank() == 0, "rank 1 gives up");
    world.barrier();
    let device = match device::chosen() {
        Device::Cuda(_) if scenario != "one card" => Device::Cuda(world.local_rank()),
        device => device,
    };
    let is_linked = matches!(device, Device::Cuda(_)) && scenario == "train";
    device.scope(|| {
        if scenario == "die" {
            let (x, rank) = (Tensor::<f32>::ones([2]).with_grad(), world.rank());
            x.register_hook(move |_| if rank == 1 { std::process::abort() } else { None });
            return world.backward(&x.sum(..), &x);
        }
        every_dtype_is_averaged_and_a_missing_gradient_is_zero(&world)?;
        if scenario != "train" {
            return Ok(());
        }
        two_ranks_match_twice_the_batch(&world)?;
        different_modules_are_refused_on_every_rank(&world);
        a_failure_on_one_rank_is_an_error_on_all(&world);
        a_sharded_optimizer_matches_one_process(&world, is_linked)?;
        sharded_halves_keep_their_master_copies(&world)?;
        if is_stand_in { buckets_leave_while_the_backward_pass_runs(&world) } else { Ok(()) }
    })?;
    println!("rank {} passed", world.rank());
    Ok(())
}
