//! Finds a model's files in a folder, or downloads them into the cache that Hugging Face's own tools share.
//!
//! `docs/examples.md` says why this is not `hf-hub`.

use crate::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::error::Error;
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt, fs};
use tokenizers::Tokenizer;
use ureq::tls::{RootCerts, TlsConfig};

const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

/// [`folder_with`] the files of a language model.
pub fn folder(model: &str) -> Result<PathBuf> {
    folder_with(model, &FILES)
}

/// The folder with the model's `files`: `model` itself, or the place that they are downloaded to once.
pub fn folder_with(model: &str, files: &[&str]) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return match files.iter().find(|file| !Path::new(model).join(file).is_file()) {
            Some(file) => Err(format!("the folder {model} has no {file}; it needs {}", files.join(", ")).into()),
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
    // Where version 0.1.0 downloaded to.
    if let Some(own) =
        caches().map(|caches| caches.join("tensor-core/models").join(model)).filter(|own| is_whole(own, files))
    {
        return Ok(own);
    }
    let cache = variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(hf_home()?.join("hub")));
    let repository = cache.ok_or("set HF_HOME to a folder")?.join(format!("models--{}", model.replace('/', "--")));
    snapshot(model, &repository, files).map_err(|error| format!("{model} is not a folder, and {error}").into())
}

/// A file that a model may lack, in the `folder` that [`folder_with`] gave. The hub is asked once for each commit.
#[allow(dead_code, reason = "only some examples have such files")]
pub fn optional(model: &str, folder: &Path, file: &str) -> Option<PathBuf> {
    let path = folder.join(file);
    if !path.is_file() && !Path::new(model).is_dir() && !is_set("HF_HUB_OFFLINE") {
        let repository = folder.parent().filter(|parent| parent.ends_with("snapshots"))?.parent()?;
        let revision = folder.file_name()?.to_str()?;
        // Hugging Face's own tools keep the same notes.
        let notes = repository.join(".no_exist").join(revision);
        if !notes.join(file).exists() {
            match download(&url(model, revision, file), folder, file) {
                Err(error) if error.is::<NotFound>() => {
                    _ = fs::create_dir_all(&notes).and_then(|()| fs::write(notes.join(file), ""));
                }
                Err(error) => eprintln!("going on without {file}, which {model} may have: {error}"),
                Ok(()) => {}
            }
        }
    }
    path.is_file().then_some(path)
}

fn caches() -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")))
}

fn hf_home() -> Option<PathBuf> {
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

/// `HF_TOKEN`, or else the one that `hf auth login` has stored.
fn token() -> Option<String> {
    let stored = || {
        let path = variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(hf_home()?.join("token")))?;
        fs::read_to_string(path).ok().filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
    };
    Some(variable("HF_TOKEN").or_else(stored)?.trim().to_owned()).filter(|token| !token.is_empty())
}

fn url(model: &str, revision: &str, file: &str) -> String {
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    format!("{}/{model}/resolve/{revision}/{file}", endpoint.trim_end_matches('/'))
}

