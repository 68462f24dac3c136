//! A protocol buffer message, whose fields are looked up by number.

use super::super::wire::{Field, fields, varint};
use crate::error::{Error, ErrorKind, Result};
use std::fmt::Display;

pub fn damaged(cause: impl Display) -> Error {
    Error::new(ErrorKind::Format, format!("it is damaged, or not an ONNX file: {cause}"))
}

/// Its own fields are known to be whole. Those of the messages in it are checked as they are opened.
#[derive(Clone, Copy, Default)]
pub struct Message<'a>(&'a [u8]);

impl<'a> Message<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Message<'a>> {
        fields(bytes).try_for_each(|field| field.map(drop)).map_err(damaged)?;
        Ok(Message(bytes))
    }

    pub fn encoded(self) -> &'a [u8] {
        self.0
    }

    fn all(self, wanted: u64) -> impl Iterator<Item = Field<'a>> {
        fields(self.0).flatten().filter(move |&(number, _)| number == wanted).map(|(_, field)| field)
    }

    pub fn has(self, number: u64) -> bool {
        self.all(number).next().is_some()
    }

    pub fn int(self, number: u64) -> Result<Option<i64>> {
        self.all(number).last().map(Field::int).transpose().map_err(damaged)
    }

    pub fn bytes(self, number: u64) -> Result<Option<&'a [u8]>> {
        self.all(number).last().map(Field::bytes).transpose().map_err(damaged)
    }

    /// It is empty if it is missing.
    pub fn text(self, number: u64) -> Result<&'a str> {
        self.all(number).last().map_or(Ok(""), Field::text).map_err(damaged)
    }

    pub fn message(self, number: u64) -> Result<Option<Message<'a>>> {
        self.bytes(number)?.map(Message::new).transpose()
    }

    pub fn texts(self, number: u64) -> impl Iterator<Item = Result<&'a str>> {
        self.all(number).map(|field| field.text().map_err(damaged))
    }

    pub fn messages(self, number: u64) -> impl Iterator<Item = Result<Message<'a>>> {
        self.all(number).map(|field| Message::new(field.bytes().map_err(damaged)?))
    }

    /// Visits a list of integers, packed or not.
    pub fn each_int(self, number: u64, visit: &mut dyn FnMut(i64) -> Result<()>) -> Result<()> {
        for field in self.all(number) {
            let Field::Bytes(mut packed) = field else {
                visit(field.int().map_err(damaged)?)?;
                continue;
            };
            while !packed.is_empty() {
                visit(varint(&mut packed).map_err(damaged)? as i64)?;
            }
        }
        Ok(())
    }

    /// The bytes of a list of floats, packed or not, in pieces.
    pub fn float_bytes(self, number: u64) -> impl Iterator<Item = &'a [u8]> {
        self.all(number).map(|field| match field {
            Field::Bytes(bytes) | Field::Fixed(bytes) => bytes,
            Field::Int(_) => &[],
        })
    }
}
