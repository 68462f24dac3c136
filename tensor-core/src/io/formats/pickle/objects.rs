//! What a pickle describes, as inert data: a call is only a note of what would be called.

use crate::io::fault::{Outcome, refuse};
use std::ops::Range;

/// The number of an object.
pub type Id = u32;

pub const LONGEST_NAME: usize = 1000;

pub enum Object {
    /// `None`, and whatever else has no parts that we read.
    Nothing,
    Bool(bool),
    Int(i64),
    /// An integer beyond 64 bits, as its digits in [`Pickle::text`].
    Long(Range<u32>),
    Float(f64),
    /// Where it lies in the pickle and, unless it spells an array's bytes, in [`Pickle::text`].
    Text {
        place: Range<u64>,
        held: Option<Range<u32>>,
    },
    /// Likewise. A few bytes are held as the characters of Latin-1.
    Bytes {
        place: Range<u64>,
        held: Option<Range<u32>>,
    },
    Tuple(Vec<Id>),
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A class or a function, by two texts.
    Global {
        module: Id,
        name: Id,
    },
    /// A subclass of tuple, list or dict has `items`, which are one of those.
    Call {
        callee: Id,
        arguments: Id,
        state: Option<Id>,
        items: Option<Id>,
    },
    /// A set, or whatever else has parts that have no names.
    Other(Vec<Id>),
    /// A reference to something outside the pickle.
    Persistent(Id),
}

#[derive(Default)]
pub struct Pickle {
    pub objects: Vec<Object>,
    pub text: String,
    pub root: Id,
}

/// A call of a class or a function that is given by name.
pub struct Call<'a> {
    pub module: &'a str,
    pub name: &'a str,
    pub arguments: &'a [Id],
    pub state: Option<Id>,
}

impl Pickle {
    pub fn get(&self, id: Id) -> &Object {
        &self.objects[id as usize]
    }

    pub fn held(&self, range: &Range<u32>) -> &str {
        &self.text[range.start as usize..range.end as usize]
    }

    pub fn str(&self, id: Id) -> Option<&str> {
        let Object::Text { held, .. } = self.get(id) else { return None };
        held.as_ref().map(|range| self.held(range))
    }

    /// A text that is short enough to be hashed or parsed wherever it is used.
    pub fn name(&self, id: Id) -> Option<&str> {
        self.str(id).filter(|text| text.len() <= LONGEST_NAME)
    }

    pub fn is_true(&self, id: Id) -> bool {
        matches!(self.get(id), Object::Bool(true) | Object::Int(1))
    }

    pub fn size(&self, id: Id) -> Outcome<usize> {
        match *self.get(id) {
            Object::Int(size) if usize::try_from(size).is_ok() => Ok(size as usize),
            Object::Int(size) => refuse!("the pickle is damaged: {size} stands where a size, stride or offset belongs"),
            _ => refuse!("the pickle is damaged: a size, stride or offset is not a 64-bit integer"),
        }
    }

    /// The items of a tuple or a list, and none of anything else.
    pub fn items(&self, id: Id) -> &[Id] {
        match self.get(id) {
            Object::Tuple(items) | Object::List(items) => items,
            _ => &[],
        }
    }

    /// The pairs of a plain dict, and none of anything else.
    pub fn pairs(&self, id: Id) -> &[[Id; 2]] {
        if let Object::Dict(items) = self.get(id) { items.as_chunks().0 } else { &[] }
    }

    /// Every object that this one refers to. What a persistent reference says is not among them.
    pub fn parts(&self, id: Id) -> impl Iterator<Item = Id> {
        let (listed, own) = match *self.get(id) {
            Object::Tuple(ref parts) | Object::List(ref parts) | Object::Dict(ref parts) | Object::Other(ref parts) => {
                (&parts[..], [None; 4])
            }
            Object::Call { callee, arguments, state, items } => {
                (&[][..], [items, state, Some(arguments), Some(callee)])
            }
            _ => (&[][..], [None; 4]),
        };
        listed.iter().copied().chain(own.into_iter().flatten())
    }

    /// A few bytes, which protocol 2 spells as a text to encode.
    pub fn bytes(&self, id: Id) -> Option<Vec<u8>> {
        let text = match (self.get(id), self.call(id).map(|call| (call.name, call.arguments))) {
            (Object::Bytes { held, .. }, _) => self.held(held.as_ref()?),
            (_, Some(("encode", &[text, _latin1]))) => self.str(text)?,
            (_, Some(("bytes", []))) => "",
            _ => return None,
        };
        text.chars().map(|character| character.try_into().ok()).collect()
    }

    pub fn field(&self, dict: Id, key: &str) -> Option<Id> {
        self.pairs(dict).iter().find(|[own, _]| self.str(*own) == Some(key)).map(|[_, value]| *value)
    }

    pub fn global(&self, id: Id) -> Option<(&str, &str)> {
        let Object::Global { module, name } = *self.get(id) else { return None };
        self.name(module).zip(self.name(name))
    }

    pub fn call(&self, id: Id) -> Option<Call<'_>> {
        let Object::Call { callee, arguments, state, .. } = *self.get(id) else { return None };
        self.global(callee).map(|(module, name)| Call { module, name, arguments: self.items(arguments), state })
    }

    /// A plain number or a string, as text.
    pub fn plain(&self, id: Id) -> Option<std::borrow::Cow<'_, str>> {
        Some(match self.get(id) {
            Object::Bool(value) => value.to_string().into(),
            Object::Int(value) => value.to_string().into(),
            Object::Float(value) => format!("{value:?}").into(),
            Object::Long(digits) => self.held(digits).into(),
            _ => self.str(id)?.into(),
        })
    }
}
