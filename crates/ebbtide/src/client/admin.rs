//! Managing a store without joining it, which root and a server's user may do to any tenant.

use std::time::Duration;

use super::link::{Failure, Link, unexpected};
use crate::deadline::Deadline;
use crate::protocol::{Address, NamedObject, Reply, Request, RunningNode, Stats, check_name};
use crate::{Error, Result};

/// A connection that maps nothing, and so reads no object. After an error, make another.
#[derive(Debug)]
pub struct Admin {
    link: Link,
    /// For each answer.
    timeout: Duration,
}

impl Admin {
    pub fn connect(address: &Address, timeout: Duration) -> Result<Self> {
        Ok(Self { link: Link::dial(address, Deadline::after(timeout))?.link, timeout })
    }

    pub fn stats(&mut self) -> Result<Stats> {
        match self.call(&Request::Stats)? {
            Reply::Stats(stats) => Ok(stats),
            other => Err(unexpected(&other)),
        }
    }

    pub fn names(&mut self) -> Result<Vec<NamedObject>> {
        list_names(|request| self.call(request))
    }

    /// Returns whether there was such a name.
    pub fn delete(&mut self, name: &str) -> Result<bool> {
        check_name(name)?;
        match self.call(&Request::Delete { name: name.into() })? {
            Reply::Done(was_named) => Ok(was_named),
            other => Err(unexpected(&other)),
        }
    }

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
        self.link.call(request, Deadline::after(self.timeout)).map_err(|failure| match failure {
            Failure::HungUp => Error::keeper_died(),
            Failure::Other(error) => error,
        })
    }
}

fn list_names(mut call: impl FnMut(&Request) -> Result<Reply>) -> Result<Vec<NamedObject>> {
    let mut names = Vec::<NamedObject>::new();
    loop {
        let after = names.last().map_or_else(String::new, |last| last.name.clone());
        match call(&Request::List { after })? {
            Reply::Names(page) if page.is_empty() => return Ok(names),
            Reply::Names(page) => names.extend(page),
            other => return Err(unexpected(&other)),
        }
    }
}
