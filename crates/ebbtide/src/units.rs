//! Sizes and durations as people write them.

use std::str::FromStr;
use std::time::Duration;

use ebbtide_memory::Gauge;
use serde::{Deserialize, Serialize};

use crate::excerpt::excerpt;
use crate::{Error, Result, Size};

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_numeric = |c: char| c.is_ascii_digit() || c == '.' || c == '_';
        let trimmed = text.trim();
        let (number, unit) =
            trimmed.split_at(trimmed.find(|c| !is_numeric(c)).unwrap_or(trimmed.len()));
        let unit = unit.trim_start();
        let has_digits = number.contains(|c: char| c.is_ascii_digit());
        let number = if number.starts_with('.') { format!("0{number}") } else { number.into() };
        let bytes = if !has_digits {
            None
        } else if unit == "%" {
            let percent = number.parse::<f64>().ok().filter(|percent| *percent <= 100.0);
            percent.map(|p| percent_of(Gauge::of_this_process().capacity_bytes(), p))
        } else if is_unit(unit) {
            parse_size::parse_size(format!("{number}{unit}")).ok()
        } else {
            None
        };
        bytes.map(Self).ok_or_else(|| {
            Error::InvalidInput(format!(
                "{:?} is not a size. Write a number and a unit, such as 512MiB, 1.5GiB, 2G or 50%.",
                excerpt(text)
            ))
        })
    }
}

/// Checked here, because `parse_size` would take the `e` of `4eG` for an exponent.
fn is_unit(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let text = text.strip_suffix('b').unwrap_or(&text);
    text.is_empty()
        || matches!(text.strip_suffix('i').unwrap_or(text), "k" | "m" | "g" | "t" | "p" | "e")
}

/// How long freed memory stays warm before it goes back to the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Retain {
    /// About 2 s, and up to 60 s for demand that has come back before.
    #[default]
    Adaptive,
    /// For this long after its last use.
    For(Duration),
    /// Until it is trimmed, or its room is needed.
    Forever,
}

impl Retain {
    /// The time in milliseconds, unless it adapts.
    #[doc(hidden)]
    pub fn fixed_ms(self) -> Option<u64> {
        match self {
            Self::Adaptive => None,
            Self::For(duration) => Some(millis(duration)),
            Self::Forever => Some(u64::MAX),
        }
    }
}

impl FromStr for Retain {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "adaptive" => Ok(Self::Adaptive),
            "forever" => Ok(Self::Forever),
            _ => parse_duration(text).map(Self::For).map_err(|_| {
                Error::InvalidInput(format!(
                    "{:?} is not a retention. Write 0, a duration such as 30s, forever or adaptive.", excerpt(text)
                ))
            }),
        }
    }
}

/// A percentage would be of the machine's memory, which nobody means for a disk.
pub fn parse_disk_size(text: &str) -> Result<Size> {
    match text.contains('%') {
        true => Err(Error::InvalidInput(format!(
            "{:?} is not a size of disk. Write one such as 100GiB.",
            excerpt(text)
        ))),
        false => text.parse(),
    }
}

/// Reads `90`, `1.5s`, `250ms` or `2 min`. A bare number is in seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let duration = match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // Lower case, or "5M" would mean five months.
        Err(_) => humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok(),
    };
    duration.ok_or_else(|| {
        Error::InvalidInput(format!(
            "{:?} is not a duration. Write 30s, 250ms or 5m.",
            excerpt(text)
        ))
    })
}

/// Loses nothing, since the crate builds for 64 bits only.
#[inline]
#[allow(clippy::cast_possible_truncation)]
pub(crate) const fn to_usize(number: u64) -> usize {
    number as usize
}

/// For a number of which only the low half matters.
#[inline]
pub(crate) const fn low_half(number: u64) -> u32 {
    let [a, b, c, d, ..] = number.to_le_bytes();
    u32::from_le_bytes([a, b, c, d])
}

#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
fn percent_of(bytes: u64, percent: f64) -> u64 {
    (bytes as f64 * percent / 100.0) as u64
}

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        for (text, bytes) in [
            ("512MiB", 512 * MIB),
            ("512Mi", 512 * MIB),
            (" 512 mib\n", 512 * MIB),
            ("512\u{a0}MiB", 512 * MIB),
            ("2G", 2_000_000_000),
            ("2 gb", 2_000_000_000),
            (".5GiB", GIB / 2),
            ("1_000_000", 1_000_000),
            ("100B", 100),
            ("1E", 1_000_000_000_000_000_000),
            ("1EiB", 1 << 60),
        ] {
            assert_eq!(text.parse::<Size>().unwrap(), Size(bytes), "{text:?}");
        }
        let capacity = Gauge::of_this_process().capacity_bytes();
        assert_eq!("50 %".parse::<Size>().unwrap(), Size(capacity / 2));
    }

    #[test]
    fn mistyped_sizes_are_refused_by_name() {
        for text in [
            "", ".", "MiB", "-1G", "1,5GiB", "1 2G", "12MiBs", "1.2.3G", "101%", "99EiB", "4eG",
            "4EEi",
        ] {
            let error = text.parse::<Size>().expect_err(text).to_string();
            assert!(error.contains(&format!("{text:?}")), "{error}");
        }
    }

    #[test]
    fn retention_settings() {
        let seconds = |n| Retain::For(Duration::from_secs(n));
        for (text, retain) in
            [("0", seconds(0)), ("5M", seconds(300)), ("Forever", Retain::Forever)]
        {
            assert_eq!(text.parse::<Retain>().unwrap(), retain);
        }
        assert!(["-1", "nan", "soon"].iter().all(|text| text.parse::<Retain>().is_err()));
    }
}
