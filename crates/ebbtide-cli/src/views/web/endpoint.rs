//! Where the dashboard listens, and the names by which it may be asked for.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::str::FromStr;
use std::time::Duration;
use std::{io, thread};

use ebbtide::internal::excerpt;

use crate::failure::Failure;
use crate::output::say;

/// A job's dashboard outlasts it by a moment, in which the job may be started again.
const BUSY_PORT_TRIES: u32 = 100;
const BUSY_PORT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Endpoint {
    /// In lower case, and without the brackets of IPv6.
    host: String,
    port: u16,
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        let bare = text.strip_prefix("http://").unwrap_or(&text).trim_end_matches('/');
        let (host, port) = bare.rsplit_once(':').unwrap_or(("", bare));
        let host = match host {
            "" | "localhost" => Some(Ipv4Addr::LOCALHOST.to_string()),
            host => host_name(host).map(String::from),
        };
        host.zip(port.parse().ok()).map(|(host, port)| Self { host, port }).ok_or_else(|| {
            "write a port, such as 7380, or a host and a port, such as 0.0.0.0:7380 or [::1]:7380".into()
        })
    }
}

/// `None` unless `text` is a name, an IPv4 address, or an IPv6 address in brackets.
fn host_name(text: &str) -> Option<&str> {
    match text.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']').filter(|inner| inner.parse::<IpAddr>().is_ok()),
        None => Some(text).filter(|text| {
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        }),
    }
}

impl Endpoint {
    /// Listens, and says where.
    pub(super) fn bind(&self) -> Result<TcpListener, Failure> {
        let bound = self.listen().and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (address, listener) = bound.map_err(|error| {
            let (host, port) = (excerpt(&self.host), self.port);
            Failure::BadInput(format!("--http: cannot listen on {host}, port {port}: {error}"))
        })?;
        let warning =
            if address.ip().is_loopback() { "" } else { ", open to anyone who can reach it" };
        say(format_args!("dashboard at http://{address}/{warning}"));
        Ok(listener)
    }

    fn listen(&self) -> io::Result<TcpListener> {
        let listen = || TcpListener::bind((self.host.as_str(), self.port));
        for _ in 0..BUSY_PORT_TRIES {
            match listen() {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                    thread::sleep(BUSY_PORT_PAUSE);
                }
                result => return result,
            }
        }
        listen()
    }

    /// A web page can point a name of its own at this machine and then read from it. It cannot
    /// do that with an address, or with the names here. Any port will do, for tunnels' sake.
    pub(super) fn answers_to(&self, host_header: &str) -> bool {
        let header = host_header.trim().to_ascii_lowercase();
        let split = header.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
        let Some(name) = host_name(split.map_or(&header, |(name, _)| name)) else { return false };
        let is_local = self.host.parse().is_ok_and(|host: IpAddr| host.is_loopback());
        let machine = rustix::system::uname();
        match name.parse::<IpAddr>() {
            Ok(address) => address.is_loopback() || !is_local,
            Err(_) if name == "localhost" || name == self.host => true,
            Err(_) => {
                !is_local && name.as_bytes().eq_ignore_ascii_case(machine.nodename().to_bytes())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(text: &str) -> Endpoint {
        text.parse().unwrap()
    }

    #[test]
    fn an_address_without_a_host_is_on_loopback() {
        for text in ["7380", ":7380", " LocalHost:7380\n", "http://127.0.0.1:7380/"] {
            assert_eq!(endpoint(text), Endpoint { host: "127.0.0.1".into(), port: 7380 });
        }
        assert_eq!(endpoint("[::1]:0").host, "::1");
        for text in ["", "localhost", "70000", "::1", "[x]:1", "a b:1", "https://a:1", "a:-1"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn only_our_own_names_are_answered() {
        let (local, open, named) = (endpoint("1"), endpoint("0.0.0.0:1"), endpoint("store:1"));
        for header in ["localhost", "LOCALHOST:8", "127.0.0.1:1", "[::1]:1", "[::1]"] {
            assert!(local.answers_to(header) && open.answers_to(header), "{header}");
        }
        for header in ["", "a.example", "localhost.example:1", "127.0.0.1.example", "store:1"] {
            assert!(!local.answers_to(header) && !open.answers_to(header), "{header}");
        }
        assert!(open.answers_to("192.0.2.7:1") && !local.answers_to("192.0.2.7:1"));
        assert!(named.answers_to("store:1"));
    }
}
