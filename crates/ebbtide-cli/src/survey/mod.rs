//! What there is to show: whose the machine's memory is, what its stores say, and what would free it.

pub(crate) mod advice;
pub(crate) mod loaders;
pub(crate) mod monitor;
pub(crate) mod ray;
mod stores;
pub(crate) mod tools;

pub(crate) use stores::{SeenStore, Silence, Survey, promptly};
