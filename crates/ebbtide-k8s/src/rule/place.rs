//! Walking a manifest's data without forgetting the way back.

use std::iter;
use std::rc::Rc;

use crate::tree::{Node, Step};

/// Data that Kubernetes would not take, where the rule has to read it.
#[derive(Debug)]
pub struct Malformed {
    /// Where it is, from the document's root.
    pub path: Vec<Step>,
    /// What is wrong there.
    pub problem: String,
}

/// A value, and where it is. As in Kubernetes, a null is the same as nothing.
#[derive(Clone)]
pub(super) struct Place<'a> {
    pub value: &'a Node,
    from: Option<Rc<(Place<'a>, Step)>>,
}

impl<'a> Place<'a> {
    pub fn root(value: &'a Node) -> Self {
        Self { value, from: None }
    }

    fn child(&self, step: Step, value: &'a Node) -> Self {
        Self { value, from: Some(Rc::new((self.clone(), step))) }
    }

    pub fn get(&self, key: &str) -> Option<Self> {
        let value = Some(&self.value[key]).filter(|value| !value.is_null())?;
        Some(self.child(Step::Key(key.into()), value))
    }

    pub fn text(&self, key: &str) -> Option<&'a str> {
        self.value[key].text()
    }

    /// Kubernetes reads YAML 1.1, which has many words for it.
    pub fn is_true(&self, key: &str) -> bool {
        let means_true = |text: &str| matches!(&*text.to_lowercase(), "true" | "yes" | "y" | "on");
        self.text(key).is_some_and(means_true)
    }

    /// The key that this is the value of.
    pub fn key(&self) -> Option<&str> {
        match &self.from.as_ref()?.1 {
            Step::Key(key) => Some(key),
            Step::Index(_) => None,
        }
    }

    pub fn children(&self) -> impl Iterator<Item = Self> {
        let items = self.value.items().iter().enumerate();
        let entries = self.value.entries().into_iter().filter(|(_, value)| !value.is_null());
        let items = items.map(|(index, item)| self.child(Step::Index(index), item));
        items.chain(entries.map(|(key, value)| self.child(Step::Key(key.into()), value)))
    }

    /// The nearest thing around it that has a kind, or that a List gives one.
    pub fn object(&self) -> Option<&Self> {
        let is_item =
            |place: &Self| place.lineage().nth(1).is_some_and(|list| list.key() == Some("items"));
        self.lineage().find(|place| place.text("kind").is_some() || is_item(place))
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
        if !list.value.is_list() {
            return Err(list.malformed(format!("`{key}` must be a list")));
        }
        let items: Vec<_> = list.children().collect();
        match items.iter().find(|item| item.value.mapping().is_none()) {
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
