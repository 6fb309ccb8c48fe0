//! Sizes as Kubernetes writes them.

use std::fmt;
use std::str::FromStr;

use ebbtide::Size;

/// Anything less is a slip of the unit, and Kubernetes takes zero for no limit at all.
pub(super) const LEAST_BYTES: u64 = 1 << 20;

const UNITS: [(&str, u64); 12] = [
    ("Ei", 1 << 60),
    ("Pi", 1 << 50),
    ("Ti", 1 << 40),
    ("Gi", 1 << 30),
    ("Mi", 1 << 20),
    ("E", 1_000_000_000_000_000_000),
    ("P", 1_000_000_000_000_000),
    ("T", 1_000_000_000_000),
    ("G", 1_000_000_000),
    ("M", 1_000_000),
    ("Ki", 1 << 10),
    ("k", 1_000),
];

/// The `sizeLimit` of a new volume. It reads as ebbtide's sizes do, and prints as a quantity.
#[derive(Clone, Copy, Debug)]
pub struct SizeLimit {
    pub(super) bytes: u64,
}

impl FromStr for SizeLimit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('%') {
            return Err("a volume's size cannot be a percentage: write one such as 8Gi".into());
        }
        match text.parse::<Size>().map_err(|error| error.to_string())? {
            Size(bytes) if (LEAST_BYTES..1 << 63).contains(&bytes) => Ok(Self { bytes }),
            size => Err(format!("a volume's size must be from 1 MiB to under 8 EiB, not {size}")),
        }
    }
}

impl fmt::Display for SizeLimit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact = UNITS.iter().filter(|unit| self.bytes.is_multiple_of(unit.1));
        let (suffix, factor) = exact.max_by_key(|unit| unit.1).unwrap_or(&("", 1));
        write!(out, "{}{suffix}", self.bytes / factor)
    }
}

/// `None` for what the API server would reject.
pub(super) fn bytes_of(quantity: &str) -> Option<f64> {
    let is_numeric = |c: char| c.is_ascii_digit() || matches!(c, '.' | '+' | '-');
    let (number, suffix) =
        quantity.split_at(quantity.find(|c| !is_numeric(c)).unwrap_or(quantity.len()));
    let factor = match (suffix, UNITS.iter().find(|unit| unit.0 == suffix)) {
        (_, Some(unit)) => unit.1 as f64,
        ("", _) => 1.0,
        ("m", _) => 1e-3,
        ("u", _) => 1e-6,
        ("n", _) => 1e-9,
        _ => 10_f64.powi(suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    };
    Some(number.parse::<f64>().ok()? * factor).filter(|bytes| *bytes >= 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_mean_what_they_do_to_kubernetes() {
        for (text, bytes) in
            [("64Mi", 67_108_864.0), ("1.5G", 1.5e9), ("500m", 0.5), ("1e3", 1e3), ("2E", 2e18)]
        {
            assert_eq!(bytes_of(text), Some(bytes), "{text}");
        }
        for text in ["", "Gi", "1GB", "1GiB", "1gi", "1K", "1 Gi", "-1Gi", "1e", "inf", "1é"] {
            assert_eq!(bytes_of(text), None, "{text}");
        }
    }

    #[test]
    fn a_size_limit_is_printed_exactly() {
        for (text, quantity) in [
            ("512MiB", "512Mi"),
            ("1.5GiB", "1536Mi"),
            ("2 gb", "2G"),
            ("64m", "64M"),
            ("1048577", "1048577"),
        ] {
            assert_eq!(text.parse::<SizeLimit>().unwrap().to_string(), quantity);
        }
        for text in ["0", "64", "50%", "-1Gi", "lots", "9EiB"] {
            assert!(text.parse::<SizeLimit>().is_err(), "{text}");
        }
    }
}
