//! What must hold of this crate's parsers, whatever they are given. Each function panics if it
//! does not. They exist only in tests and for the fuzzers in `fuzz/`.
#![allow(clippy::unwrap_used)]

use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::IntoBytes;

use crate::excerpt::excerpt;
use crate::format::{ArrayHeader, Contents, Layout};
use crate::keeper::mischief::{Setting, endure};
use crate::protocol::{Address, GREETING, Inbox, MAX_MESSAGE_BYTES, Reply, Request, encode};
use crate::units::{parse_disk_size, parse_duration};
use crate::{Retain, Size};

/// A stream means the same however it is cut up, and a message is sent as it was received.
pub fn wire(input: &[u8]) {
    let [piece_bytes, flags, rest @ ..] = input else { return };
    let greeting = if flags & 1 == 0 { &GREETING[..] } else { &[] };
    let length = u32::try_from(rest.len()).unwrap().to_le_bytes();
    let stream = [greeting, if flags & 2 == 0 { &length } else { &[] }, rest].concat();
    let receive = if flags & 4 == 0 { receive::<Request> } else { receive::<Reply> };
    let (frames, error) = receive(&stream, usize::MAX);
    assert_eq!(receive(&stream, usize::from(*piece_bytes) + 1), (frames.clone(), error));
    assert_eq!(receive(&[&GREETING, &frames.concat()[..]].concat(), usize::MAX), (frames, None));

    let address = Address::from_bytes(rest);
    assert_eq!(Address::from_bytes(&address.to_bytes()), address);
}

/// The stream's messages, encoded again, and the error that ended it.
fn receive<T: Serialize + DeserializeOwned>(
    stream: &[u8],
    piece_bytes: usize,
) -> (Vec<Vec<u8>>, Option<String>) {
    let (mut inbox, mut frames) = (Inbox::default(), Vec::new());
    for piece in stream.chunks(piece_bytes) {
        inbox.bytes.extend(piece);
        while let Some(message) = inbox.next::<T>().transpose() {
            match message {
                Ok(message) => frames.push(encode(&message).unwrap()),
                Err(error) => return (frames, Some(error.to_string())),
            }
        }
        assert!(inbox.bytes.len() < 4 + MAX_MESSAGE_BYTES, "the inbox grows without end");
    }
    (frames, None)
}

/// The keeper keeps its books and answers, whatever members send and write into the table.
pub fn table(input: &[u8]) {
    let [setting, rest @ ..] = input else { return };
    let mut rest = rest;
    // Bytes that are no step are skipped, so that one change does not void all that follows.
    let mischief = std::iter::from_fn(|| {
        let (step, after) =
            (0..rest.len()).find_map(|at| postcard::take_from_bytes(&rest[at..]).ok())?;
        rest = after;
        Some(step)
    });
    endure(Setting(*setting), mischief);
}

/// A header that is accepted can be written again, and an array that is accepted can be read.
pub fn layout(input: &[u8]) {
    let mut words = vec![0u64; input.len().div_ceil(8)];
    words.as_mut_bytes()[..input.len()].copy_from_slice(input);
    if let Ok(layout) = Layout::read(&words.as_bytes()[..input.len()]) {
        assert!(layout.data.start.is_multiple_of(64) && layout.data.end <= input.len());
        if let Contents::Array(array) = layout.contents {
            assert_eq!(Some(layout.data.len() as u64), plain_size(array));
        }
        assert_reads_back(&layout);
    }

    let [first, shape @ ..] = &words[..] else { return };
    let dtype = first.as_bytes()[1..].split(|byte| *byte == 0).next().unwrap();
    let array = ArrayHeader { dtype, shape, fortran_order: first & 1 == 1 };
    if let Ok(bytes) = array.data_bytes() {
        assert_eq!(Some(bytes as u64), plain_size(array));
        let source = std::ptr::without_provenance(input.len() * 61);
        if bytes < 1 << 17 {
            assert_reads_back(&Layout::new(Contents::Array(array), bytes).copied_from(source));
        }
    }
}

fn plain_size(array: ArrayHeader<'_>) -> Option<u64> {
    let item_bytes = std::str::from_utf8(&array.dtype[2..]).unwrap().parse().unwrap();
    array.shape.iter().try_fold(item_bytes, |bytes: u64, side| bytes.checked_mul(*side))
}

fn assert_reads_back(layout: &Layout<'_>) {
    let mut words = vec![u64::MAX; layout.data.end.div_ceil(8)];
    let object = &mut words.as_mut_bytes()[..layout.data.end];
    layout.write(&mut object[..layout.data.start]);
    assert_eq!(&Layout::read(object).unwrap(), layout);
    assert!(Layout::read(&object[..layout.data.end - 1]).is_err());
}

/// A size is its number times its unit, prints as about itself, or else is refused by name.
pub fn sizes(input: &[u8]) {
    if let Some(bytes) = input.first_chunk().map(|bytes| u64::from_le_bytes(*bytes) / 2) {
        let Size(reread) = Size(bytes).to_string().parse().unwrap();
        assert!(reread.abs_diff(bytes) <= bytes / 19, "{bytes} prints as {}", Size(bytes));
    }

    let Ok(text) = std::str::from_utf8(input) else { return };
    let outcomes = [parse_disk_size(text).err(), parse_duration(text).err()];
    for error in outcomes.into_iter().chain([text.parse::<Retain>().err()]).flatten() {
        assert!(error.to_string().contains(&format!("{:?}", excerpt(text))), "{error}");
    }
    let shouted = format!(" {}\n", text.to_ascii_uppercase());
    assert_eq!(parse_disk_size(&shouted).ok(), parse_disk_size(text).ok());
    assert_eq!(shouted.parse::<Retain>().ok(), text.parse().ok());
    if let Ok(Size(bytes)) = parse_disk_size(text) {
        let expected = plain_bytes(text);
        assert!((bytes as f64 - expected).abs() <= 1.0 + expected * 1e-9, "{text:?} is {bytes}");
    }
}

fn plain_bytes(size: &str) -> f64 {
    let size = size.replace('_', "").to_ascii_lowercase();
    let (number, unit) = size.split_at(size.find(char::is_alphabetic).unwrap_or(size.len()));
    let power = unit.chars().next().and_then(|prefix| "bkmgtpe".find(prefix)).unwrap_or(0);
    let base: f64 = if unit.contains('i') { 1024.0 } else { 1000.0 };
    number.trim().parse::<f64>().unwrap() * base.powi(power.try_into().unwrap())
}

#[test]
fn the_properties_hold_of_the_fuzzers_first_inputs() {
    let seeds = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/seeds");
    for (name, property) in
        ["wire", "table", "layout", "sizes"].into_iter().zip([wire, table, layout, sizes])
    {
        for file in seeds.join(name).read_dir().unwrap() {
            property(&std::fs::read(file.unwrap().path()).unwrap());
        }
    }
}
