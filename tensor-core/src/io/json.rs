//! JSON headers, parsed as a stream straight into their final form: a tree of values would cost many times the
//! file's size, and would hide the order of keys and their repeats.

use std::fmt;
use std::io::{BufReader, Read};
use std::marker::PhantomData;

use serde_core::de::{self, Deserialize, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};

use super::fault::{Fault, Outcome, refuse, shorten};
use super::limits::{MAX_ENTRIES, MAX_RANK};

pub(super) fn parse<T: Fields>(text: &mut dyn Read, what: &str) -> Outcome<T> {
    match serde_json::from_reader(BufReader::new(text)) {
        Ok(Object(value)) => Ok(value),
        Err(error) if error.is_io() => Err(Fault::from(std::io::Error::from(error))),
        Err(error) if error.is_eof() => refuse!("the {what} is truncated: {error}"),
        // The parser escapes the text that it quotes, but does not shorten it.
        Err(error) => refuse!("the {what} is not valid: {}", shorten(&error.to_string(), 400)),
    }
}

/// `text` as a JSON string.
pub(super) fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// A JSON object of strings.
pub(super) fn object(pairs: &super::Metadata) -> String {
    let pairs: Vec<_> = pairs.iter().map(|(key, value)| format!("{}:{}", string(key), string(value))).collect();
    format!("{{{}}}", pairs.join(","))
}

/// What is built from a JSON object, a key at a time.
pub(super) trait Fields: Default {
    /// Takes the value of `key` from `map`.
    fn field<'de, A: MapAccess<'de>>(&mut self, key: String, map: &mut A) -> Result<(), A::Error>;
}

/// Every key and value, in the file's order.
impl<V: DeserializeOwned> Fields for Vec<(String, V)> {
    fn field<'de, A: MapAccess<'de>>(&mut self, key: String, map: &mut A) -> Result<(), A::Error> {
        push(self, (key, map.next_value()?))
    }
}

/// Grows a list whose length the file decides.
pub(super) fn push<T, E: de::Error>(list: &mut Vec<T>, item: T) -> Result<(), E> {
    if list.len() == MAX_ENTRIES {
        return Err(E::custom(format_args!("it has more entries than the limit of {MAX_ENTRIES}")));
    }
    list.try_reserve(1).map_err(E::custom)?;
    list.push(item);
    Ok(())
}

pub(super) struct Object<T>(pub T);

impl<'de, T: Fields> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ObjectVisitor(PhantomData))
    }
}

struct ObjectVisitor<T>(PhantomData<T>);

impl<'de, T: Fields> Visitor<'de> for ObjectVisitor<T> {
    type Value = Object<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<T>, A::Error> {
        let mut value = T::default();
        while let Some(key) = map.next_key()? {
            value.field(key, &mut map)?;
        }
        Ok(Object(value))
    }
}

/// A list of sizes that is refused as soon as it passes the rank limit.
pub(super) struct Shape(pub Vec<usize>);

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Shape(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Shape {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of sizes")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sizes: A) -> Result<Self, A::Error> {
        while let Some(size) = sizes.next_element()? {
            if self.0.len() == MAX_RANK {
                return Err(de::Error::custom(format_args!("a shape has more axes than the limit of {MAX_RANK}")));
            }
            self.0.push(size);
        }
        Ok(self)
    }
}
