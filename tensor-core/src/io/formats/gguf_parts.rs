//! A GGUF model in several files, named as llama.cpp names them: `model-00001-of-00003.gguf`.

use super::format::{Detected, detect};
use super::{gguf, shards};
use crate::io::contents::Contents;
use crate::io::fault::{Outcome, refuse};
use crate::io::limits::MAX_OPEN_SHARDS;
use crate::io::source::Source;
use std::path::Path;
use std::sync::Arc;

/// Lists a GGUF file or, if it is a part, its whole model.
pub(super) fn open(source: &Arc<Source>, path: &Path) -> Outcome<Contents> {
    let own = gguf::open(source)?;
    let Some(count @ 2..) = number(&own, "split.count") else { return Ok(own) };
    let ending = |part: usize| format!("-{:05}-of-{count:05}.gguf", part.saturating_add(1));
    let (own_ending, name) = (ending(number(&own, "split.no").unwrap_or(0)), path.file_name().unwrap_or_default());
    let Some(stem) = name.to_str().and_then(|name| name.strip_suffix(&own_ending)) else {
        refuse!(
            "it is one of {count} parts of a model, and the others are found only if its name ends in {own_ending}"
        );
    };
    let (mut whole, total) = (Contents::default(), number(&own, "split.tensors.count"));
    for part in 0..count {
        let name = stem.to_owned() + &ending(part);
        let add = |contents: Contents| {
            let numbers = ["split.no", "split.count", "split.tensors.count"].map(|key| number(&contents, key));
            if numbers != [Some(part), Some(count), total] {
                refuse!("it is not part {} of this model", part + 1);
            }
            whole.extend(contents)
        };
        let opened = shards::open_shard(&path.with_file_name(&name), open_part, count <= MAX_OPEN_SHARDS);
        opened.and_then(add).map_err(|fault| fault.within("part", &name))?;
    }
    match total {
        Some(total) if total != whole.tensors.len() => {
            refuse!("its parts hold {} tensors, and the model has {total}", whole.tensors.len())
        }
        _ => Ok(whole),
    }
}

/// Lists a GGUF file that has no folder, and so must be a whole model.
pub(super) fn open_alone(source: &Arc<Source>) -> Outcome<Contents> {
    let own = gguf::open(source)?;
    match number(&own, "split.count") {
        Some(count @ 2..) => {
            refuse!("it is one of {count} parts of a model; join them with `llama-gguf-split --merge`")
        }
        _ => Ok(own),
    }
}

fn open_part(source: &Arc<Source>, _: &Path) -> Outcome<Contents> {
    if let Detected::Gguf = detect(source)? { gguf::open(source) } else { refuse!("it is not a GGUF file") }
}

fn number(contents: &Contents, key: &str) -> Option<usize> {
    contents.metadata.get(key)?.parse().ok()
}
