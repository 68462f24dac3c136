//! The stopwatch that the product's and the Rust peers' benchmarks share.
use std::{hint::black_box, time::Instant};

/// Prints `name<TAB>microseconds`: the best batch of a quarter of a second.
pub fn time<R>(name: &str, work: impl FnMut() -> R) {
    println!("{name}\t{:.3}", microseconds(0.25, work));
}

/// The time of one call in the best batch, of at least five batches and at least `seconds`.
pub fn microseconds<R>(seconds: f64, mut work: impl FnMut() -> R) -> f64 {
    black_box(work());
    let start = Instant::now();
    black_box(work());
    let calls = (0.005 / start.elapsed().as_secs_f64().max(1e-7)).max(1.0) as usize;
    let (begin, mut best, mut batches) = (Instant::now(), f64::MAX, 0);
    while batches < 5 || begin.elapsed().as_secs_f64() < seconds {
        let start = Instant::now();
        for _ in 0..calls {
            black_box(work());
        }
        best = best.min(start.elapsed().as_secs_f64() / calls as f64);
        batches += 1;
    }
    best * 1e6
}

/// Values spread over [-4, 4), the same in every library.
pub fn data(n: usize) -> Vec<f32> {
    (0..n).map(|i| (i * 7919 % 8000) as f32 / 1000.0 - 4.0).collect()
}

/// One length that fits the cache and one that does not; `BENCH_SIZES=a,b` sets others.
pub fn sizes() -> impl Iterator<Item = (&'static str, usize)> {
    let text = std::env::var("BENCH_SIZES").unwrap_or("65536,4194304".into());
    let lengths: Vec<usize> = text.split(',').map(|n| n.parse().expect("a length")).collect();
    ["cached", "large"].into_iter().zip(lengths)
}
