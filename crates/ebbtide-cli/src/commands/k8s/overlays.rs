//! Telling which files Kustomize applies as patches. Alone, one looks like a whole manifest.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use ebbtide_k8s::{MAX_FILE_BYTES, Source, kustomize_patches};

const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];

/// What the kustomizations beside and above `files` name as patches, by real path.
pub(super) fn around<'a>(files: impl Iterator<Item = &'a Path>) -> HashSet<PathBuf> {
    let files: Vec<_> = files.filter_map(|file| std::path::absolute(file).ok()).collect();
    let directories: BTreeSet<_> = files.iter().flat_map(|file| file.ancestors().skip(1)).collect();
    let mut overlays = HashSet::new();
    for directory in directories {
        let named = KUSTOMIZATIONS.iter().filter_map(|name| patches_in(&directory.join(name)));
        overlays
            .extend(named.flatten().filter_map(|path| directory.join(path).canonicalize().ok()));
    }
    overlays
}

fn patches_in(kustomization: &Path) -> Option<Vec<String>> {
    let (file, mut bytes) =
        (kustomization.is_file().then(|| File::open(kustomization))?, Vec::new());
    file.ok()?.take(MAX_FILE_BYTES as u64).read_to_end(&mut bytes).ok()?;
    kustomize_patches(&Source::decode(bytes).ok()?).ok()
}
