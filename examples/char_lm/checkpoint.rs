//! Everything that a run needs to go on, in one file, so that a kill never leaves its parts out of step.

use crate::{Result, Run, Settings};
use clap::Parser;
use std::path::Path;
use tensor_core::{Generator, io, prelude::*};

pub fn save<T: Float>(path: &Path, run: &Run<T>) -> Result<()> {
    let mut file = TensorMap::new();
    for (prefix, state) in [("model", run.model.state_dict()), ("optimizer", run.optimizer.state_dict())] {
        file.extend(state.into_iter().map(|(name, tensor)| (format!("{prefix}.{name}"), tensor)));
    }
    file.insert("generator", Generator::current().state());
    file.insert("losses", Tensor::new(run.losses.clone()));
    file.insert("text_checksum", Tensor::new(run.corpus.checksum));
    file.metadata_mut().insert("settings".into(), run.settings.to_flags());
    Ok(io::save(path, &file)?)
}

/// The settings come first, since they name the dtype of the run.
pub fn open(path: &Path) -> Result<(Settings, TensorMap)> {
    let file = io::load(path)?;
    let flags = file.metadata().get("settings").ok_or("it is not a checkpoint of this example")?;
    let settings = Settings::try_parse_from(["char_lm"].into_iter().chain(flags.split(' ')))
        .map_err(|_| format!("its settings are damaged: {flags}"))?;
    Ok((settings, file))
}

pub fn resume<T: Float>(settings: Settings, file: TensorMap, text: &Path) -> Result<Run<T>> {
    let mut run = Run::new(settings, text)?;
    if file.get::<u32>("text_checksum")?.try_item()? != run.corpus.checksum {
        return Err(format!("it was trained on another text than {}", text.display()).into());
    }
    let part = |prefix: &str| -> TensorMap {
        file.iter().filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?, tensor))).collect()
    };
    run.model.load_state_dict(&part("model."))?;
    run.optimizer.load_state_dict(&part("optimizer."))?;
    run.losses = file.get::<f32>("losses")?.into_vec();
    if run.losses.len() != run.optimizer.steps() {
        return Err(format!("it has {} losses for {} steps", run.losses.len(), run.optimizer.steps()).into());
    }
    // Last, because building the model draws random numbers.
    Generator::from_state(&file.get("generator")?)?.make_current();
    Ok(run)
}
