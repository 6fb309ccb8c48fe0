//! A size as people read it. `units` parses one.

use std::fmt;

/// A number of bytes that parses from and prints as text.
///
/// ```
/// use ebbtide::Size;
/// assert_eq!("1.5GiB".parse::<Size>()?, Size(3 << 29));
/// assert_eq!("2 gb".parse::<Size>()?, Size(2_000_000_000));
/// assert_eq!(Size(3 << 29).to_string(), "1.5 GiB");
/// # Ok::<(), ebbtide::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.max(1).ilog2() / 10;
        let number = format!("{:.1}", self.0 as f64 / (1u64 << (10 * power)) as f64);
        f.pad(&format!("{} {}", number.trim_end_matches(".0"), units[power as usize]))
    }
}
