//! The wide benchmark: `wide [--device NAME] [--counts] [prefixes]` prints `name<TAB>microseconds`.
//!
//! `../wide.py` runs it beside PyTorch. `--counts` prints a table of launches, waits and bytes, also in a dry run.
//! `WIDE_SECONDS` sets the time for a case. `WIDE_CHECK=1` prints a digest of the results in place of the time.
//! A `_fwdbwd` case runs backward too.

mod everyday;
mod harness;
mod layers;
mod models;
mod tensors;
mod training;

use {everyday::*, layers::*, models::*, tensors::*, training::*};

fn main() {
    let bench = harness::Bench::from_arguments().unwrap_or_else(|error| {
        eprintln!("error: {error}");
        std::process::exit(2)
    });
    let families = [
        matmul,
        linear,
        conv,
        pool,
        norm,
        softmax,
        attention,
        reduce,
        elementwise,
        index,
        sort,
        random,
        optimizers,
        rnn,
        files,
        picks,
        convolutions,
        layouts,
        statistics,
        special,
        losses,
        linalg,
        fft,
        products,
        warps,
        sequences,
        distributions,
        models,
    ];
    bench.print_heading();
    for family in families {
        family(&bench);
    }
}
