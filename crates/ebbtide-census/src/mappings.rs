//! The lines of `maps` and `smaps`.

use ebbtide::internal::FileMapping;

use crate::reader::{kib_field, lines};

/// `None` unless the line maps a file that is on no block device.
pub(crate) fn parse(line: &[u8]) -> Option<FileMapping<'_>> {
    let mut words = line.splitn(6, |byte| *byte == b' ');
    let range = words.next()?;
    let minor = words.nth(2)?.strip_prefix(b"00:").filter(|minor| *minor != b"00")?;
    let minor = u32::from_str_radix(str::from_utf8(minor).ok()?, 16).ok()?;
    let inode = str::from_utf8(words.next()?).ok()?.parse().ok()?;
    let path = words.next()?.trim_ascii_start();
    let (start, end) = str::from_utf8(range).ok()?.split_once('-')?;
    let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
    Some(FileMapping { range, device: rustix::fs::makedev(0, minor), inode, path })
}

/// Its link in the process's directory.
pub(crate) fn link(mapping: &FileMapping<'_>) -> String {
    format!("map_files/{:x}-{:x}", mapping.range.start, mapping.range.end)
}

/// Each mapping in `smaps`, with the process's share of the file's pages that it has touched.
pub(crate) fn shares(smaps: &[u8]) -> Vec<(FileMapping<'_>, u64)> {
    let (mut shares, mut current, mut share_bytes) = (Vec::new(), None, 0);
    for line in lines(smaps) {
        if let Some(mapping) = parse(line) {
            current = Some(mapping);
        } else if let Some(bytes) = kib_field(line, "Pss:") {
            share_bytes = bytes;
        } else if let Some(copied_bytes) = kib_field(line, "Anonymous:") {
            let bytes = share_bytes.saturating_sub(copied_bytes);
            shares.extend(current.take().map(|mapping| (mapping, bytes)));
        }
    }
    shares
}
