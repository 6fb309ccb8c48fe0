//! As much of HTTP as a read-only page needs: one `GET` on each connection, with every cost bounded.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::endpoint::Endpoint;

const MAX_CONNECTIONS: usize = 32;
/// Browsers send every cookie that any program on `localhost` has set.
const MAX_REQUEST_BYTES: usize = 64 * 1024;
const MAX_HEADERS: usize = 100;
const TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

const FIXED_HEADERS: &str = "\
Allow: GET, HEAD\r\n\
Cache-Control: no-store\r\n\
Connection: close\r\n\
Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; \
connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'\r\n\
Cross-Origin-Resource-Policy: same-origin\r\n\
X-Content-Type-Options: nosniff\r\n";

pub(super) struct Response {
    pub status: &'static str,
    pub content_type: &'static str,
    pub body: String,
}

impl Response {
    pub(super) fn refusal(status: &'static str, why: &str) -> Self {
        Self { status, content_type: "text/plain", body: format!("{why}\n") }
    }
}

type Routes<'a> = dyn Fn(&str) -> Option<Response> + Sync + 'a;

pub(super) fn serve(listener: &TcpListener, endpoint: &Endpoint, routes: &Routes<'_>) -> ! {
    let mut open = VecDeque::<Weak<TcpStream>>::new();
    thread::scope(|threads| {
        loop {
            open.retain(|stream| stream.strong_count() > 0);
            if open.len() >= MAX_CONNECTIONS {
                // The oldest gives way, so that idle connections cannot keep a scraper out.
                let oldest = open.front().and_then(Weak::upgrade);
                oldest.inspect(|stream| _ = stream.shutdown(Shutdown::Both));
                thread::sleep(ACCEPT_PAUSE / 10);
                continue;
            }
            let started = listener.accept().and_then(|(stream, _)| {
                let stream = Arc::new(stream);
                open.push_back(Arc::downgrade(&stream));
                let converse = move || _ = converse(&stream, endpoint, routes);
                thread::Builder::new().spawn_scoped(threads, converse)
            });
            // Out of descriptors or threads, for now.
            if started.is_err() {
                thread::sleep(ACCEPT_PAUSE);
            }
        }
    })
}

fn converse(stream: &TcpStream, endpoint: &Endpoint, routes: &Routes<'_>) -> io::Result<()> {
    let (deadline, mut received, mut chunk) = (Instant::now() + TIMEOUT, Vec::new(), [0; 4096]);
    let mut receive = |received: &mut Vec<u8>| {
        // A timeout of zero is an error, which is what is wanted.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match (&mut &*stream).read(&mut chunk)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            count => received.write_all(&chunk[..count]),
        }
    };
    let (response, wants_body) = loop {
        receive(&mut received)?;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&received) {
            Ok(httparse::Status::Complete(_)) => {
                break (answer(&request, endpoint, routes), request.method != Some("HEAD"));
            }
            Ok(httparse::Status::Partial) if received.len() < MAX_REQUEST_BYTES => {}
            _ => break (Response::refusal("400 Bad Request", "Malformed, or too long."), true),
        }
    };
    let Response { status, content_type, body } = response;
    let (length, body) = (body.len(), if wants_body { &body[..] } else { "" });
    let message = format!(
        "HTTP/1.1 {status}\r\n{FIXED_HEADERS}Content-Type: {content_type}; charset=utf-8\r\n\
         Content-Length: {length}\r\n\r\n{body}"
    );
    stream.set_write_timeout(Some(TIMEOUT))?;
    (&mut &*stream).write_all(message.as_bytes())?;
    // Closing with input unread would reset the connection, and lose the answer.
    stream.shutdown(Shutdown::Write)?;
    loop {
        receive(&mut Vec::new())?;
    }
}

fn answer(
    request: &httparse::Request<'_, '_>,
    endpoint: &Endpoint,
    routes: &Routes<'_>,
) -> Response {
    let mut hosts =
        request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    let host = hosts.next().filter(|_| hosts.next().is_none());
    let path = request.path.and_then(|target| target.split('?').next());
    // Scrapers and probes come by any name, and get no command line or object's name.
    let is_for_machines = matches!(path, Some("/metrics" | "/healthz"));
    if !is_for_machines
        && !host.is_some_and(|host| endpoint.answers_to(&String::from_utf8_lossy(host.value)))
    {
        let why = "Unknown Host. Use an IP address, localhost, or the name given to --http.";
        return Response::refusal("403 Forbidden", why);
    }
    if !matches!(request.method, Some("GET" | "HEAD")) {
        return Response::refusal("405 Method Not Allowed", "The dashboard is read-only.");
    }
    path.and_then(routes)
        .unwrap_or_else(|| Response::refusal("404 Not Found", "Try /, /metrics or /healthz."))
}
