//! Where a store listens, and the secret that guards a private one.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::SocketAddrUnix;

use crate::error::Context;
use crate::{Result, sys};

pub(crate) type Nonce = [u8; 16];
pub(crate) type Proof = [u8; 32];

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Keeper,
    Member,
}

/// Names a private store and proves the right to use it. Any process in the network namespace
/// can reach or squat on an abstract socket, so both sides prove that they know it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret(blake3::Hash);

impl Secret {
    pub(crate) fn random() -> Result<Self> {
        Ok(Self(sys::random::<32>().context("get random bytes")?.into()))
    }

    pub(crate) fn derive(purpose: &str, material: &[u8]) -> Self {
        Self(blake3::derive_key(purpose, material).into())
    }

    pub(crate) fn from_hex(hex: &[u8]) -> Option<Self> {
        blake3::Hash::from_hex(hex).ok().map(Self)
    }

    pub(crate) fn to_hex(self) -> String {
        self.0.to_hex().to_string()
    }

    /// Safe to show: it does not give the secret away.
    pub(crate) fn fingerprint(self) -> Nonce {
        let digest = blake3::keyed_hash(self.0.as_bytes(), b"fingerprint");
        std::array::from_fn(|i| digest.as_bytes()[i])
    }

    fn socket_name(self) -> String {
        format!("ebbtide-{:032x}", u128::from_be_bytes(self.fingerprint()))
    }

    pub(crate) fn socket_address(self) -> Result<SocketAddrUnix, Errno> {
        SocketAddrUnix::new_abstract_name(self.socket_name().as_bytes())
    }

    pub(crate) fn prove(self, side: Side, challenge: &Nonce) -> Proof {
        blake3::keyed_hash(self.0.as_bytes(), &[&[side as u8], &challenge[..]].concat()).into()
    }

    pub(crate) fn verify(self, side: Side, challenge: &Nonce, proof: &Proof) -> bool {
        // `Hash` compares in constant time.
        blake3::Hash::from(self.prove(side, challenge)) == *proof
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.socket_name())
    }
}

/// Displays without the secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// A store started by `ebbtide serve`.
    Path(PathBuf),
    /// A job's own store, whose socket's name follows from the secret.
    Private(Secret),
    /// A private store's socket without its secret, good for statistics only.
    Abstract(Vec<u8>),
}

impl Address {
    /// Reads what a user typed, or what [`Self::to_bytes`] gave.
    pub fn from_bytes(text: &[u8]) -> Self {
        if let Some(secret) = text.strip_prefix(b"\0").and_then(Secret::from_hex) {
            return Self::Private(secret);
        }
        if let Some(name) = text.strip_prefix(b"@").filter(|name| name.starts_with(b"ebbtide-")) {
            return Self::Abstract(name.into());
        }
        // Absolute, so that it still holds after a change of directory.
        let path = Path::new(OsStr::from_bytes(text));
        Self::Path(std::path::absolute(path).unwrap_or_else(|_| path.into()))
    }

    /// Includes the secret.
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Path(path) => path.as_os_str().as_bytes().into(),
            Self::Private(secret) => format!("\0{}", secret.to_hex()).into(),
            Self::Abstract(name) => [b"@", &name[..]].concat(),
        }
    }

    pub(crate) fn connect(&self) -> Result<std::os::fd::OwnedFd, Errno> {
        match self {
            Self::Path(path) => sys::socket::connect_path(path),
            Self::Private(secret) => sys::socket::connect(&secret.socket_address()?),
            Self::Abstract(name) => sys::socket::connect(&SocketAddrUnix::new_abstract_name(name)?),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Private(secret) => write!(f, "@{}", secret.socket_name()),
            Self::Abstract(name) => write!(f, "@{}", name.escape_ascii()),
        }
    }
}
