//! How a job, its files and its settings are spelled. The holder and the census read these too.

use core::fmt;

/// Holds a job's [`Settings`].
pub const VARIABLE: &core::ffi::CStr = c"EBBTIDE_SHM";
/// The folder that is made roomy.
pub const DEV_SHM: &str = "/dev/shm";
/// In a job's folder: the file that its processes keep locked.
pub const MEMBERS: &str = "members";
/// In a job's folder: where names go if `/dev/shm` takes none.
pub const STAND_IN: &str = "names";
/// A marker has such a name until its file is held.
pub const DRAFT_PREFIX: &str = ".ebbtide-draft-";
/// What the holder's processes call themselves.
pub const HOLDER_NAME: &core::ffi::CStr = c"ebbtide-shm";
/// The longest path for [`Settings::place`].
pub const MAX_PLACE_BYTES: usize = 384;

const JOB_PREFIX: &str = "ebbtide-shm-";

/// A job's holder. As text it names both the job's folder and the holder's abstract socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct JobId {
    /// The user that the holder runs as.
    pub user: u32,
    /// Random, and also the byte of `/dev/shm` that the holder locks to show that it lives.
    pub number: i64,
}

impl JobId {
    /// Reads what `Display` writes.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok()?;
        let (user, number) = text.strip_prefix(JOB_PREFIX)?.split_once('-')?;
        Some(Self { user: user.parse().ok()?, number: i64::from_str_radix(number, 16).ok()? })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{JOB_PREFIX}{}-{:x}", self.user, self.number)
    }
}

/// A file. As text it ends both its marker's target and its memory file's label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    /// The job that made it.
    pub job: JobId,
    /// Random, so it is never used again, and known only to those who can read the marker.
    pub token: u128,
}

impl FileId {
    /// From what a symbolic link points to.
    pub fn of_marker(target: &[u8]) -> Option<Self> {
        let mut parts = target.rsplitn(4, |byte| *byte == b'/');
        let token = u128::from_str_radix(str::from_utf8(parts.next()?).ok()?, 16).ok()?;
        parts.next().filter(|part| *part == b"held")?;
        Some(Self { job: JobId::parse(parts.next()?)?, token })
    }

    /// From the path that `/proc` shows for an open file. Also gives the name that it was made by.
    pub fn of_open_file(path: &[u8]) -> Option<(Self, &[u8])> {
        let label = path.strip_prefix(b"/memfd:")?;
        let label = label.strip_suffix(b" (deleted)").unwrap_or(label);
        Some((Self::of_marker(label)?, label.split(|byte| *byte == b'/').next()?))
    }
}

impl fmt::Display for FileId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/held/{:x}", self.job, self.token)
    }
}

/// What `run` tells the job's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings<'a> {
    /// Its holder.
    pub id: JobId,
    /// Shows the holder that a request comes from its job.
    pub key: u64,
    /// The process that `run` became.
    pub main_pid: i32,
    /// The device of `/dev/shm`, or `None` if that is missing or read-only.
    pub device: Option<u64>,
    /// Where the job's folder is.
    pub place: &'a str,
}

impl<'a> Settings<'a> {
    /// Reads what `Display` writes.
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        let mut words = str::from_utf8(text).ok()?.splitn(5, ',');
        Some(Self {
            id: JobId::parse(words.next()?.as_bytes())?,
            key: words.next()?.parse().ok()?,
            main_pid: words.next()?.parse().ok()?,
            device: Some(words.next()?.parse().ok()?).filter(|device| *device != 0),
            place: words.next()?,
        })
    }
}

impl fmt::Display for Settings<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, key, main_pid, device, place } = self;
        write!(out, "{id},{key},{main_pid},{},{place}", device.unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: FileId = FileId { job: JobId { user: 1000, number: i64::MAX }, token: u128::MAX };

    #[test]
    fn a_marker_is_short_enough_to_take_no_page_of_a_tmpfs() {
        let target = format!("/tmp/.ebbtide-1000/{ID}");
        assert!(target.len() < 128);
        assert_eq!(FileId::of_marker(target.as_bytes()), Some(ID));
        assert_eq!(FileId::of_marker(b"/data/held/1f"), None);
    }

    #[test]
    fn a_label_gives_back_the_first_name() {
        let path = format!("/memfd:a b/{ID} (deleted)");
        assert_eq!(FileId::of_open_file(path.as_bytes()), Some((ID, &b"a b"[..])));
        assert_eq!(FileId::of_open_file(format!("/tmp/{ID}").as_bytes()), None);
    }
}
