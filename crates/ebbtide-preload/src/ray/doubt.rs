//! Why a node is left as stock.

use arrayvec::ArrayString;
use rustix::io::Errno;

pub(super) const OLDEST: [u32; 2] = [2, 9];
pub(super) const NEWEST: [u32; 2] = [2, 61];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Doubt {
    #[error("it is tested on x86-64 only")]
    Processor,
    #[error("EBBTIDE_RAY is neither `adaptive` nor milliseconds")]
    Setting,
    #[error(
        "it is tested on Ray {}.{} to {}.{}, and this is {version}",
        OLDEST[0], OLDEST[1], NEWEST[0], NEWEST[1]
    )]
    Version { version: ArrayString<32> },
    #[error("this raylet lacks the symbol {0}")]
    Symbol(&'static str),
    #[error("this raylet's allocator is not laid out as expected")]
    Layout,
    #[error("this Ray trims its store itself")]
    OwnTrimming,
    #[error("its store is preallocated on purpose")]
    Preallocated,
    #[error("its store is in reserved huge pages")]
    HugePages,
    #[error("its store is a file on disk, not shared memory")]
    OnDisk,
    #[error("an allocation does not agree with the store's mapping, or with the others")]
    Allocation,
    #[error("cannot {0} (error {number})", number = .1.raw_os_error())]
    Kernel(&'static str, Errno),
}
