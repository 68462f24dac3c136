//! From nested dicts and lists to dotted keys.

use super::objects::{Id, Object, Pickle};
use crate::io::contents::{Contents, Located, Order, Place};
use crate::io::entry::{Entry, Stored};
use crate::io::fault::{Fault, Outcome, Quoted, refuse, shorten};
use crate::io::limits::{MAX_NESTING, MAX_PICKLE_OPCODES, MAX_PICKLE_TEXT_BYTES, MAX_RANK};
use crate::io::source::{Handle, Source};
use std::sync::Arc;

/// A tensor without its name.
pub type Found = (Stored, Vec<usize>, Place);

/// How one framework pickles its tensors.
pub trait Dialect {
    fn is_tensor(&self, id: Id) -> bool;
    fn tensor(&mut self, id: Id) -> Outcome<Found>;
}

pub fn unreadable(what: &str, reason: &'static str) -> Found {
    (Stored::Unreadable { dtype: shorten(what, 100).into(), reason }, Vec::new(), Place::Nowhere)
}

pub fn sizes(pickle: &Pickle, id: Id) -> Outcome<Vec<usize>> {
    let id = pickle
        .call(id)
        .filter(|call| call.name == "Size")
        .and_then(|call| call.arguments.first().copied())
        .unwrap_or(id);
    match pickle.get(id) {
        Object::Tuple(sizes) | Object::List(sizes) if sizes.len() > MAX_RANK => {
            refuse!("it has {} axes, and the limit is {MAX_RANK}", sizes.len())
        }
        Object::Tuple(sizes) | Object::List(sizes) => sizes.iter().map(|&size| pickle.size(size)).collect(),
        _ => refuse!("the pickle is damaged: a shape or its strides are not a tuple"),
    }
}

const MODEL: &str = "a pickled model needs its Python code; save its `state_dict()` instead";
const MODULE: &str =
    "a pickled module needs its Python code; `io::Reader` reads the other tensors, or save its `state_dict()`";

/// What is not in a dict or a list is named `stem`.
pub fn flatten(pickle: &Pickle, dialect: &mut dyn Dialect, source: &Arc<Source>, stem: &str) -> Outcome<Contents> {
    // A small pickle can hold one list in many places, so the limits are checked before anything is kept.
    let mut walk = Walk { pickle, dialect, source, path: String::new(), totals: Totals::default(), contents: None };
    walk.root(stem)?;
    let Totals { tensors, skipped_model, .. } = std::mem::take(&mut walk.totals);
    if skipped_model && tensors == 0 {
        refuse!("{MODEL}");
    }
    walk.contents = Some(Contents::default());
    walk.root(stem)?;
    Ok(walk.contents.unwrap_or_default())
}

#[derive(Default)]
struct Totals {
    visits: usize,
    tensors: usize,
    values: usize,
    /// Of keys and values, in bytes.
    text: usize,
    skipped_model: bool,
}

struct Walk<'a> {
    pickle: &'a Pickle,
    dialect: &'a mut dyn Dialect,
    source: &'a Arc<Source>,
    path: String,
    totals: Totals,
    /// `None` while only counting.
    contents: Option<Contents>,
}

