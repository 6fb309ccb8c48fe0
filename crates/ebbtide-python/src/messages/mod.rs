//! Values on their way to one receiver: down somebody's pipe, or through the store's own queue.

pub(crate) mod channel;
mod envelope;
pub(crate) mod pipes;
pub(crate) mod plain;
pub(crate) mod receiving;
pub(crate) mod scope;
mod sending;
pub(crate) mod views;
