//! Reads the `config.json` and `model.safetensors` of a Hugging Face model.

use crate::Result;
use serde_json::Value;
use std::path::{Path, PathBuf};
use tensor_core::{io, nn, prelude::*};

/// A JSON file of settings. An error names the file and the key.
pub struct Config {
    pub path: PathBuf,
    pub json: Value,
}

impl Config {
    pub fn new(path: &Path, json: Value) -> Config {
        Config { path: path.to_owned(), json }
    }

    pub fn read(path: &Path) -> Result<Config> {
        let bytes = std::fs::read(path).map_err(|error| format!("can't read {}: {error}", path.display()))?;
        let json = serde_json::from_slice(&bytes).map_err(|error| format!("{}: {error}", path.display()))?;
        Ok(Config::new(path, json))
    }

    /// A whole number, if the key has one.
    pub fn optional(&self, key: &str) -> Option<usize> {
        self.json[key].as_u64().and_then(|number| number.try_into().ok())
    }

    /// The id of a token, a list of them, or none.
    #[allow(dead_code, reason = "only some examples have such lists")]
    pub fn ids(&self, key: &str) -> Result<Vec<u32>> {
        let listed = match &self.json[key] {
            Value::Null => &[],
            Value::Array(ids) => &ids[..],
            id => std::slice::from_ref(id),
        };
        let ids = listed.iter().map(|id| id.as_u64()?.try_into().ok());
        ids.collect::<Option<_>>().ok_or_else(|| self.wrong(key, "the id of a token, or a list of them"))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        let size = self.optional(key).filter(|size| (1..1 << 24).contains(size));
        size.ok_or_else(|| self.wrong(key, "a whole number from 1 to 16 million"))
    }

    /// A number of attention heads, which share `width` evenly.
    pub fn heads(&self, key: &str, width: usize) -> Result<usize> {
        let heads = self.optional(key).filter(|&heads| width.is_multiple_of(heads));
        heads.ok_or_else(|| self.wrong(key, &format!("a divisor of the width, {width}")))
    }

    pub fn positive(&self, key: &str) -> Result<f64> {
        self.json[key].as_f64().filter(|&number| number > 0.0).ok_or_else(|| self.wrong(key, "a number above 0"))
    }

    /// Refuses a variant of the architecture that the example does not compute. A missing key is the usual one.
    pub fn require(&self, key: &str, expected: impl Into<Value>) -> Result<()> {
        let expected = expected.into();
        match self.json.get(key) {
            Some(value) if *value != expected => Err(self.wrong(key, &expected.to_string())),
            _ => Ok(()),
        }
    }

    pub fn wrong(&self, key: &str, wanted: &str) -> Box<dyn std::error::Error + Send + Sync> {
        let found = self.json.get(key).map_or("missing".to_owned(), Value::to_string);
        format!("{}: {key:?} is {found}, but this example needs {wanted}", self.path.display()).into()
    }
}

/// The tensors that `keep` picks, without `prefix` on their names. Each is cast as it is read, so the model is
/// never held whole in a wider dtype than `T`.
pub fn read_weights<T: Float>(path: &Path, prefix: &str, keep: impl Fn(&str) -> bool) -> Result<TensorMap> {
    let reader = io::Reader::open(path)?;
    let mut weights = TensorMap::new();
    for entry in reader.entries() {
        let name = entry.name().strip_prefix(prefix).unwrap_or(entry.name());
        if keep(name) {
            // Checkpoints that were converted from TensorFlow have its names.
            let name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias");
            weights.insert(name, reader.read(entry.name())?.cast::<T>());
        }
    }
    Ok(weights)
}

/// A layer to load a checkpoint into. Unlike `Linear::new`, it draws no random weights.
pub fn blank_linear<T: Float>(inputs: usize, outputs: usize) -> nn::Linear<T> {
    nn::Linear::from_weights(blank([outputs, inputs]), Some(Tensor::zeros([outputs])))
}

/// A table to load a checkpoint into.
pub fn blank_embedding<T: Float>(count: usize, width: usize) -> nn::Embedding<T> {
    nn::Embedding::from_weights(blank([count, width]))
}

fn blank<T: Float>(shape: [usize; 2]) -> Tensor<T> {
    Tensor::zeros([1, 1]).expand(shape)
}
