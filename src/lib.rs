//! Runs the Rust examples in the README and the manual as doc tests.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    accuracy: "docs/accuracy.md",
    autograd: "docs/autograd.md",
    browser: "docs/browser.md",
    defining_ops: "docs/defining-ops.md",
    onnx: "docs/onnx.md",
    deployment: "docs/deployment.md",
    devices: "docs/devices.md",
    profiling: "docs/profiling.md",
    dtypes: "docs/dtypes.md",
    files: "docs/files.md",
    quantized: "docs/quantized.md",
    from_pytorch: "docs/from-pytorch.md",
    indexing: "docs/indexing.md",
    linalg: "docs/linalg.md",
    layers: "docs/layers.md",
    mixed_precision: "docs/mixed-precision.md",
    optimizers: "docs/optimizers.md",
    training: "docs/training.md",
}
