use std::io;

use crate::full::{Full, Limit};

/// What every call that can fail returns.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong. Each message says what happened and what to do.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A limit was hit, and no room appeared in time.
    #[error("{0}")]
    StoreFull(Box<Full>),
    /// The object was freed, or belongs to another store.
    #[error("{0}")]
    ObjectGone(String),
    /// The store is missing, dead or closed.
    #[error("{0}")]
    StoreGone(String),
    /// The store, or the file system, refuses this process.
    #[error("{0}")]
    AccessDenied(String),
    /// The other side speaks another version, or sent nonsense.
    #[error("{0}")]
    Protocol(String),
    /// A bad size, name, shape or other argument.
    #[error("{0}")]
    InvalidInput(String),
    /// The caller asked to stop waiting.
    #[error("interrupted")]
    Interrupted,
    /// The kernel refused something.
    #[error("cannot {action}: {source}")]
    System {
        /// What was tried, as in "map the table".
        action: &'static str,
        /// What the kernel said.
        source: io::Error,
    },
}

impl From<Full> for Error {
    #[cold]
    fn from(full: Full) -> Self {
        Self::StoreFull(full.into())
    }
}

impl Error {
    pub(crate) fn object_gone() -> Self {
        Self::ObjectGone(
            "the object has been freed: nothing held it any more. \
             Keep a ref alive, or give the object a name."
                .into(),
        )
    }

    pub(crate) fn table_refused() -> Self {
        Full::new(Limit::Kernel).into()
    }

    pub(crate) fn table_damaged() -> Self {
        Self::Protocol("the store's table is damaged".into())
    }

    pub(crate) fn keeper_died() -> Self {
        Self::StoreGone(
            "the store's keeper has exited. Existing views stay valid; connect again to go on."
                .into(),
        )
    }
}

pub(crate) trait Context<T> {
    /// `action` completes the sentence "cannot ...".
    fn context(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T> {
        self.map_err(|source| Error::System { action, source: source.into() })
    }
}
