//! Finding, reading and replacing manifests.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use ebbtide::internal::excerpt;
use ebbtide_k8s::{MAX_FILE_BYTES, Refusal, Source};
use tempfile::TempPath;
use walkdir::{DirEntry, WalkDir};

use super::overlays;
use crate::failure::Failure;
use crate::output::say;
use crate::wording::inert;

pub(super) enum Input {
    Standard,
    File { path: PathBuf, is_overlay: bool },
}

impl Input {
    pub(super) fn name(&self) -> String {
        match self {
            Self::Standard => "<stdin>".into(),
            Self::File { path, .. } => path.to_string_lossy().into(),
        }
    }

    /// A line for a terminal, in the form that editors follow.
    pub(super) fn cite(&self, line: usize, message: impl Display) -> String {
        inert(&format!("{}:{line}: {message}", self.name()))
    }

    pub(super) fn tell(&self, message: impl Display) -> String {
        inert(&format!("{}: {message}", excerpt(self.name())))
    }

    /// Reads it and passes it to `work`. If either fails, says why and returns nothing.
    pub(super) fn process<T>(&self, work: impl FnOnce(&Source) -> Result<T, Refusal>) -> Option<T> {
        let refused = |refusal: Refusal| self.cite(refusal.line, refusal.problem);
        let bytes = self.read().map_err(|error| self.tell(format_args!("cannot read it: {error}")));
        let result = bytes.and_then(|bytes| {
            let mut source = Source::decode(bytes).map_err(refused)?;
            source.is_overlay = matches!(self, Self::File { is_overlay: true, .. });
            work(&source).map_err(refused)
        });
        result.map_err(say).ok()
    }

    fn read(&self) -> io::Result<Vec<u8>> {
        let reader: Box<dyn Read> = match self {
            Self::Standard => Box::new(io::stdin()),
            Self::File { path, .. } => Box::new(File::open(path)?),
        };
        let mut bytes = Vec::new();
        reader.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

/// Each input once, in the order given, and a directory's by name.
pub(super) fn gather(paths: &[PathBuf]) -> Result<Vec<Input>, Failure> {
    if paths.is_empty() {
        return match io::stdin().is_terminal() {
            true => {
                Err(Failure::BadInput("name a file or directory, or pipe in a manifest.".into()))
            }
            false => Ok(vec![Input::Standard]),
        };
    }
    let is_standard = |path: &Path| path == Path::new("-");
    let mut files = Vec::new();
    for path in paths {
        match path.is_dir() && !is_standard(path) {
            true => files.extend(manifests_under(path)?),
            false => files.push(path.clone()),
        }
    }
    let overlays =
        overlays::around(files.iter().map(PathBuf::as_path).filter(|f| !is_standard(f)))?;
    let mut seen = HashSet::new();
    let inputs = files.into_iter().filter_map(|path| {
        if is_standard(&path) {
            return seen.insert(path).then_some(Input::Standard);
        }
        let real = path.canonicalize().unwrap_or_else(|_| path.clone());
        let is_overlay = overlays.contains(&real);
        seen.insert(real).then_some(Input::File { path, is_overlay })
    });
    Ok(inputs.collect())
}

fn manifests_under(directory: &Path) -> Result<Vec<PathBuf>, Failure> {
    let is_visible = |entry: &DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let mut paths = Vec::new();
    for entry in WalkDir::new(directory).sort_by_file_name().into_iter().filter_entry(is_visible) {
        let path = entry.map_err(|error| Failure::BadInput(inert(&error.to_string())))?.into_path();
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if matches!(extension.to_str(), Some("yaml" | "yml" | "json")) && path.is_file() {
            paths.push(path);
        }
    }
    if paths.is_empty() {
        let name = inert(&directory.to_string_lossy());
        return Err(Failure::BadInput(format!("{name} holds no .yaml, .yml or .json file.")));
    }
    Ok(paths)
}

/// A file's new contents, on disk beside it. They are removed if this is dropped.
pub(super) struct Replacement {
    contents: TempPath,
    target: PathBuf,
}

impl Replacement {
    pub(super) fn prepare(path: &Path, bytes: &[u8]) -> io::Result<Self> {
        // A symbolic link stays one.
        let target = path.canonicalize()?;
        let old = fs::metadata(&target)?;
        let directory = target.parent().filter(|_| old.is_file());
        let directory = directory.ok_or_else(|| io::Error::other("it is not a regular file"))?;
        let (mut file, contents) =
            tempfile::Builder::new().prefix(".ebbtide-").tempfile_in(directory)?.into_parts();
        file.write_all(bytes)?;
        // Only root may give a file away, but a member may keep its group.
        let _ = fchown(&file, Some(old.uid()), Some(old.gid()))
            .or_else(|_| fchown(&file, None, Some(old.gid())));
        file.set_permissions(old.permissions())?;
        file.sync_all()?;
        Ok(Self { contents, target })
    }

    pub(super) fn commit(self) -> io::Result<()> {
        Ok(self.contents.persist(self.target)?)
    }
}
