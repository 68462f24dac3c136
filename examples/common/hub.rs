//! Finds a model's files in a folder, or downloads them from Hugging Face.
//!
//! The `hf-hub` crate would bring an async runtime, and several times this library's build time, for three requests.

use crate::Result;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};
use tokenizers::Tokenizer;
use ureq::tls::{RootCerts, TlsConfig};

const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

/// The dtypes that a model can run in.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Precision {
    #[value(alias = "float16")]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float32")]
    F32,
    #[value(alias = "float64")]
    F64,
}

/// The folder with the model's files: `model` itself, or the place that they are downloaded to once.
pub fn folder(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return match FILES.iter().find(|file| !Path::new(model).join(file).is_file()) {
            Some(file) => Err(format!("the folder {model} has no {file}; it needs {}", FILES.join(", ")).into()),
            None => Ok(model.into()),
        };
    }
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !model.splitn(2, '/').all(is_word) {
        return Err(format!("{model:?} is neither a folder nor a name on Hugging Face, such as owner/model").into());
    }
    let home = || env::home_dir().map(|home| home.join(".cache"));
    let cache = variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(home).ok_or("set XDG_CACHE_HOME to a folder")?;
    let folder = cache.join("tensor-core/models").join(model);
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    for file in FILES.iter().filter(|file| !folder.join(file).is_file()) {
        let url = format!("{}/{model}/resolve/main/{file}", endpoint.trim_end_matches('/'));
        download(&url, &folder, file)
            .map_err(|error| format!("{model} is not a folder, and downloading {url} failed: {error}"))?;
    }
    Ok(folder)
}

/// The model's tokenizer, without the padding and truncation that its file may ask for.
pub fn tokenizer(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let mut tokenizer = Tokenizer::from_file(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(tokenizer)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn download(url: &str, folder: &Path, file: &str) -> Result<()> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the alternative is minutes of C to build")]
    let cryptography = Arc::new(rustls::crypto::ring::default_provider());
    let tls =
        TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(cryptography);
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_per_read(Some(Duration::from_secs(300)));
    let mut request = config.build().new_agent().get(url);
    if let Some(token) = variable("HF_TOKEN") {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    let body = match request.call() {
        Err(ureq::Error::StatusCode(status @ (401 | 403 | 404))) => {
            return Err(format!("status {status}; check the name, and set HF_TOKEN if the model is private").into());
        }
        response => response?.into_body(),
    };
    let size = body.content_length().map_or(String::new(), |bytes| format!(" ({:.1} MB)", bytes as f64 / 1e6));
    eprintln!("downloading {file}{size} to {}", folder.display());

    // Only a whole file gets its real name, so a broken download is tried again by the next run.
    fs::create_dir_all(folder)?;
    let partial = folder.join(format!("{file}.{}.part", std::process::id()));
    let write = || -> io::Result<()> {
        let mut writer = BufWriter::with_capacity(1 << 20, fs::File::create(&partial)?);
        io::copy(&mut body.into_reader(), &mut writer)?;
        writer.into_inner()?.sync_all()?;
        fs::rename(&partial, folder.join(file))
    };
    Ok(write().inspect_err(|_| drop(fs::remove_file(&partial)))?)
}
