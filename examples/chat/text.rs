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

/// Tokens that end a reply, though some models' settings leave them out. llama.cpp goes by their text too.
const STOPS: [&str; 8] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>", "<EOT>"];

impl Text {
    pub fn of_folder(model: &str, config: &Config) -> Result<Text> {
        const FILES: [&str; 3] = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];
        let folder = hub::folder_with(model, &FILES[..2])?;
        let (tokenizer, own) = (hub::tokenizer(&folder)?, Config::read(&folder.join(FILES[1]))?);
        let in_config = match &own.json["chat_template"] {
            Value::Array(all) => {
                all.iter().find(|one| one["name"] == "default").and_then(|one| one["template"].as_str())
            }
            one => one.as_str(),
        };
        // As in Transformers, the file wins. A model that has no template at all may have got one since.
        let added = || Some(hub::folder_with(model, &FILES).ok()?.join(FILES[2]));
        let template = match hub::optional(model, &folder, FILES[2]).or_else(|| in_config.is_none().then(added)?) {
            Some(path) => Some(std::fs::read_to_string(&path).map_err(|error| format!("{}: {error}", path.display()))?),
            None => in_config.map(String::from),
        };
        let ends = ["bos_token", "eos_token"]
            .map(|key| own.json[key].as_str().or(own.json[key]["content"].as_str()).unwrap_or_default().to_owned());

        let mut stops = config.ids("eos_token_id")?;
        if let Some(path) = hub::optional(model, &folder, "generation_config.json") {
            stops.extend(Config::read(&path)?.ids("eos_token_id")?);
        }
        stops.extend(STOPS.into_iter().chain([&*ends[1]]).filter_map(|token| tokenizer.token_to_id(token)));
        let start = tokenizer.encode("", true)?.get_ids().first().copied();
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
        // A stop token counts as a control token, whatever its kind.
        let named: Vec<_> =
            STOPS.into_iter().filter_map(|token| Some((token, tokenizer.token_to_id(token)?))).collect();
        tokenizer.add_tokens(named.iter().map(|&(token, _)| AddedToken::from(token, true).normalized(false)))?;
        Ok(Text {
            tokenizer,
            template: metadata.get("tokenizer.chat_template").cloned(),
            ends: ["bos", "eos"].map(|name| word(name).unwrap_or_default()),
            start: id("bos").filter(|_| optional("add_bos_token").map_or(starts, |flag| flag == "true")),
            stops: ["eos", "eot", "eom"].into_iter().filter_map(id).chain(named.iter().map(|&(_, id)| id)).collect(),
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
        let failure = |message: String| minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, message);
        jinja.add_function("raise_exception", move |message: String| Err::<(), _>(failure(message)));
        jinja.add_function("strftime_now", move |format: String| {
            let mut now = String::new();
            let written = chrono::Local::now().format(&format).write_to(&mut now);
            written.map(|()| now).map_err(|_| failure(format!("{format:?} is no format of a date")))
        });
        let messages: Vec<_> = turns.iter().map(|&(role, ref content)| context! { role, content }).collect();
        let [bos_token, eos_token] = &self.ends;
        let variables =
            context! { messages, bos_token, eos_token, add_generation_prompt => true, tools => (), documents => () };
        // Python's Jinja reads every line ending as a line feed.
        let text = jinja.render_str(&template.replace("\r\n", "\n"), variables);
        self.tokens(&text.map_err(|error| format!("the model's chat template failed: {error}"))?)
    }
}

/// GPT-2's kind, where a GGUF file only names how a text is split. Also gives whether a text has a start token.
fn byte_pairs(vocabulary: Vocab, merges: Vec<String>, splitting: Option<&str>) -> Result<(Tokenizer, bool)> {
    let bytes =
        |splits| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits});
    let split = |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let words = |digits: &str| {
        let pattern = [
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ];
        split(&pattern.join(digits))
    };
    let (steps, is_llama_3) = match splitting.unwrap_or("default") {
        // llama.cpp's own: punctuation, then GPT-2's words, then numbers, in threes.
        "default" | "" => {
            let gpt_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
            let steps = [r"[\p{P}$+<=>^~|]+", gpt_2, r"\p{N}+", "[0-9]{3}"].map(split);
            (steps.into_iter().chain([bytes(false)]).collect(), false)
        }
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
