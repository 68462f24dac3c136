//! What the page calls. One instance trains in a worker and saves a program, and another loads that and classifies.

mod drawing;
mod mailbox;
mod model;

use mailbox::answer;
use std::cell::RefCell;
use tensor_core::jit::Program;
use tensor_core::prelude::*;

#[link(wasm_import_module = "page")]
unsafe extern "C" {
    /// Says how far the training has come, and how many of the held-out digits it gets right. Both are from 0 to 1.
    safe fn report(progress: f32, accuracy: f32);
}

thread_local! {
    static PROGRAM: RefCell<Option<Program>> = const { RefCell::new(None) };
}

/// From the bytes of `digits.safetensors` to those of an ONNX file.
#[unsafe(no_mangle)]
extern "C" fn train(seed: u32) -> bool {
    manual_seed(seed.into());
    answer(
        |file| Ok(model::train(&tensor_core::io::from_bytes(&file)?, |done, right| report(done, right))?.to_bytes()?),
    )
}

/// Takes the bytes that `train` gave.
#[unsafe(no_mangle)]
extern "C" fn load() -> bool {
    answer(|file| {
        PROGRAM.set(Some(Program::from_bytes(&file)?));
        Ok(Vec::new())
    })
}

/// From a square canvas's RGBA pixels to f32s: the probability of each digit, and then the 8 by 8 pixels that the model
/// saw. A blank canvas gives none.
#[unsafe(no_mangle)]
extern "C" fn classify(side: usize) -> bool {
    answer(|pixels| {
        let ink = Tensor::try_from_vec(pixels, [side, side, 4])?.slice((.., .., 3));
        let Some(image) = drawing::shrink(&ink) else { return Ok(Vec::new()) };
        let program = PROGRAM.with_borrow(Clone::clone).ok_or("no model is loaded")?;
        let probabilities = program.run(&[image.unsqueeze(0).into()])?[0].downcast::<f32>()?;
        Ok(probabilities.iter().chain(image.iter()).flat_map(f32::to_le_bytes).collect())
    })
}
