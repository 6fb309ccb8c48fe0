//! Walking a manifest's data without forgetting the way back.

use std::iter;
use std::rc::Rc;

use serde::Serialize;
use serde_json::Value;

use super::Malformed;

/// One step of a path from a document's root.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Step {
    Key(String),
    Index(usize),
}

/// A value, and where it is. As in Kubernetes, a null is the same as nothing.
#[derive(Clone)]
pub(super) struct Place<'a> {
    pub value: &'a Value,
    from: Option<Rc<(Place<'a>, Step)>>,
}

impl<'a> Place<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, from: None }
    }

    fn child(&self, step: Step, value: &'a Value) -> Self {
        Self { value, from: Some(Rc::new((self.clone(), step))) }
    }

    pub fn get(&self, key: &str) -> Option<Self> {
        let value = self.value.get(key).filter(|value| !value.is_null())?;
        Some(self.child(Step::Key(key.into()), value))
    }

    pub fn text(&self, key: &str) -> Option<&'a str> {
        self.value.get(key)?.as_str()
    }

    /// Kubernetes reads YAML 1.1, which has many words for it.
    pub fn is_true(&self, key: &str) -> bool {
        let means_true = |text: &str| matches!(&*text.to_lowercase(), "true" | "yes" | "y" | "on");
        self.value[key] == true || self.text(key).is_some_and(means_true)
    }

    /// The key that this is the value of.
    pub fn key(&self) -> Option<&str> {
        match &self.from.as_ref()?.1 {
            Step::Key(key) => Some(key),
            Step::Index(_) => None,
        }
    }

    pub fn children(&self) -> Vec<Self> {
        match self.value {
            Value::Array(items) => {
                items.iter().enumerate().map(|(i, item)| self.child(Step::Index(i), item)).collect()
            }
            Value::Object(entries) => entries.keys().filter_map(|key| self.get(key)).collect(),
            _ => Vec::new(),
        }
    }

    /// Follows keys joined by dots. `*` is every child, and `*End` every key with that ending.
    pub fn select(&self, pattern: &str) -> Vec<Self> {
        pattern.split('.').fold(vec![self.clone()], |places, part| match part.strip_prefix('*') {
            None => places.iter().filter_map(|place| place.get(part)).collect(),
            Some(ending) => (places.iter().flat_map(Self::children))
                .filter(|child| child.key().unwrap_or_default().ends_with(ending))
                .collect(),
        })
    }

    /// The items of a list that, if it is there, must hold mappings.
    pub fn mappings(&self, key: &str) -> Result<Vec<Self>, Malformed> {
        let Some(list) = self.get(key) else { return Ok(Vec::new()) };
        if !list.value.is_array() {
            return Err(list.malformed(format!("`{key}` must be a list")));
        }
        let items = list.children();
        match items.iter().find(|item| !item.value.is_object()) {
            Some(item) => Err(item.malformed(format!("each item of `{key}` must be a mapping"))),
            None => Ok(items),
        }
    }

    /// This place, its parent, and so on.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |place| Some(&place.from.as_ref()?.0))
    }

    pub fn path(&self) -> Vec<Step> {
        let mut path: Vec<_> =
            self.lineage().filter_map(|place| Some(place.from.as_ref()?.1.clone())).collect();
        path.reverse();
        path
    }

    pub fn malformed(&self, problem: impl Into<String>) -> Malformed {
        Malformed { path: self.path(), problem: problem.into() }
    }
}
