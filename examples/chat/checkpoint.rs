//! The two forms that a model is published in: Hugging Face's folder of files, and one GGUF file.

use crate::pretrained::Config;
use crate::text::Text;
use crate::{Result, hub};
use serde_json::{Value, json};
use std::f64::consts::TAU;
use std::path::{Path, PathBuf};
use tensor_core::{DType, io::Reader, nn};

pub struct Checkpoint {
    path: PathBuf,
    reader: Reader,
    /// Of a folder: what the user called it, and its `config.json`.
    folder: Option<(String, Config)>,
    pub settings: Settings,
}

pub struct Settings {
    pub vocabulary: usize,
    pub context: usize,
    pub layers: usize,
    pub width: usize,
    pub hidden: usize,
    pub heads: usize,
    pub key_heads: usize,
    /// Of each head.
    pub depth: usize,
    pub eps: f64,
    /// Whether the output layer is the table of words.
    pub tied: bool,
    pub rotary: nn::RotaryEmbedding,
}

/// What Hugging Face and GGUF call a layer.
#[derive(Clone, Copy)]
pub enum Name {
    Whole(&'static str, &'static str),
    InLayer(usize, &'static str, &'static str),
}

impl Checkpoint {
    /// `model` is a GGUF file, a folder, or the name of either on Hugging Face.
    pub fn open(model: &str) -> Result<Checkpoint> {
        if Path::new(model).is_file() {
            return Checkpoint::of_gguf(model.into());
        }
        match model.splitn(3, '/').collect::<Vec<_>>()[..] {
            _ if Path::new(model).is_dir() || !model.to_lowercase().ends_with(".gguf") => Checkpoint::of_folder(model),
            [owner, name, file] if is_plain(file) && !Path::new(owner).exists() && !owner.is_empty() => {
                let parts = parts(file);
                let parts: Vec<_> = parts.iter().map(String::as_str).collect();
                Checkpoint::of_gguf(hub::folder_with(&format!("{owner}/{name}"), &parts)?.join(file))
            }
            _ => Err(format!("there is no file {model}; one on Hugging Face is named owner/model/file.gguf").into()),
        }
    }