fn is_whole(folder: &Path, files: &[&str]) -> bool {
    files.iter().all(|file| folder.join(file).is_file())
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// All files are of one commit: the one that the cache has for the main branch if that has them, and else the latest.
fn snapshot(model: &str, repository: &Path, files: &[&str]) -> Result<PathBuf> {
    let (branch, snapshots) = (repository.join("refs/main"), repository.join("snapshots"));
    let cached = fs::read_to_string(&branch).ok().filter(|commit| is_commit(commit));
    if let Some(folder) = cached.as_ref().map(|commit| snapshots.join(commit)).filter(|folder| is_whole(folder, files))
    {
        return Ok(folder);
    }
    // From a plain mirror.
    if is_whole(&snapshots.join("main"), files) {
        return Ok(snapshots.join("main"));
    }
    if is_set("HF_HUB_OFFLINE") {
        return Err(format!("HF_HUB_OFFLINE is set while {} lacks some of its files", repository.display()).into());
    }
    let failed = |url: String, error| format!("downloading {url} failed: {error}");
    // An error comes with its file.
    let fetch = |revision: &str| -> std::result::Result<_, (&str, Box<dyn Error + Send + Sync>)> {
        let folder = snapshots.join(revision);
        for &file in files.iter().filter(|file| !folder.join(file).is_file()) {
            download(&url(model, revision, file), &folder, file).map_err(|error| (file, error))?;
        }
        Ok(folder)
    };
    let wanted = match cached.as_deref().map(|commit| (commit, fetch(commit))) {
        Some((_, Ok(folder))) => return Ok(folder),
        // It may have been added since.
        Some((_, Err((file, error)))) if error.is::<NotFound>() => file,
        Some((commit, Err((file, error)))) => return Err(failed(url(model, commit, file), error).into()),
        None => files[0],
    };
    // A plain mirror tells no commit, and serves only the branch.
    let commit =
        latest_commit(&url(model, "main", wanted)).map_err(|error| failed(url(model, "main", wanted), error))?;
    let revision = commit.as_deref().unwrap_or("main");
    let folder = fetch(revision).map_err(|(file, error)| failed(url(model, revision, file), error))?;
    if let Some(commit) = commit {
        fs::create_dir_all(repository.join("refs")).and_then(|()| fs::write(&branch, commit))?;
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

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

#[derive(Debug)]
struct NotFound;

impl fmt::Display for NotFound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("status 404; check the name")
    }
}

impl Error for NotFound {}

/// Asks for the bytes from `start` on, or without it for the headers alone.
fn get(url: &str, start: Option<u64>, redirects: u32) -> Result<ureq::http::Response<ureq::Body>> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the alternative is minutes of C to build")]
    let cryptography = Arc::new(rustls::crypto::ring::default_provider());
    let tls =
        TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(cryptography);
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .max_redirects(redirects)
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_per_read(Some(Duration::from_secs(300)));
    let agent = config.build().new_agent();
    let mut request = if start.is_some() { agent.get(url) } else { agent.head(url) };
    if let Some(token) = token() {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    if let Some(start @ 1..) = start {
        request = request.header("Range", format!("bytes={start}-"));
    }
    match request.call() {
        Err(ureq::Error::StatusCode(404)) => Err(NotFound.into()),
        Err(ureq::Error::StatusCode(status @ (401 | 403))) => Err(format!(
            "status {status}; check the name. For a private or gated model, get access, then run `hf auth login` or set \
             HF_TOKEN"
        )
        .into()),
        response => Ok(response?),
    }
}

fn latest_commit(url: &str) -> Result<Option<String>> {
    let commit = |redirects| -> Result<_> {
        let response = get(url, None, redirects)?;
        let header = response.headers().get("X-Repo-Commit").and_then(|value| value.to_str().ok());
        Ok(header.filter(|commit| is_commit(commit)).map(String::from))
    };
    // The hub tells it with the redirect to the data, or for a renamed model only after one.
    commit(0)?.map_or_else(|| commit(10), |commit| Ok(Some(commit)))
}

/// Only a whole file gets its real name, and the next run goes on where a broken download stopped.
fn download(url: &str, folder: &Path, name: &str) -> Result<()> {
    fs::create_dir_all(folder)?;
    let (partial, whole) = (folder.join(format!("{name}.incomplete")), folder.join(name));
    let mut file = fs::File::options().write(true).create(true).truncate(false).open(&partial)?;
    file.lock()?;
    if whole.is_file() {
        // Another process has downloaded it meanwhile.
        _ = fs::remove_file(&partial);
        return Ok(());
    }
    // From the last byte, so that there is something to ask for. A branch's file may have changed since.
    let wanted = if folder.ends_with("main") { 0 } else { file.metadata()?.len().saturating_sub(1) };
    let response = get(url, Some(wanted), 10)
        .inspect_err(|error| _ = error.is::<NotFound>().then(|| fs::remove_file(&partial)))?;
    let start = if response.status() == 206 { wanted } else { 0 };
    file.set_len(start)?;
    file.seek(SeekFrom::Start(start))?;

    let size = response.body().content_length().map(|rest| start + rest);
    let shown = size.map_or(String::new(), |bytes| format!(" ({:.1} MB)", bytes as f64 / 1e6));
    eprintln!("{} {name}{shown} to {}", if start > 0 { "resuming" } else { "downloading" }, folder.display());
    let style = ProgressStyle::with_template("{bar:30} {decimal_bytes}/{decimal_total_bytes} {eta}")?;
    let bar = size.map_or_else(ProgressBar::hidden, ProgressBar::new).with_style(style).with_position(start);
    let mut body = bar.with_finish(ProgressFinish::AndClear).wrap_read(response.into_body().into_reader());
    io::copy(&mut body, &mut file)?;
    file.sync_all()?;
    Ok(fs::rename(partial, whole)?)
}