impl Walk<'_> {
    fn root(&mut self, stem: &str) -> Outcome<()> {
        let root = self.pickle.root;
        if self.dialect.is_tensor(root) || self.pickle.plain(root).is_some() {
            stem.clone_into(&mut self.path);
        } else if self.container(root).is_none() {
            let class = self.pickle.call(root).map(|call| format!("{}.{}", call.module, call.name));
            let class = class.map_or(String::new(), |class| format!(" of the class {}", Quoted(&class)));
            refuse!(
                "it holds a Python object{class}, not tensors; if that is a model, save its `state_dict()` instead"
            );
        }
        self.visit(root, 0)
    }

    /// The tuple, list or dict that an object is, or has the items of.
    fn container(&self, id: Id) -> Option<Id> {
        match *self.pickle.get(id) {
            Object::Tuple(_) | Object::List(_) | Object::Dict(_) => Some(id),
            Object::Call { items: Some(items), .. } => Some(items),
            Object::Call { arguments, .. } if self.pickle.call(id)?.name == "OrderedDict" => Some(arguments),
            _ => None,
        }
    }

    fn visit(&mut self, id: Id, depth: usize) -> Outcome<()> {
        let pickle = self.pickle;
        self.spend(1, 0)?;
        if depth > MAX_NESTING {
            refuse!(
                "its dicts and lists contain themselves, or are nested more deeply than the limit of {MAX_NESTING}"
            );
        }
        if self.dialect.is_tensor(id) {
            self.totals.tensors += 1;
            return self.add_tensor(&|dialect| dialect.tensor(id));
        }
        if let Some(value) = pickle.plain(id) {
            self.totals.values += 1;
            Contents::check_count(self.totals.values)?;
            self.spend(0, self.path.len() + value.len())?;
            if let Some(contents) = &mut self.contents {
                contents.metadata.insert(self.path.clone(), value.into_owned());
            }
            return Ok(());
        }
        let Some(container) = self.container(id) else {
            let Object::Call { state: Some(state), .. } = *pickle.get(id) else { return Ok(()) };
            self.spend(pickle.pairs(state).len(), 0)?;
            if pickle.field(state, "_parameters").and(pickle.field(state, "_modules")).is_none() {
                return Ok(());
            }
            self.totals.skipped_model = true;
            return self.add_tensor(&|_| Ok(unreadable("torch.nn.Module", MODULE)));
        };
        if let (Object::Call { items: None, .. }, rest) = (pickle.get(id), pickle.items(container)) {
            // Python 2 gave an `OrderedDict` a list of pairs.
            for &pair in rest.first().map_or(&[][..], |&pairs| pickle.items(pairs)) {
                let &[key, value] = pickle.items(pair) else { refuse!("the pickle is damaged: a key has no value") };
                self.descend(&self.key(key), value, depth)?;
            }
            return Ok(());
        }
        for (at, &item) in pickle.items(container).iter().enumerate() {
            self.descend(&at.to_string(), item, depth)?;
        }
        pickle.pairs(container).iter().try_for_each(|&[key, value]| self.descend(&self.key(key), value, depth))
    }

    /// The parts of a tuple are joined like nested keys. What is no number or string is `None`.
    fn key(&self, id: Id) -> String {
        let part = |&id: &Id| self.pickle.plain(id).unwrap_or("None".into());
        match self.pickle.items(id) {
            parts @ [_, ..] if parts.len() <= 8 => parts.iter().map(part).collect::<Vec<_>>().join("."),
            _ => part(&id).into_owned(),
        }
    }

    fn descend(&mut self, key: &str, id: Id, depth: usize) -> Outcome<()> {
        self.spend(0, key.len())?;
        let len = self.path.len();
        self.path.extend([if depth == 0 { "" } else { "." }, key]);
        self.visit(id, depth + 1)?;
        self.path.truncate(len);
        Ok(())
    }

    fn spend(&mut self, visits: usize, text: usize) -> Outcome<()> {
        self.totals.visits += visits;
        self.totals.text += text;
        if self.totals.visits > MAX_PICKLE_OPCODES {
            refuse!("its dicts and lists unfold to more items than the limit of {MAX_PICKLE_OPCODES}");
        }
        if self.totals.text as u64 > MAX_PICKLE_TEXT_BYTES {
            refuse!("its keys and strings unfold to more bytes than the limit of {MAX_PICKLE_TEXT_BYTES}");
        }
        Ok(())
    }

    fn add_tensor(&mut self, find: &dyn Fn(&mut dyn Dialect) -> Outcome<Found>) -> Outcome<()> {
        Contents::check_count(self.totals.tensors)?;
        self.spend(0, self.path.len())?;
        let Some(contents) = &mut self.contents else { return Ok(()) };
        let blame = |fault: Fault| fault.within("tensor", &self.path);
        let (stored, shape, place) = find(self.dialect).map_err(blame)?;
        let entry = Entry { name: self.path.clone(), stored, shape };
        if entry.dtype().is_some() {
            entry.byte_len().map_err(blame)?;
        }
        contents.add(Located { entry, source: Handle::Open(self.source.clone()), place, order: Order::default() })
    }
}
