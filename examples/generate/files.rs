//! Finds a model's files in a folder or on the Hugging Face Hub.

use std::path::{Path, PathBuf};

use crate::Outcome;

const NAMES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

/// The paths of the configuration, the tokenizer and the weights. A folder wins over a model of the same name.
pub fn find(model: &str) -> Outcome<[PathBuf; 3]> {
    let folder = Path::new(model);
    if folder.is_dir() {
        return Ok(NAMES.map(|name| folder.join(name)));
    }
    if folder.has_root() || model.starts_with('.') || folder.exists() {
        return Err(format!("{model} is not a folder").into());
    }
    download(model)
        .map_err(|error| format!("{model} is not a folder, and cannot be downloaded: {error}").into())
}

#[cfg(feature = "hub")]
fn download(model: &str) -> Outcome<[PathBuf; 3]> {
    use std::fs::{self, File};

    let (owner, name) = hf_hub::split_id(model);
    let repository = hf_hub::HFClientSync::new()?.model(owner, name);
    let cached = |name| repository.download_file().filename(name).local_files_only(true).send();
    if let [Ok(config), Ok(tokenizer), Ok(weights)] = NAMES.map(cached) {
        return Ok([config, tokenizer, weights]);
    }

    // Ranks that share a cache take turns, so one downloads and the rest find its files. hf-hub's own lock gives up
    // after ten seconds.
    let cache = hf_hub::resolve_cache_dir();
    fs::create_dir_all(&cache)?;
    let lock = File::create(cache.join(".collectix-generate.lock"))?;
    lock.lock()?;
    let [config, tokenizer, weights] = NAMES;
    let fetch = |name| {
        cached(name).or_else(|_| {
            eprintln!("downloading {name} of {model}");
            repository.download_file().filename(name).send()
        })
    };
    Ok([fetch(config)?, fetch(tokenizer)?, fetch(weights)?])
}

#[cfg(not(feature = "hub"))]
fn download(_model: &str) -> Outcome<[PathBuf; 3]> {
    Err("this build lacks the feature `collectix-examples/hub`".into())
}