    fn of_folder(model: &str) -> Result<Checkpoint> {
        let config = Config::read(&config_path(model)?)?;
        check_family(&config, "model_type")?;
        config.require("hidden_act", "silu")?;
        config.require("use_sliding_window", false)?;
        config.require("quantization_config", Value::Null)?;
        let (width, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
        let depth = even(config.optional("head_dim").unwrap_or(width / heads))?;
        // Within its window, a model that has one is like the others.
        let window = config.optional("sliding_window").filter(|_| config.json["model_type"] == "mistral");
        let settings = Settings {
            vocabulary: config.size("vocab_size")?,
            context: config.size("max_position_embeddings")?.min(window.unwrap_or(usize::MAX)),
            layers: config.size("num_hidden_layers")?,
            hidden: config.size("intermediate_size")?,
            key_heads: key_heads(&config, "num_key_value_heads", heads)?,
            eps: config.positive("rms_norm_eps")?,
            tied: config.json["tie_word_embeddings"] == true,
            rotary: nn::RotaryEmbedding::from_frequencies(scaled_frequencies(&config, depth)?),
            width,
            heads,
            depth,
        };
        let path = weights(model)?;
        if is_outdated(model, &config)? {
            return Checkpoint::of_folder(model);
        }
        Ok(Checkpoint { reader: Reader::open(&path)?, path, folder: Some((model.into(), config)), settings })
    }

    fn of_gguf(path: PathBuf) -> Result<Checkpoint> {
        let reader = Reader::open(&path)?;
        let Some(family) = reader.metadata().get("general.architecture") else {
            return Err(format!("{} is not a GGUF model; for safetensors, name their folder", path.display()).into());
        };
        let setting = |(key, text): (&String, &String)| {
            let key = key.strip_prefix(&format!("{family}.")).unwrap_or(key).to_owned();
            (key, text.parse().ok().filter(Value::is_number).unwrap_or_else(|| json!(text)))
        };
        let settings = reader.metadata().iter().filter(|(key, _)| !key.starts_with("tokenizer."));
        let config = Config::new(&path, settings.map(setting).collect());
        check_family(&config, "general.architecture")?;
        let (width, heads) = (config.size("embedding_length")?, config.size("attention.head_count")?);
        let depth = even(config.optional("attention.key_length").unwrap_or(width / heads))?;
        config.require("rope.dimension_count", depth)?;

        config.require("rope.scaling.attn_factor", 1.0)?;
        let mut divisors = vec![linear_factor(&config)?; depth / 2];
        if reader.entry("rope_freqs.weight").is_some() {
            let each = checked(&reader, &path, "rope_freqs.weight", &[depth / 2])?.read("rope_freqs.weight")?;
            divisors.iter_mut().zip(each.cast::<f64>().to_vec()).for_each(|(divisor, own)| *divisor *= own);
        }
        let frequencies = frequencies(&config.json["rope.freq_base"], depth)?.zip(divisors).map(|(own, by)| own / by);
        let words = reader.entry("token_embd.weight").and_then(|words| words.shape().first());
        let settings = Settings {
            vocabulary: words.copied().unwrap_or(0),
            context: config.size("context_length")?,
            layers: config.size("block_count")?,
            hidden: config.size("feed_forward_length")?,
            key_heads: key_heads(&config, "attention.head_count_kv", heads)?,
            eps: config.positive("attention.layer_norm_rms_epsilon")?,
            tied: reader.entry("output.weight").is_none(),
            rotary: nn::RotaryEmbedding::from_frequencies(frequencies).interleaved(family != "qwen2"),
            width,
            heads,
            depth,
        };
        Ok(Checkpoint { path, reader, folder: None, settings })
    }

    pub fn text(&mut self) -> Result<Text> {
        let text = match &self.folder {
            Some((model, config)) => {
                let text = Text::of_folder(model, config)?;
                if is_outdated(model, config)? {
                    *self = Checkpoint::of_folder(model)?;
                    return self.text();
                }
                text
            }
            None => {
                Text::of_gguf(self.reader.metadata()).map_err(|error| format!("{}: {error}", self.path.display()))?
            }
        };
        let added = text.tokenizer.get_added_tokens_decoder().into_keys().chain(text.start).map(|id| id as usize + 1);
        if added.fold(text.tokenizer.get_vocab_size(false), usize::max) > self.settings.vocabulary {
            return Err(format!("{}: the tokenizer has more tokens than the model", self.path.display()).into());
        }
        Ok(text)
    }

    /// The dtype that a GGUF file keeps its matrices in, and else f32.
    pub fn dtype(&self) -> DType {
        let matrix = self.reader.entry("blk.0.attn_q.weight").and_then(|matrix| matrix.dtype());
        matrix.unwrap_or(DType::Float32)
    }

    pub fn key(&self, name: Name, part: &str) -> String {
        match (name, self.folder.is_none()) {
            (Name::Whole(name, _), false) | (Name::Whole(_, name), true) => format!("{name}.{part}"),
            (Name::InLayer(layer, name, _), false) => format!("model.layers.{layer}.{name}.{part}"),
            (Name::InLayer(layer, _, name), true) => format!("blk.{layer}.{name}.{part}"),
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.reader.entry(key).is_some()
    }

    /// The reader, unless the tensor has another shape than the settings ask for.
    pub fn reader_of(&self, key: &str, shape: &[usize]) -> Result<&Reader> {
        checked(&self.reader, &self.path, key, shape)
    }
}

fn checked<'a>(reader: &'a Reader, path: &Path, key: &str, shape: &[usize]) -> Result<&'a Reader> {
    match reader.entry(key).map(|entry| entry.shape()) {
        Some(found) if found != shape => {
            Err(format!("{}: {key:?} has shape {found:?}, but the settings ask for {shape:?}", path.display()).into())
        }
        _ => Ok(reader),
    }
}

fn check_family(config: &Config, key: &str) -> Result<()> {
    if matches!(config.json[key].as_str(), Some("llama" | "mistral" | "qwen2")) {
        return Ok(());
    }
    Err(config.wrong(key, "llama, mistral or qwen2"))
}

fn is_plain(file: &str) -> bool {
    Path::new(file).file_name().is_some_and(|name| name == file)
}

fn config_path(model: &str) -> Result<PathBuf> {
    Ok(hub::folder_with(model, &["config.json"])?.join("config.json"))
}

