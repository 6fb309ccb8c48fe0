//! Python's memory and the store's, seen from each other. All of the bindings' raw pointers to data
//! are here.

pub(crate) mod allocator;
pub(crate) mod arrays;
pub(crate) mod buffer;
pub(crate) mod source;
