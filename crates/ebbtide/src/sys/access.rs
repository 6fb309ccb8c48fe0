//! Saying which users may open a file.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{self, Mode, XattrFlags};
use rustix::io::Errno;

const ACL_ATTRIBUTE: &str = "system.posix_acl_access";
const ACL_VERSION: u32 = 2;
const READ_WRITE: u16 = 6;
const NO_ID: u32 = u32::MAX;

#[repr(u16)]
enum Tag {
    Owner = 0x01,
    User = 0x02,
    Group = 0x04,
    Mask = 0x10,
    Others = 0x20,
}

/// Opens the file of an `O_PATH` handle to its owner and the sorted `users` alone, or to everyone
/// if its file system has no way to say that.
pub(crate) fn open_to(handle: BorrowedFd<'_>, users: &[u32]) -> Result<(), Errno> {
    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    if users.iter().all(|user| *user == rustix::process::geteuid().as_raw()) {
        // This also empties the mask of any earlier list.
        return fs::chmod(&path, Mode::from_raw_mode(0o600));
    }
    let entries = std::iter::once((Tag::Owner, READ_WRITE, NO_ID))
        .chain(users.iter().map(|user| (Tag::User, READ_WRITE, *user)))
        .chain([(Tag::Group, 0, NO_ID), (Tag::Mask, READ_WRITE, NO_ID), (Tag::Others, 0, NO_ID)]);
    let mut acl = ACL_VERSION.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        acl.extend([(tag as u16).to_le_bytes(), rights.to_le_bytes()].as_flattened());
        acl.extend(id.to_le_bytes());
    }
    fs::setxattr(&path, ACL_ATTRIBUTE, &acl, XattrFlags::empty())
        .or_else(|_| fs::chmod(&path, Mode::from_raw_mode(0o666)))
}
