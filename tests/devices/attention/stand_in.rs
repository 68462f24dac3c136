//! What only the stand-in can show: a faulty compiler, an old card, and full sizes in a dry run.

use super::attend;
use super::cases::{implementations, limit, relative_error, way_of};
use crate::score_cases::alibi;
use crate::support::{assert_says, gpu, is_apart, launches};
use tensor_core::nn::{self, Masks};
use tensor_core::prelude::*;

/// An empty folder for kernels, which the processes that a test runs apart share.
struct OwnCache {
    folder: String,
    is_owner: bool,
}

impl OwnCache {
    fn new(name: &str) -> OwnCache {
        match std::env::var("TEST_APART").and(std::env::var("TENSOR_CORE_KERNEL_CACHE")) {
            Ok(folder) => OwnCache { folder, is_owner: false },
            Err(_) => OwnCache {
                folder: format!("{}/{}-{name}", env!("CARGO_TARGET_TMPDIR"), std::process::id()),
                is_owner: true,
            },
        }
    }
}

impl Drop for OwnCache {
    fn drop(&mut self) {
        if self.is_owner {
            _ = std::fs::remove_dir_all(&self.folder);
        }
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_miscompiled_kernel_is_found_out_and_remembered() {
    let cache = OwnCache::new("verdicts");
    let with = |variable| is_apart(&[("TENSOR_CORE_KERNEL_CACHE", &cache.folder), variable]);
    let step = || {
        let x = Tensor::<bf16>::ones([2, 70, 64]).to(gpu()).with_grad();
        tensor_core::profile(|| attend(&x, &x, &x, &Masks::causal()).backward_with(&x.detach())).1
    };
    if with(("STAND_IN_FAULTY_WGMMA", "1")) {
        manual_seed(0);
        let [query, key, value] = [(); 3].map(|()| Tensor::<bf16>::randn([2, 70, 64]));
        let (moved, before) = ([&query, &key, &value].map(|x| x.to(gpu())), gpu().stats());
        let result = attend(&moved[0], &moved[1], &moved[2], &Masks::none());
        let after = gpu().stats();
        assert_eq!(
            (after.launches, after.downloads),
            (before.launches + 1, before.downloads),
            "the check is not counted"
        );
        let wanted = attend::<f64>(&query.cast(), &key.cast(), &value.cast(), &Masks::none());
        assert!(relative_error(&result.cpu().cast(), &wanted) < limit::<bf16>());
        assert_eq!(implementations(&step()), ["flash attention, mma.sync"; 2]);
    }
    // The fault is gone, so only the verdicts on disk can keep these kernels out.
    if with(("STAND_IN_ARCHITECTURE", "90")) {
        assert_eq!(implementations(&step()), ["flash attention, mma.sync"; 2]);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_dry_run_passes_no_verdict() {
    let cache = OwnCache::new("dry-verdicts");
    if is_apart(&[("TENSOR_CORE_KERNEL_CACHE", &cache.folder), ("STAND_IN_DRY", "1")]) {
        assert_eq!(way_of::<bf16>(), "flash attention, wgmma");
        let is_verdict = |file: std::fs::DirEntry| std::fs::read(file.path()).unwrap().starts_with(b"// The verdict");
        assert!(!std::fs::read_dir(&cache.folder).unwrap().flatten().any(is_verdict));
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn wide_dtypes_and_old_cards_take_the_portable_form() {
    if is_apart(&[("STAND_IN_ARCHITECTURE", "75")]) {
        assert_says(way_of::<f16>(), &["blocks of queries"]);
    } else {
        [way_of::<f32>(), way_of::<f64>()].into_iter().for_each(|way| assert_says(way, &["blocks of queries"]));
    }
}

/// Full sizes need a device that executes nothing.
fn in_dry_run(test: impl FnOnce()) {
    if is_apart(&[("STAND_IN_DRY", "1"), ("TENSOR_CORE_KERNEL_CACHE", "")]) {
        gpu().scope(test);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_layer_copies_and_casts_nothing_around_attention() {
    in_dry_run(|| {
        let layer = nn::MultiheadAttention::<bf16>::builder(768, 12).dropout(0.1).build();
        let [x, source] = [(); 2].map(|()| Tensor::<bf16>::zeros([16, 1024, 768]).with_grad());
        let gradient = x.detach();
        let ops = |work: &dyn Fn()| Vec::from_iter(tensor_core::profile(work).1.rows().iter().cloned());
        for row in ops(&|| layer.forward(&x, &x, &x, &Masks::causal()).backward_with(&gradient)) {
            match &*row.op {
                "scaled_dot_product_attention" => assert_eq!(row.launches, 1),
                "scaled_dot_product_attention_backward" => assert_eq!(row.launches, 2),
                op => assert!(op.starts_with("linear"), "{op} has run"),
            }
        }
        // Only the gradients of the projection's weights are joined.
        let joins = ops(&|| layer.forward(&x, &source, &source, &Masks::none()).backward_with(&gradient));
        assert!(
            joins.iter().filter(|row| row.op.starts_with("scaled_dot_product_attention")).all(|row| row.launches < 3)
        );
        assert!(joins.iter().filter(|row| row.op.ends_with("Attention_backward")).all(|row| row.bytes < 8 << 20));
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn memory_grows_with_the_length() {
    in_dry_run(|| {
        let added = |length: usize, bias: &[usize]| {
            let [x, bias] = [&[8, 8, length, 64], bias].map(|shape| Tensor::<bf16>::zeros(shape).with_grad());
            let (masks, before) = (Masks::causal().bias(&bias), gpu().stats().memory);
            gpu().reset_peak_memory();
            nn::scaled_dot_product_attention_with(&x, &x, &x, &masks, 0.1, None).backward_with(&x.detach());
            (gpu().stats().peak_memory - before, 2 * x.numel())
        };
        let (bytes, input) = added(1 << 17, &[8, 1, 1, 1 << 17]);
        assert!(bytes < 7 * input, "{bytes} bytes for inputs of {input}");
        // A bias that all 64 heads share takes a few times its own memory, and not 64 times.
        let (bytes, input) = added(1 << 14, &[1 << 14, 1 << 14]);
        assert!(bytes < 7 * input + (16 << 28), "{bytes} bytes for inputs of {input}");
    });
}

/// `scripts/check_kernels.py` counts the registers of the kernels that this uses.
#[test]
#[ignore = "needs the stand-in driver"]
fn a_pass_is_one_launch_forward_and_two_backward() {
    in_dry_run(|| {
        for shape in [[16, 12, 1024, 64], [2, 32, 4096, 128]] {
            let [query, key, value, gradient] = [(); 4].map(|()| Tensor::<bf16>::zeros(shape).with_grad());
            let before = gpu().stats().launches;
            let result = attend(&query, &key, &value, &Masks::causal());
            assert_eq!(gpu().stats().launches, before + 1);
            result.backward_with(&gradient.detach());
            assert_eq!(gpu().stats().launches, before + 3);
        }
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn windows_documents_and_formulas_add_no_launch_and_no_memory() {
    in_dry_run(|| {
        let (x, keys) = (Tensor::<bf16>::zeros([8, 8, 1 << 14, 64]).with_grad(), Tensor::<i64>::arange(0, 1 << 14, 1));
        let (slopes, pairs) = (Tensor::<f32>::zeros([8, 1, 1]), Tensor::<bool>::zeros([1 << 14, 1 << 14]));
        let change = |score: &Tensor<f32>| (alibi(score, &slopes, &keys.unsqueeze(1), &keys) / 50).tanh() * 50;
        let added = |masks: Masks| {
            let before = gpu().stats().memory;
            gpu().reset_peak_memory();
            let launches = launches(|| attend(&x, &x.detach(), &x.detach(), &masks).backward_with(&x.detach()));
            x.zero_grad();
            (launches, gpu().stats().peak_memory - before)
        };
        let (plain, padding) = (added(Masks::causal()), Tensor::<bool>::zeros([8, 1 << 14]));
        assert_eq!(added(Masks::causal().window(128).documents(&keys).scores(change)), plain);
        assert!(added(Masks::causal().padding(&padding).hide(&pairs)).1 < plain.1 + (1 << 20));
        // A tensor that a formula learns takes the portable form. The weights of all heads would be 64 GiB.
        let rates = slopes.with_grad();
        assert!(added(Masks::causal().scores(|score| score * &rates)).1 < 8 << 30);
    });
}
