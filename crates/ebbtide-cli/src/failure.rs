//! Why a command failed, and the status that it then exits with.

use std::ffi::OsString;
use std::io;

use ebbtide::internal::excerpt;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error(transparent)]
    Store(#[from] ebbtide::Error),
    #[error("{0}. Ask to be among that store's uids, or unset EBBTIDE_SOCKET for a private one.")]
    Refused(ebbtide::Error),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    Unwritable(String),
    #[error("{file:?} is larger than the store's limit ({limit})")]
    TooLarge { file: String, limit: ebbtide::Size },
    #[error("the store has no object named {:?}. `ebbtide ls` lists them.", excerpt(.0))]
    NoSuchName(String),
    #[error(
        "a reload would {0}. Send the server SIGUSR1 in place of SIGHUP to reload and lose them."
    )]
    WouldLoseObjects(String),
    /// The report has already said what they are.
    #[error("there are findings")]
    Findings,
    #[error("cannot run {:?}: {source}", excerpt(program.display()))]
    Exec { program: OsString, source: io::Error },
}

impl Failure {
    pub(crate) fn status(&self) -> u8 {
        match self {
            Self::BadInput(_) | Self::Store(ebbtide::Error::InvalidInput(_)) => 2,
            // As a shell reports them.
            Self::Exec { source, .. } if source.kind() == io::ErrorKind::NotFound => 127,
            Self::Exec { .. } => 126,
            _ => 1,
        }
    }
}
