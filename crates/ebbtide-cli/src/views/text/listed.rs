//! A store's lists as people read them, with a mark on whatever was cut.

use ebbtide::internal::{Inventory, ListedObject};

use crate::survey::SeenStore;
use crate::wording::{joined, marked, shown};

const NOTHING: &str = "-";

pub(crate) fn name(object: &ListedObject) -> String {
    match &object.name {
        Some(name) => marked(shown(name), object.is_name_cut),
        None if object.has_name => "(hidden)".into(),
        None => NOTHING.into(),
    }
}

pub(crate) fn holders(object: &ListedObject) -> String {
    match &object.holder_pids[..] {
        [] => NOTHING.into(),
        pids => marked(joined(pids, ","), object.has_more_holders),
    }
}

/// A long origin has lost its start.
pub(crate) fn origin(object: &ListedObject) -> String {
    let Some(origin) = &object.origin else { return NOTHING.into() };
    let may_be_cut = origin.len() + size_of::<char>() > Inventory::MAX_ORIGIN_BYTES;
    marked(String::new(), may_be_cut) + &shown(origin)
}

pub(crate) fn place(object: &ListedObject) -> &'static str {
    if object.is_spilled { "disk" } else { "memory" }
}

/// What is missing from the list of its objects.
pub(crate) fn omission(store: &SeenStore) -> Option<String> {
    let (listed, all) = (store.objects().len(), store.stats.as_ref().ok()?.objects);
    match store.inventory {
        None => Some("it has not given its lists".into()),
        Some(_) => (listed == Inventory::MAX_OBJECTS && all > listed as u64)
            .then(|| format!("only the largest {listed} of its {all} objects are listed")),
    }
}
