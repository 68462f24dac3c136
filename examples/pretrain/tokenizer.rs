//! Turns text into tokens and back: a byte at a time, or by a Hugging Face tokenizer.

use crate::Result;

pub trait Tokenizer {
    /// One more than the greatest token.
    fn vocabulary(&self) -> usize;

    /// The token between one text and the next.
    fn end_of_text(&self) -> Option<usize>;

    fn encode(&self, text: &[u8]) -> Result<Vec<u32>>;

    fn decode(&self, tokens: &[u32]) -> Result<String>;

    /// The contents of its `tokenizer.json`.
    fn to_json(&self) -> Result<String>;
}

/// `bytes`, a name on Hugging Face, or a folder.
pub fn open(name: &str) -> Result<Box<dyn Tokenizer>> {
    match name {
        "bytes" => Ok(Box::new(Bytes)),
        #[cfg(feature = "hub")]
        _ => Ok(Box::new(crate::hub::tokenizer(&crate::hub::folder_with(name, &["tokenizer.json"])?)?)),
        #[cfg(not(feature = "hub"))]
        _ => {
            Err(format!("the tokenizer {name} needs a build with `--features hub`; `--tokenizer bytes` does not")
                .into())
        }
    }
}

struct Bytes;

impl Tokenizer for Bytes {
    fn vocabulary(&self) -> usize {
        256
    }

    fn end_of_text(&self) -> Option<usize> {
        None
    }

    fn encode(&self, text: &[u8]) -> Result<Vec<u32>> {
        Ok(text.iter().map(|&byte| byte.into()).collect())
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        Ok(String::from_utf8_lossy(&Vec::from_iter(tokens.iter().map(|&token| token as u8))).into_owned())
    }

    /// GPT-2's byte-pair encoding, with no pairs. It spells a printable byte as itself, and the others from U+0100 on.
    fn to_json(&self) -> Result<String> {
        let mut spare = 0x100..;
        let entries = Vec::from_iter((0..256).map(|byte| {
            let is_printable = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
            format!(r#""\u{:04x}": {byte}"#, if is_printable { byte } else { spare.next().expect("it has no end") })
        }));
        let level = r#"{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}"#;
        let model = format!(r#"{{"type": "BPE", "vocab": {{{}}}, "merges": []}}"#, entries.join(", "));
        let parts = format!(r#""pre_tokenizer": {level}, "decoder": {level}, "model": {model}"#);
        Ok(format!(r#"{{"version": "1.0", "added_tokens": [], {parts}}}"#))
    }
}

#[cfg(feature = "hub")]
impl Tokenizer for tokenizers::Tokenizer {
    fn vocabulary(&self) -> usize {
        self.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1)
    }

    fn end_of_text(&self) -> Option<usize> {
        self.token_to_id("<|endoftext|>").map(|token| token as usize)
    }

    /// An encoding takes a hundred bytes for each token, so a long text goes in pieces. Each ends with the last word of a
    /// line, where no token spans the cut.
    fn encode(&self, text: &[u8]) -> Result<Vec<u32>> {
        let (text, mut pieces, mut start) = (String::from_utf8_lossy(text), Vec::new(), 0);
        for (end, _) in text.match_indices(['\r', '\n']) {
            if end - start >= 1 << 16 && !text[..end].ends_with(char::is_whitespace) {
                pieces.push(&text[start..end]);
                start = end;
            }
        }
        pieces.push(&text[start..]);
        let mut tokens = Vec::new();
        for pieces in pieces.chunks(64) {
            self.encode_batch_fast(pieces.to_vec(), false)?.iter().for_each(|piece| tokens.extend(piece.get_ids()));
        }
        Ok(tokens)
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        (**self).decode(tokens, false)
    }

    fn to_json(&self) -> Result<String> {
        self.to_string(false)
    }
}
