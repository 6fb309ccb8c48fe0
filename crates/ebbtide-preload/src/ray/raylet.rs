//! What the raylet's file says of it.

use alloc::vec::Vec;
use core::ops::Range;

use object::elf::{FileHeader64, PT_GNU_RELRO, SHT_SYMTAB};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, SectionIndex};

use super::doubt::{Doubt, NEWEST, OLDEST};

const VERSION: &str = "_ZL11kRayVersion";
const VTABLE: &str = "_ZTVN6plasma15PlasmaAllocatorE";
const STORE_START: &str = "_ZN6plasma12_GLOBAL__N_118initial_region_ptrE";
const STORE_BYTES: &str = "_ZN6plasma12_GLOBAL__N_119initial_region_sizeE";
/// The state of the dlmalloc whose ways the books rely on, and its size.
const DLMALLOC: (&str, u64) = ("_ZN6plasmaL4_gm_E", 936);
/// The table holds an offset, the type and two destructors, and then these.
const METHODS: [&str; 6] = [
    "_ZN6plasma15PlasmaAllocator8AllocateEm",
    "_ZN6plasma15PlasmaAllocator16FallbackAllocateEm",
    "_ZN6plasma15PlasmaAllocator4FreeENS_10AllocationE",
    "_ZNK6plasma15PlasmaAllocator17GetFootprintLimitEv",
    "_ZNK6plasma15PlasmaAllocator9AllocatedEv",
    "_ZNK6plasma15PlasmaAllocator17FallbackAllocatedEv",
];
const FIRST_METHOD_OFFSET: u64 = 32;
/// What Ray's proposal for trimming calls its class.
const OWN_TRIMMER: &str = "PhysicalPageTrimmer";

/// Addresses as they are in the file.
pub(super) struct Raylet {
    pub entry: u64,
    /// Where the allocator's virtual table has `methods`.
    pub slots: u64,
    pub methods: [u64; METHODS.len()],
    /// Two variables, which say where the store is mapped once it is.
    pub store_start: u64,
    pub store_bytes: u64,
}

impl Raylet {
    pub(super) fn read(file: &[u8]) -> Result<Self, Doubt> {
        let malformed = |_| Doubt::Layout;
        let header = FileHeader64::<LE>::parse(file).map_err(malformed)?;
        let sections = header.sections(LE, file).map_err(malformed)?;
        let table = sections.symbols(LE, file, SHT_SYMTAB).map_err(malformed)?;
        let ours = table.iter().filter_map(|symbol| {
            let name = str::from_utf8(table.symbol_name(LE, symbol).ok()?).ok()?;
            (name.contains("plasma") || name == VERSION).then_some((name, symbol))
        });
        let ours: Vec<_> = ours.collect();
        let find = |wanted: &'static str| {
            let found = ours.iter().find(|(name, _)| *name == wanted);
            found.map(|(_, symbol)| *symbol).ok_or(Doubt::Symbol(wanted))
        };

        let version = find(VERSION)?;
        let section = SectionIndex(version.st_shndx(LE).into());
        let section = sections.section(section).map_err(malformed)?;
        let start = version.st_value(LE).wrapping_sub(section.sh_addr(LE));
        let text = section.data(LE, file).map_err(malformed)?;
        let text = usize::try_from(start).ok().and_then(|start| text.get(start..));
        let text = text.and_then(|text| core::ffi::CStr::from_bytes_until_nul(text).ok());
        check_version(text.and_then(|text| text.to_str().ok()).ok_or(Doubt::Layout)?)?;
        if ours.iter().any(|(name, _)| name.contains(OWN_TRIMMER)) {
            return Err(Doubt::OwnTrimming);
        }

        let sized = |name, bytes: u64| {
            let symbol = find(name)?;
            let start = symbol.st_value(LE);
            let is_right = symbol.st_size(LE) == bytes;
            is_right.then(|| start..start.saturating_add(bytes)).ok_or(Doubt::Layout)
        };
        sized(DLMALLOC.0, DLMALLOC.1)?;
        let vtable = sized(VTABLE, FIRST_METHOD_OFFSET + 8 * METHODS.len() as u64)?;
        let segments = header.program_headers(LE, file).map_err(malformed)?;
        if !segments.iter().any(|segment| is_made_read_only(segment, &vtable)) {
            return Err(Doubt::Layout);
        }
        let mut methods = [0; METHODS.len()];
        for (address, name) in methods.iter_mut().zip(METHODS) {
            *address = find(name)?.st_value(LE);
        }
        Ok(Self {
            entry: header.e_entry(LE),
            slots: vtable.start + FIRST_METHOD_OFFSET,
            methods,
            store_start: sized(STORE_START, 8)?.start,
            store_bytes: sized(STORE_BYTES, 8)?.start,
        })
    }
}

/// Whether the loader protects all the pages of `range`, as they will be again after the patch.
fn is_made_read_only(segment: &object::elf::ProgramHeader64<LE>, range: &Range<u64>) -> bool {
    let start = segment.p_vaddr(LE);
    let end = start.saturating_add(segment.p_memsz(LE));
    segment.p_type(LE) == PT_GNU_RELRO && start <= range.start && range.end <= end - end % 4096
}

/// A release has three numbers. Nightly builds and forks add letters.
fn check_version(text: &str) -> Result<(), Doubt> {
    let mut numbers = text.split('.').map(|number| number.parse().ok());
    match [(); 4].map(|()| numbers.next()) {
        [Some(Some(major)), Some(Some(minor)), Some(Some(_)), None]
            if (OLDEST..=NEWEST).contains(&[major, minor]) =>
        {
            Ok(())
        }
        _ => Err(Doubt::Version { version: text.try_into().unwrap_or_default() }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tested_releases_pass() {
        for version in ["2.9.3", "2.10.0", "2.61.1"] {
            assert_eq!(check_version(version), Ok(()));
        }
        for version in ["2.8.1", "2.62.0", "3.0.0.dev0", "2.47.0rc1", "2.47", ""] {
            assert_eq!(
                check_version(version),
                Err(Doubt::Version { version: version.try_into().unwrap() })
            );
        }
    }

    #[test]
    fn another_program_is_no_raylet() {
        let this = std::fs::read("/proc/self/exe").unwrap();
        assert_eq!(Raylet::read(&this).err(), Some(Doubt::Symbol(VERSION)));
        assert_eq!(Raylet::read(&this[..1000]).err(), Some(Doubt::Layout));
    }
}
