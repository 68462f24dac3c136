//! Collects the tensors of a module under their paths.

use super::Module;
use crate::error::{Result, bail};
use crate::tensor::{Edge, Raw};
use std::collections::{HashMap, HashSet};
use std::fmt::{Display, Write};

/// What [`Module::visit`] shows its fields to.
pub struct Visitor {
    path: String,
    tensors: Vec<(String, Raw)>,
}

/// What [`Module::visit_mut`] lends its fields to.
pub struct VisitorMut<'a> {
    path: String,
    pub(super) tensors: Vec<(String, &'a mut Raw)>,
    /// What every [`Training`](super::Training) flag is to become.
    pub(super) training: Option<bool>,
    /// If the module is a stand-in for another, the keys of the tensors that it gets from elsewhere.
    replaced: Option<HashSet<String>>,
}

/// Appends a name to a path, and returns the length to cut it back to.
fn enter(path: &mut String, name: &dyn Display) -> usize {
    let outer = path.len();
    let dot = if outer == 0 { "" } else { "." };
    write!(path, "{dot}{name}").expect("a name can be written");
    if path.len() == outer + dot.len() {
        path.truncate(outer);
    }
    outer
}

impl Visitor {
    /// Visits a tensor or a module under `name`. An empty name adds nothing to the keys.
    pub fn field(&mut self, name: impl Display, field: &(impl Module + ?Sized)) {
        let outer = enter(&mut self.path, &name);
        field.visit(self);
        self.path.truncate(outer);
    }

    pub(super) fn tensor(&mut self, raw: Raw) {
        self.tensors.push((self.path.clone(), raw));
    }
}

impl<'a> VisitorMut<'a> {
    /// Visits a tensor or a module under `name`. An empty name adds nothing to the keys.
    pub fn field(&mut self, name: impl Display, field: &'a mut (impl Module + ?Sized)) {
        let outer = enter(&mut self.path, &name);
        field.visit_mut(self);
        self.path.truncate(outer);
    }

    pub(super) fn tensor(&mut self, raw: &'a mut Raw) {
        self.tensors.push((self.path.clone(), raw));
    }

    pub(super) fn new(training: Option<bool>) -> Self {
        VisitorMut { path: String::new(), tensors: Vec::new(), training, replaced: None }
    }

    pub(super) fn replacing(keys: HashSet<String>) -> Self {
        VisitorMut { replaced: Some(keys), ..VisitorMut::new(None) }
    }

    /// Whether the field that is being visited is to stand for the one that it was cloned from.
    pub(super) fn stands_in(&self) -> bool {
        self.replaced.as_ref().is_some_and(|keys| !keys.contains(&self.path))
    }
}

/// Every tensor field, in order.
pub fn tensors(module: &(impl Module + ?Sized)) -> Vec<(String, Raw)> {
    let mut visitor = Visitor { path: String::new(), tensors: Vec::new() };
    module.visit(&mut visitor);
    visitor.tensors
}

/// Every tensor field, in order.
pub fn tensors_mut(module: &mut (impl Module + ?Sized)) -> Vec<(String, &mut Raw)> {
    let mut visitor = VisitorMut::new(None);
    module.visit_mut(&mut visitor);
    visitor.tensors
}

/// The leaf that a field holds.
pub fn leaf(raw: &Raw) -> Option<&Edge> {
    raw.origin.as_ref().filter(|edge| edge.is_leaf())
}

/// Keeps the first field that holds each leaf.
pub fn parameters(mut tensors: Vec<(String, Raw)>) -> Vec<(String, Raw)> {
    let mut seen = HashSet::new();
    tensors.retain(|(_, raw)| leaf(raw).is_some_and(|leaf| seen.insert(leaf.identity())));
    tensors
}

/// Refuses two fields with one path, since one would hide the other.
pub fn check_paths<F>(op: &str, tensors: &[(String, F)]) -> Result<()> {
    let mut seen = HashSet::with_capacity(tensors.len());
    match tensors.iter().find(|(path, _)| !seen.insert(path)) {
        Some((path, _)) => bail!(Index, "{op}: two fields of the module have the key {path:?}; rename one"),
        None => Ok(()),
    }
}

/// The fields that hold one leaf, or one field that holds none.
pub type Tied<'a> = Vec<(String, &'a mut Raw)>;

/// Groups the fields by leaf, in the order of each group's first.
pub fn tie<'a>(op: &str, tensors: Vec<(String, &'a mut Raw)>) -> Result<Vec<Tied<'a>>> {
    check_paths(op, &tensors)?;
    let (mut groups, mut places) = (Vec::<Tied>::new(), HashMap::new());
    for field in tensors {
        let place = leaf(field.1).map_or(groups.len(), |leaf| *places.entry(leaf.identity()).or_insert(groups.len()));
        match groups.get_mut(place) {
            Some(group) => group.push(field),
            None => groups.push(vec![field]),
        }
    }
    Ok(groups)
}
