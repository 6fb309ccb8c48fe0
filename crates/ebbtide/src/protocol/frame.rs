//! Framing. Each side opens with `EBBT` and its version, in a form that no version will change.
//! Messages follow, each a 32-bit length and a postcard body.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{MAX_MESSAGE_BYTES, VERSION};
use crate::{Error, Result};

pub(crate) const GREETING: [u8; 8] = {
    let [a, b, c, d] = VERSION.to_le_bytes();
    [b'E', b'B', b'B', b'T', a, b, c, d]
};

pub(crate) fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(malformed)?;
    let body_bytes = u32::try_from(within_limit(frame.len() - 4)?).unwrap_or(u32::MAX);
    frame[..4].copy_from_slice(&body_bytes.to_le_bytes());
    Ok(frame)
}

/// Bytes received and not yet understood.
#[derive(Debug, Default)]
pub(crate) struct Inbox {
    pub(crate) bytes: Vec<u8>,
    greeted: bool,
}

impl Inbox {
    /// The next message, once all of it has arrived.
    pub(crate) fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if !self.greeted {
            let Some(greeting) = self.bytes.first_chunk() else { return Ok(None) };
            check_greeting(*greeting)?;
            self.bytes.drain(..GREETING.len());
            self.greeted = true;
        }
        let Some((length, rest)) = self.bytes.split_first_chunk() else { return Ok(None) };
        let body_bytes = within_limit(u32::from_le_bytes(*length) as usize)?;
        let Some(body) = rest.get(..body_bytes) else { return Ok(None) };
        let message = postcard::from_bytes(body).map_err(malformed)?;
        self.bytes.drain(..4 + body_bytes);
        Ok(Some(message))
    }
}

fn check_greeting(greeting: [u8; 8]) -> Result<()> {
    match greeting {
        GREETING => Ok(()),
        [b'E', b'B', b'B', b'T', version @ ..] => Err(Error::Protocol(format!(
            "the other side speaks protocol version {}, and this side {VERSION}. \
             Use the same release of ebbtide for the store and its clients.",
            u32::from_le_bytes(version)
        ))),
        _ => Err(Error::Protocol("the other side of the socket is not ebbtide".into())),
    }
}

fn within_limit(bytes: usize) -> Result<usize> {
    match bytes {
        ..=MAX_MESSAGE_BYTES => Ok(bytes),
        _ => Err(Error::Protocol(format!(
            "a message of {bytes} bytes exceeds the limit of {MAX_MESSAGE_BYTES}"
        ))),
    }
}

fn malformed(error: postcard::Error) -> Error {
    Error::Protocol(format!("malformed message: {error}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::Request;

    #[test]
    fn a_message_may_arrive_a_byte_at_a_time() {
        let stream = [&GREETING[..], &encode(&"hello").unwrap()].concat();
        let mut inbox = Inbox::default();
        let received = stream.into_iter().filter_map(|byte| {
            inbox.bytes.push(byte);
            inbox.next::<String>().unwrap()
        });
        assert_eq!(received.collect::<Vec<_>>(), ["hello"]);
    }

    proptest! {
        #[test]
        fn any_whole_frame_is_a_message_or_an_error(body: Vec<u8>) {
            let bytes = [&GREETING[..], &u32::try_from(body.len()).unwrap().to_le_bytes(), &body].concat();
            let mut inbox = Inbox { bytes, greeted: false };
            prop_assert!(!matches!(inbox.next::<Request>(), Ok(None)));
        }
    }
}
