//! Managing a store without joining it, which root and a server's user may do to any tenant.

use std::time::Duration;

use super::names::list_pages;
use super::session::{Link, unexpected};
use crate::Result;
use crate::deadline::Deadline;
use crate::protocol::{Address, NamedObject, Reply, Request, RunningNode, Stats, check_name};

/// A connection that maps nothing, and so reads no object. After an error, make another.
#[derive(Debug)]
pub struct Admin {
    link: Link,
    /// For each answer.
    timeout: Duration,
}

impl Admin {
    /// Reaches a store without becoming a member.
    pub fn connect(address: &Address, timeout: Duration) -> Result<Self> {
        Ok(Self { link: Link::dial(address, Deadline::after(timeout), &mut None)?.link, timeout })
    }

    /// The store's figures.
    pub fn stats(&mut self) -> Result<Stats> {
        match self.call(&Request::Stats)? {
            Reply::Stats(stats) => Ok(stats),
            other => Err(unexpected(&other)),
        }
    }

    /// All of its names.
    pub fn names(&mut self) -> Result<Vec<NamedObject>> {
        list_pages(|request| self.call(request))
    }

    /// Returns whether there was such a name.
    pub fn delete(&mut self, name: &str) -> Result<bool> {
        check_name(name)?;
        match self.call(&Request::Delete { name: name.into() })? {
            Reply::Done(was_named) => Ok(was_named),
            other => Err(unexpected(&other)),
        }
    }

    /// Returns its warm memory to the system.
    pub fn trim(&mut self) -> Result<()> {
        self.call(&Request::Trim).map(drop)
    }

    /// The node that the store is a tenant of, if it is one.
    pub fn node(&mut self) -> Result<Option<RunningNode>> {
        match self.call(&Request::Node)? {
            Reply::Node(node) => Ok(node),
            other => Err(unexpected(&other)),
        }
    }

    fn call(&mut self, request: &Request) -> Result<Reply> {
        Ok(self.link.call(request, Deadline::after(self.timeout))?)
    }
}
