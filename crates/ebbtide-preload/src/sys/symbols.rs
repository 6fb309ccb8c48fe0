//! `dlsym(RTLD_NEXT, name)`, without `dlsym`.
//!
//! That function takes a lock and may allocate, so it deadlocks in an allocator that is starting,
//! and before glibc 2.34 it is in a library that most programs lack. This reads the loader's list
//! and the libraries' hash tables, which do not change for those that were loaded at the start.
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_void};
use core::ptr::NonNull;

use libc::Elf64_Sym;

const DT_HASH: i64 = 4;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_GNU_HASH: i64 = 0x6fff_fef5;
const DT_VERSYM: i64 = 0x6fff_fff0;
const STT_FUNC: u8 = 2;
/// Marks a version that is kept only for programs that were linked long ago.
const VERSION_IS_OLD: u16 = 0x8000;

/// The public head of `struct r_debug`.
#[repr(C)]
struct Loader {
    version: i32,
    first: *const Library,
}

/// The public head of `struct link_map`.
#[repr(C)]
struct Library {
    base: usize,
    name: *const c_char,
    dynamic: *const Dynamic,
    next: *const Library,
}

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

/// Each C library has its own name for the loader's list. The other is null.
#[repr(C)]
struct Anchors {
    glibc: *const Loader,
    musl: *const *const Loader,
    own_dynamic: *const Dynamic,
}

// Stable Rust has no other way to name a symbol that may be missing.
core::arch::global_asm!(
    ".weak _r_debug, _dl_debug_addr, _DYNAMIC",
    ".pushsection .data.rel.ro.ebbtide_anchors, \"aw\"",
    ".balign 8",
    ".globl ebbtide_anchors",
    ".hidden ebbtide_anchors",
    "ebbtide_anchors: .quad _r_debug, _dl_debug_addr, _DYNAMIC",
    ".popsection",
);

unsafe extern "C" {
    safe static ebbtide_anchors: Anchors;
}

/// The function of that name in the first library after this one that has it.
pub fn next(name: &CStr) -> Option<NonNull<c_void>> {
    let Anchors { glibc, musl, own_dynamic } = ebbtide_anchors;
    // SAFETY: the loader filled these in before any of our code ran. Libraries that were loaded
    // at the start, as the C library was, come first in its list and are never unloaded.
    unsafe {
        let loader = glibc.as_ref().or_else(|| musl.as_ref()?.as_ref())?;
        core::iter::successors(loader.first.as_ref(), |library| library.next.as_ref())
            .skip_while(|library| library.dynamic != own_dynamic)
            .skip(1)
            .find_map(|library| library.function(name))
    }
}

/// As opposed to musl.
pub(crate) fn is_glibc() -> bool {
    !ebbtide_anchors.glibc.is_null()
}

impl Library {
    /// # Safety
    /// The library must stay loaded, and `T` be what `tag` points to.
    unsafe fn table<T>(&self, tag: i64) -> Option<*const T> {
        let first = NonNull::new(self.dynamic.cast_mut())?;
        // SAFETY: the entries go on up to one whose tag is zero.
        let entries = (0..).map(|index| unsafe { first.add(index).as_ref() });
        let value = entries.take_while(|entry| entry.tag != 0).find(|e| e.tag == tag)?.value;
        // glibc makes these absolute where it may write them, and musl never does.
        Some(if value < self.base { self.base + value } else { value } as *const T)
    }

    /// # Safety
    /// The library must stay loaded.
    unsafe fn function(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the tables have the layouts of the ELF standard, and the loader itself follows
        // the same indices through them.
        unsafe {
            let symbols = self.table::<Elf64_Sym>(DT_SYMTAB)?;
            let names = self.table::<c_char>(DT_STRTAB)?;
            let versions = self.table::<u16>(DT_VERSYM);
            let mut found = None;
            let consider = |index: usize| {
                let symbol = &*symbols.add(index);
                let is_old = versions.is_some_and(|all| *all.add(index) & VERSION_IS_OLD != 0);
                if symbol.st_shndx != 0
                    && symbol.st_info & 0xf == STT_FUNC
                    && !(is_old && found.is_some())
                    && CStr::from_ptr(names.add(symbol.st_name as usize)) == name
                {
                    found = usize::try_from(symbol.st_value).ok();
                }
            };
            match self.table::<u32>(DT_GNU_HASH) {
                Some(table) => each_in_bucket(table, name, consider),
                None => (0..*self.table::<u32>(DT_HASH)?.add(1) as usize).for_each(consider),
            }
            NonNull::new((self.base + found?) as *mut c_void)
        }
    }
}

/// # Safety
/// `table` must be a loaded library's `DT_GNU_HASH`.
unsafe fn each_in_bucket(table: *const u32, name: &CStr, mut visit: impl FnMut(usize)) {
    let step = |hash: u32, byte: &u8| hash.wrapping_mul(33).wrapping_add(u32::from(*byte));
    let hash = name.to_bytes().iter().fold(5381, step);
    // SAFETY: four words of header, a filter of 64-bit words, the buckets, and then a hash for
    // each symbol from `first` on, whose lowest bit ends a bucket.
    unsafe {
        let [count, first, filter_words] = table.cast::<[u32; 3]>().read().map(|n| n as usize);
        let buckets = table.add(4 + 2 * filter_words);
        let Some(bucket) = (hash as usize).checked_rem(count) else { return };
        let start = *buckets.add(bucket) as usize;
        if start == 0 || start < first {
            return;
        }
        for index in start.. {
            let entry = *buckets.add(count + index - first);
            if entry | 1 == hash | 1 {
                visit(index);
            }
            if entry & 1 != 0 {
                break;
            }
        }
    }
}
