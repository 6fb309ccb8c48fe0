//! Finding the containers that the search for pods has passed by, so as to say so.

use std::collections::HashSet;

use super::kinds::{Found, is_only_data};
use super::place::Place;
use crate::tree::Node;

/// The first such place in each object.
pub(super) fn containers_besides<'a>(root: &Place<'a>, found: &[Found<'a>]) -> Vec<Place<'a>> {
    let known = found.iter().map(|found| match found {
        Found::Pod(pod) => std::ptr::from_ref(pod.spec.value),
        Found::Elsewhere(object, _) => std::ptr::from_ref(object.value),
    });
    let mut places = Vec::new();
    search(root, &known.collect(), &mut places);
    places
}

fn search<'a>(place: &Place<'a>, known: &HashSet<*const Node>, places: &mut Vec<Place<'a>>) {
    let node = place.value;
    if known.contains(&std::ptr::from_ref(node))
        || is_only_data(place)
        || matches!(place.key(), Some("status" | "metadata" | "templateDefaults"))
    {
        return;
    }
    let has_containers = node["image"].text().is_some()
        || node["containers"].items().iter().any(|item| item.mapping().is_some());
    if !has_containers {
        place.children().for_each(|child| search(&child, known, places));
    } else if places.last().is_none_or(|last| !is_same_object(last, place)) {
        places.push(place.clone());
    }
}

fn is_same_object(a: &Place, b: &Place) -> bool {
    let start = |place: &Place| place.object().map(|object| object.value.start);
    start(a) == start(b)
}
