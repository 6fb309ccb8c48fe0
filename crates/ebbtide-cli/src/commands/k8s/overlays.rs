//! Telling which files Kustomize applies as patches. Alone, one looks like a whole manifest.

use std::collections::{BTreeSet, HashSet};
use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use ebbtide_k8s::{MAX_FILE_BYTES, Source, kustomize_patches};

use crate::failure::Failure;
use crate::wording::{echoed, inert};

const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];

/// What the kustomizations beside and above `files` name as patches, by real path.
pub(super) fn around<'a>(
    files: impl Iterator<Item = &'a Path>,
) -> Result<HashSet<PathBuf>, Failure> {
    let files: Vec<_> = files.filter_map(|file| std::path::absolute(file).ok()).collect();
    let directories: BTreeSet<_> = files.iter().flat_map(|file| file.ancestors().skip(1)).collect();
    let mut overlays = HashSet::new();
    for directory in directories {
        for file in KUSTOMIZATIONS.iter().map(|name| directory.join(name)).filter(|f| f.is_file()) {
            let named = patches_in(&file).map_err(|why| {
                let (file, why) = (echoed(&file), inert(&why.to_string()));
                Failure::BadInput(format!(
                    "cannot tell which files are overlays from {file}: {why}"
                ))
            })?;
            overlays
                .extend(named.iter().filter_map(|path| directory.join(path).canonicalize().ok()));
        }
    }
    Ok(overlays)
}

fn patches_in(kustomization: &Path) -> Result<Vec<String>, Box<dyn Error>> {
    let mut bytes = Vec::new();
    File::open(kustomization)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(kustomize_patches(&Source::decode(bytes)?)?)
}
