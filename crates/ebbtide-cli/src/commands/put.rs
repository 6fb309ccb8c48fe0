//! `put`.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use ebbtide::internal::{check_name, excerpt, parse_duration};
use ebbtide::{Ref, Size, Store};

use super::options::Target;
use crate::failure::Failure;

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    target: Target,
    name: String,
    /// A file, or - for standard input
    file: PathBuf,
    /// Delete the name after this long, such as 90s or 2h
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// How long to wait for room in a full store
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10s")]
    timeout: Duration,
}

pub(super) fn put(
    Options { target, name, file: path, ttl, timeout }: Options,
) -> Result<(), Failure> {
    let file_name = excerpt(path.display());
    let unreadable = |error| Failure::BadInput(format!("cannot read {file_name:?}: {error}"));
    let file = match path.to_str() {
        Some("-") => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        _ => File::open(&path),
    };
    let mut file = file.map_err(unreadable)?;
    check_name(&name)?;
    let store = target.connect()?.with_timeout(timeout);
    let object = match read_in_place(&store, &mut file)? {
        Some(object) => object,
        None => {
            let limit_bytes = store.stats()?.limit_bytes;
            let mut bytes = Vec::new();
            file.take(limit_bytes.saturating_add(1)).read_to_end(&mut bytes).map_err(unreadable)?;
            if bytes.len() as u64 > limit_bytes {
                return Err(Failure::TooLarge {
                    file: file_name.to_string(),
                    limit: Size(limit_bytes),
                });
            }
            store.put(&bytes)?
        }
    };
    Ok(store.set_name(&name, &object, ttl)?)
}

/// `None`, with the file where it was, for a pipe or a file that is not the size that it claims.
fn read_in_place(store: &Store, file: &mut File) -> Result<Option<Ref>, Failure> {
    let size =
        file.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
    let (Some(size), Ok(start)) = (size, file.stream_position()) else { return Ok(None) };
    let mut draft = store.create(size.saturating_sub(start).try_into().unwrap_or(usize::MAX))?;
    if file.read_exact(&mut draft).is_ok() && matches!(file.read(&mut [0]), Ok(0)) {
        return Ok(Some(draft.seal()?));
    }
    file.seek(io::SeekFrom::Start(start))?;
    Ok(None)
}
