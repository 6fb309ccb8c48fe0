//! `put`, `get` and `rm`.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use ebbtide::internal::check_name;
use ebbtide::{Ref, Size, Store};

use crate::Failure;
use crate::arguments::Target;

pub(crate) fn put(
    target: &Target,
    name: &str,
    path: &Path,
    ttl: Option<Duration>,
    timeout: Duration,
) -> Result<(), Failure> {
    let unreadable = |error| Failure::BadInput(format!("cannot read {path:?}: {error}"));
    let file = match path.to_str() {
        Some("-") => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        _ => File::open(path),
    };
    let mut file = file.map_err(unreadable)?;
    check_name(name)?;
    let store = target.connect()?.with_timeout(timeout);
    let object = match read_in_place(&store, &mut file)? {
        Some(object) => object,
        None => {
            let limit_bytes = store.stats()?.limit_bytes;
            let mut bytes = Vec::new();
            file.take(limit_bytes.saturating_add(1)).read_to_end(&mut bytes).map_err(unreadable)?;
            if bytes.len() as u64 > limit_bytes {
                let why =
                    format!("{path:?} is larger than the store's limit ({})", Size(limit_bytes));
                return Err(ebbtide::Error::StoreFull(why).into());
            }
            store.put(&bytes)?
        }
    };
    Ok(store.set_name(name, &object, ttl)?)
}

/// `None`, with the file where it was, for a pipe or a file that is not the size that it claims.
fn read_in_place(store: &Store, file: &mut File) -> Result<Option<Ref>, Failure> {
    let size =
        file.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
    let (Some(size), Ok(start)) = (size, file.stream_position()) else { return Ok(None) };
    let mut draft = store.create(size.saturating_sub(start) as usize)?;
    if file.read_exact(&mut draft).is_ok() && matches!(file.read(&mut [0]), Ok(0)) {
        return Ok(Some(draft.seal()?));
    }
    file.seek(io::SeekFrom::Start(start))?;
    Ok(None)
}

pub(crate) fn get(target: &Target, name: &str, timeout: Duration) -> Result<(), Failure> {
    let store = target.connect()?;
    let object = store.lookup(name, timeout)?.ok_or_else(|| Failure::NoSuchName(name.into()))?;
    Ok(io::stdout().write_all(&store.get(&object)?)?)
}

pub(crate) fn remove(target: &Target, names: &[String]) -> Result<(), Failure> {
    names.iter().try_for_each(|name| check_name(name))?;
    let store = target.connect()?;
    let mut last_missing = None;
    for name in names {
        if !store.delete(name)? {
            last_missing
                .replace(Failure::NoSuchName(name.clone()))
                .inspect(|failure| crate::say(failure));
        }
    }
    last_missing.map_or(Ok(()), Err)
}
