//! The keeper's system calls: its sockets, files and threads.

mod connection;
mod endpoint;
mod event_loop;
mod host;
mod journal;
mod lease;
mod node;
mod private;
mod server;
mod spiller;
mod tenant;

pub use node::Node;
pub use private::become_private_keeper;
pub(crate) use private::{ORDERS_VARIABLE, Orders};
pub use server::Server;
