//! From a conversation to tokens, by the model's own chat template and tokenizer.

use crate::pretrained::Config;
use crate::{Result, hub};
use minijinja::{Environment, context, syntax::SyntaxConfig};
use serde_json::{Value, from_value, json};
use std::collections::BTreeMap;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

pub struct Text {
    pub tokenizer: Tokenizer,
    template: Option<String>,
    /// What a template calls `bos_token` and `eos_token`.
    ends: [String; 2],
    /// What a plain text starts with, if anything.
    pub start: Option<u32>,
    /// The tokens that end a reply.
    pub stops: Vec<u32>,
}

impl Text {
    pub fn of_folder(model: &str, config: &Config) -> Result<Text> {
        const TEMPLATE: &str = "chat_template.jinja";
        let folder = hub::folder_with(model, &["tokenizer.json", "tokenizer_config.json"])?;
        let (tokenizer, own) = (hub::tokenizer(&folder)?, Config::read(&folder.join("tokenizer_config.json"))?);
        let template = match &own.json["chat_template"] {
            Value::Array(all) => all.iter().find(|one| one["name"] == "default").map(|one| &one["template"]),
            one => Some(one),
        };
        let in_file = || std::fs::read_to_string(hub::folder_with(model, &[TEMPLATE]).ok()?.join(TEMPLATE)).ok();
        let template = template.and_then(Value::as_str).map(String::from).or_else(in_file);
        let ends = ["bos_token", "eos_token"]
            .map(|key| own.json[key].as_str().or(own.json[key]["content"].as_str()).unwrap_or_default().to_owned());
        let listed = &config.json["eos_token_id"];
        let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
        let stops = listed.iter().filter_map(|id| Some(id.as_u64()? as u32)).chain(tokenizer.token_to_id(&ends[1]));
        let (stops, start) = (stops.collect(), tokenizer.encode("", true)?.get_ids().first().copied());
        Ok(Text { tokenizer, template, ends, start, stops })
    }

    pub fn of_gguf(metadata: &BTreeMap<String, String>) -> Result<Text> {
        let optional = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}")).map(String::as_str);
        let field = |key: &str| optional(key).ok_or(format!("its metadata lacks tokenizer.ggml.{key}"));
        let tokens: Vec<String> = serde_json::from_str(field("tokens")?)?;
        let id = |name: &str| optional(&format!("{name}_token_id"))?.parse::<u32>().ok();
        let word = |name: &str| id(name).and_then(|id| tokens.get(id as usize)).cloned();
        let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();

        let (mut tokenizer, starts) = match field("model")? {
            "gpt2" => byte_pairs(vocabulary, serde_json::from_str(field("merges")?)?, optional("pre"))?,
            "llama" => {
                let spaced = optional("add_space_prefix") != Some("false");
                (sentence_pieces(vocabulary, &tokens, serde_json::from_str(field("scores")?)?, spaced)?, true)
            }
            other => return Err(format!("this example lacks its kind of tokenizer, {other:?}").into()),
        };
        // The unknown token, control tokens and those that a user added are found in a text before it is split.
        let kinds: Vec<i32> = serde_json::from_str(optional("token_type").unwrap_or("[]"))?;
        let added = tokens.iter().zip(kinds).filter(|(_, kind)| (2..=4).contains(kind));
        tokenizer.add_tokens(added.map(|(token, kind)| AddedToken::from(token, kind != 4).normalized(false)))?;
        Ok(Text {
            tokenizer,
            template: metadata.get("tokenizer.chat_template").cloned(),
            ends: ["bos", "eos"].map(|name| word(name).unwrap_or_default()),
            start: id("bos").filter(|_| optional("add_bos_token").map_or(starts, |flag| flag == "true")),
            stops: ["eos", "eot", "eom"].into_iter().filter_map(id).collect(),
        })
    }

    pub fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, false)?.get_ids().to_vec())
    }

    /// The roles and texts so far, up to the start of the model's reply.
    pub fn prompt(&self, turns: &[(&str, String)]) -> Result<Vec<u32>> {
        let template =
            self.template.as_ref().ok_or("the model has no chat template; use one that was tuned to chat")?;
        // As Transformers sets up Jinja.
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| {
            Err::<(), _>(minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, message))
        });
        let messages: Vec<_> = turns.iter().map(|&(role, ref content)| context! { role, content }).collect();
        let [bos_token, eos_token] = &self.ends;
        let text =
            jinja.render_str(template, context! { messages, bos_token, eos_token, add_generation_prompt => true });
        self.tokens(&text.map_err(|error| format!("the model's chat template failed: {error}"))?)
    }
}

/// GPT-2's kind, where a GGUF file only names how a text is split. Also gives whether a text has a start token.
fn byte_pairs(vocabulary: Vocab, merges: Vec<String>, splitting: Option<&str>) -> Result<(Tokenizer, bool)> {
    let bytes =
        |splits| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits});
    let words = |digits: &str| {
        let pattern = [
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ];
        json!({"type": "Split", "pattern": {"Regex": pattern.join(digits)}, "behavior": "Isolated", "invert": false})
    };
    let (steps, is_llama_3) = match splitting.unwrap_or("gpt-2") {
        "gpt-2" => (vec![bytes(true)], false),
        "smollm" => (vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)], false),
        "llama-bpe" | "llama3" | "llama-v3" => (vec![words("{1,3}"), bytes(false)], true),
        "qwen2" => (vec![words(""), bytes(false)], false),
        other => return Err(format!("this example lacks its way to split a text, {other:?}").into()),
    };
    let pair = |merge: String| merge.split_once(' ').map(|(left, right)| (left.to_owned(), right.to_owned()));
    let merges = merges.into_iter().map(pair).collect::<Option<_>>().ok_or("a merge of its tokenizer is no pair")?;
    let mut tokenizer =
        Tokenizer::new(BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(is_llama_3).build()?);
    tokenizer.with_pre_tokenizer(Some(from_value::<PreTokenizerWrapper>(
        json!({"type": "Sequence", "pretokenizers": steps}),
    )?));
    tokenizer.with_decoder(Some(from_value::<DecoderWrapper>(bytes(true))?));
    Ok((tokenizer, is_llama_3))
}

/// SentencePiece joins any two neighbours that make a token, the one with the best score first.
fn sentence_pieces(vocabulary: Vocab, tokens: &[String], scores: Vec<f64>, spaced: bool) -> Result<Tokenizer> {
    let mut ranked: Vec<_> = tokens.iter().zip(scores).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let halves = ranked.iter().flat_map(|(token, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges = halves.filter(|(left, right)| vocabulary.contains_key(*left) && vocabulary.contains_key(*right));
    let merges = merges.map(|(left, right)| (left.to_owned(), right.to_owned())).collect();
    let mut tokenizer =
        Tokenizer::new(BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true).build()?);
    let replace = |old: &str, new: &str| json!({"type": "Replace", "pattern": {"String": old}, "content": new});
    let normalizers = [json!({"type": "Prepend", "prepend": if spaced { "▁" } else { "" }}), replace(" ", "▁")];
    let strip = json!({"type": "Strip", "content": " ", "start": u8::from(spaced), "stop": 0});
    let decoders = [replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"}), strip];
    tokenizer.with_normalizer(Some(from_value::<NormalizerWrapper>(
        json!({"type": "Sequence", "normalizers": normalizers}),
    )?))?;
    tokenizer.with_decoder(Some(from_value::<DecoderWrapper>(json!({"type": "Sequence", "decoders": decoders}))?));
    Ok(tokenizer)
}
