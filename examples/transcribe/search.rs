//! Greedy decoding, by the rules in a model's `generation_config.json`.

use crate::Result;
use crate::pretrained::Config;
use crate::whisper::{Heard, Whisper};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::Path;
use tensor_core::prelude::*;

pub struct Search {
    start: u32,
    /// The tokens of the languages that it may be: none for a model that knows only English.
    languages: Vec<u32>,
    /// What follows the language in the prompt.
    task: Vec<u32>,
    end: u32,
    /// Tokens that are never written, such as the symbols of music.
    banned: Tensor<u32>,
    banned_first: Tensor<u32>,
}

impl Search {
    pub fn new(folder: &Path, vocabulary: usize, language: Option<&str>) -> Result<Search> {
        let path = folder.join("generation_config.json");
        let json = Config::read(&path)?.json;
        let token = |value: &Value| match value.as_u64() {
            Some(token) if token < vocabulary as u64 => Ok(token as u32),
            _ => Err(format!("{}: one of Whisper's tokens is {value}, which the model does not have", path.display())),
        };
        let list = |key: &str| -> Result<Tensor<u32>> {
            let tokens = json[key].as_array().into_iter().flatten().map(token);
            Ok(Tensor::new(tokens.collect::<std::result::Result<Vec<_>, _>>()?))
        };
        let mut known = BTreeMap::new();
        for (name, value) in json["lang_to_id"].as_object().into_iter().flatten() {
            known.insert(name.trim_matches(['<', '|', '>']), token(value)?);
        }
        let languages = match language.map(|name| (name, known.get(name))) {
            Some((_, Some(&token))) => vec![token],
            Some((name, None)) if name != "en" || !known.is_empty() => {
                let names = if known.is_empty() { vec!["en"] } else { known.into_keys().collect() };
                return Err(format!("{name:?} is none of the model's languages: {}", names.join(", ")).into());
            }
            _ => known.into_values().collect(),
        };
        let mut task = if languages.is_empty() { Vec::new() } else { vec![token(&json["task_to_id"]["transcribe"])?] };
        task.push(token(&json["no_timestamps_token_id"])?);
        Ok(Search {
            start: token(&json["decoder_start_token_id"])?,
            languages,
            task,
            end: token(&json["eos_token_id"])?,
            banned: list("suppress_tokens")?,
            banned_first: list("begin_suppress_tokens")?,
        })
    }

    /// The tokens of what is said in one window. The first window settles the language.
    pub fn run<T: Float>(&mut self, model: &Whisper<T>, heard: &Heard<T>) -> Vec<u32> {
        if self.languages.len() > 1 {
            let logits = model.next_logits(&[self.start], heard, &mut model.cache());
            self.languages = vec![self.languages[logits.index(Tensor::new(&self.languages)).argmax(0).item() as usize]];
        }
        let (mut cache, mut said) = (model.cache(), Vec::new());
        let mut input = [&[self.start], &self.languages[..], &self.task].concat();
        while cache[0].len() + input.len() < model.most_tokens() {
            let mut logits = model.next_logits(&input, heard, &mut cache);
            logits.index_put(&self.banned, f64::NEG_INFINITY);
            if said.is_empty() {
                logits.index_put(&self.banned_first, f64::NEG_INFINITY);
            }
            input = vec![logits.argmax(0).item() as u32];
            if input == [self.end] {
                break;
            }
            said.extend(&input);
        }
        said
    }
}