/// Whether a file that was missing has moved the cache on to a later commit, which all files must be of.
fn is_outdated(model: &str, config: &Config) -> Result<bool> {
    Ok(config_path(model)? != config.path)
}

/// The files of a GGUF model: this one, or all those that are named like `model-00001-of-00003.gguf`.
fn parts(file: &str) -> Vec<String> {
    let split = || {
        let (start, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-").filter(|(_, count)| count.len() == 5)?;
        let stem = start.rsplit_once('-')?.0;
        let all: Vec<_> =
            (1..=count.parse().ok()?).map(|part: u32| format!("{stem}-{part:05}-of-{count}.gguf")).collect();
        all.iter().any(|part| part == file).then_some(all)
    };
    split().unwrap_or_else(|| vec![file.into()])
}

/// What a GGUF model divides its positions by. As in llama.cpp, a scaling that has no type is linear, and 0 is none.
fn linear_factor(config: &Config) -> Result<f64> {
    if config.json["rope.scaling.type"] == "none" {
        return Ok(1.0);
    }
    config.require("rope.scaling.type", "linear")?;
    match ["rope.scaling.factor", "rope.scale_linear"].into_iter().find(|&key| !config.json[key].is_null()) {
        Some(key) if config.json[key].as_f64() != Some(0.0) => config.positive(key),
        _ => Ok(1.0),
    }
}

/// The safetensors file, or the index of its shards.
fn weights(model: &str) -> Result<PathBuf> {
    const INDEX: &str = "model.safetensors.index.json";
    let error = match hub::folder_with(model, &["model.safetensors"]) {
        Ok(folder) => return Ok(folder.join("model.safetensors")),
        Err(error) => error,
    };
    let index = Config::read(&hub::folder_with(model, &[INDEX]).or(Err(error))?.join(INDEX))?;
    let shards = index.json["weight_map"].as_object().into_iter().flat_map(|map| map.values());
    let files = shards.filter_map(Value::as_str).filter(|file| is_plain(file)).chain([INDEX]);
    Ok(hub::folder_with(model, &files.collect::<Vec<_>>())?.join(INDEX))
}

fn key_heads(config: &Config, key: &str, heads: usize) -> Result<usize> {
    if config.json[key].is_null() { Ok(heads) } else { config.heads(key, heads) }
}

fn even(depth: usize) -> Result<usize> {
    if depth.is_multiple_of(2) && (2..1 << 16).contains(&depth) {
        Ok(depth)
    } else {
        Err(format!("a head has {depth} features, which is no small number of pairs").into())
    }
}

fn frequencies(base: &Value, depth: usize) -> Result<impl Iterator<Item = f64> + use<>> {
    let base = if base.is_null() { Some(10_000.0) } else { base.as_f64().filter(|&base| base > 0.0) };
    let base = base.ok_or("the base of the rotary embedding is not a number above 0")?;
    Ok((0..depth / 2).map(move |pair| base.powf(-2.0 * pair as f64 / depth as f64)))
}

/// Llama 3 slows the pairs that turn less than a few times within the context that it was first trained on.
fn scaled_frequencies(config: &Config, depth: usize) -> Result<Vec<f64>> {
    let first = |values: [&Value; 2]| values.into_iter().find(|value| !value.is_null()).cloned().unwrap_or_default();
    let rope = first([&config.json["rope_scaling"], &config.json["rope_parameters"]]);
    let plain = frequencies(&first([&rope["rope_theta"], &config.json["rope_theta"]]), depth)?;
    let number = |key: &str| rope[key].as_f64().ok_or(format!("the rotary embedding's settings lack {key:?}"));
    Ok(match first([&rope["rope_type"], &rope["type"]]).as_str() {
        None | Some("default") => plain.collect(),
        Some("linear") => number("factor").map(|factor| plain.map(|own| own / factor).collect())?,
        Some("llama3") => {
            let (factor, context) = (number("factor")?, number("original_max_position_embeddings")?);
            let (few, many) = (number("low_freq_factor")?, number("high_freq_factor")?);
            let kept = |own: f64| ((context * own / TAU - few) / (many - few)).clamp(0.0, 1.0);
            plain.map(|own| own * (kept(own) + (1.0 - kept(own)) / factor)).collect()
        }
        Some(other) => return Err(format!("this example lacks the {other:?} scaling of rotary embeddings").into()),
    })
}
