//! All that a file needs and we don't have, for one message.

use crate::error::{Result, bail};
use crate::ir::printable;
use std::collections::BTreeSet;
use std::fmt::Display;

/// More than ONNX has operators. Only a damaged file fills a list, or has a longer name.
const MAX_LISTED: usize = 500;
const MAX_CHARS: usize = 200;

#[derive(Default)]
pub struct Lacks([BTreeSet<String>; 3]);

impl Lacks {
    fn add(&mut self, list: usize, what: impl Display) {
        if self.0[list].len() < MAX_LISTED {
            self.0[list].insert(printable(&format!("{:.MAX_CHARS$}", what.to_string())));
        }
    }

    pub fn operator(&mut self, domain: &str, name: &str) {
        self.add(0, format_args!("{domain}{}{name}", if domain.is_empty() { "" } else { "." }));
    }

    pub fn dtype(&mut self, name: impl Display) {
        self.add(1, name);
    }

    pub fn other(&mut self, what: impl Display) {
        self.add(2, what);
    }

    pub fn check(&self) -> Result<()> {
        let mut parts = Vec::new();
        for (kind, list) in ["the operator", "the dtype", ""].iter().zip(&self.0).filter(|(_, list)| !list.is_empty()) {
            let space = match (kind.len(), list.len()) {
                (0, _) => "",
                (_, 1) => " ",
                _ => "s ",
            };
            parts.push(format!("{kind}{space}{}", Vec::from_iter(list.iter().map(String::as_str)).join(", ")));
        }
        if !parts.is_empty() {
            bail!(Format, "it needs what this version of tensor-core lacks: {}", parts.join("; "));
        }
        Ok(())
    }
}
