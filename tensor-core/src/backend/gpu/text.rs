//! Puts a kernel's text together: the prelude, the library functions that the kernel names, and the kernel.
//!
//! A library file is a list of `FN` definitions under headings. `//# float` says which dtypes `$T` stands for, and
//! `//# float: sin cos` also repeats each definition with `$N` as each of those words. A definition whose name has no
//! `$T` goes before one that has. Only what a kernel needs is compiled, which keeps f64 out of those that use none.
//!
//! | In any text | Is the type |
//! |---|---|
//! | `$C`, `$P` | that `$T` computes in; of its real part |
//! | `$U` | unsigned, of its size, and of 32 bits at least |
//! | `$W` | of its family with the most digits that the device has |
//!
//! `cast_FROM_TO` names a cell of the cast matrix, and `bitcast_FROM_TO` keeps the bits.

use crate::dtype::DType;
use crate::formula::ScalarOp;
use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::sync::LazyLock;

const PRELUDE: &str = include_str!("prelude.c");
const FILES: [&str; 7] = [
    include_str!("library/real.c"),
    include_str!("library/convert.c"),
    include_str!("library/complex.c"),
    include_str!("library/analytic.c"),
    include_str!("library/philox.c"),
    include_str!("library/powers.c"),
    include_str!("library/hardware.c"),
];

// A primitive that the library does not spell is an error at compile time. `analytic.c` holds only helpers.
const _: () = {
    let (spelled, mut i) = (spelled(FILES[0].as_bytes()) | spelled(FILES[2].as_bytes()), 0);
    while i < ScalarOp::ALL.len() {
        assert!(spelled >> i & 1 == 1, "{}", ScalarOp::ALL[i].name());
        i += 1;
    }
};

/// The mask of the primitives that a library file defines, by name or among the words of a heading.
const fn spelled(mut text: &[u8]) -> u128 {
    let (mut mask, mut words_left) = (0, 0);
    while !text.is_empty() {
        let (mut len, mut stem) = (0, 0);
        while !matches!(text[len], b' ' | b'(' | b'\r' | b'\n') {
            stem = if text[len] == b'_' { len } else { stem };
            len += 1;
        }
        // A definition's name ends in its dtype, and a heading's words have none.
        let (word, name) = (text.split_at(len).0, text.split_at(if words_left == 1 { stem } else { len }).0);
        if words_left > 0
            && let Some(op) = ScalarOp::named(name)
        {
            mask |= 1 << op as usize;
        }
        words_left = match word {
            _ if text[len] == b'\n' => 0,
            b"FN" => 2,
            b"//#" => i32::MAX,
            _ => words_left - 1,
        };
        text = text.split_at(len + 1).1;
    }
    mask
}

/// The definitions of each name, with their classes.
static LIBRARY: LazyLock<HashMap<String, Vec<(&str, String)>>> = LazyLock::new(|| {
    let mut library: HashMap<String, Vec<_>> = HashMap::new();
    for section in FILES.iter().flat_map(|file| file.split("//# ").skip(1)) {
        let (heading, body) = section.split_once('\n').expect("a heading is a line");
        let (class, words) = heading.trim().split_once(": ").unwrap_or((heading.trim(), ""));
        for definition in without_comments(body).split("FN ").skip(1) {
            for text in words.split(' ').map(|word| definition.replace("$N", word)) {
                let name = text.split([' ', '(']).nth(1).expect("a definition has a type and a name");
                library.entry(name.into()).or_default().push((class, format!("FN {}\n", text.trim_end())));
            }
        }
    }
    library
});

fn without_comments(text: &str) -> String {
    text.lines().filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| [line, "\n"]).collect()
}

pub fn code(dtype: DType) -> &'static str {
    dtype.codes().device
}

fn dtype_of(name: &str) -> Option<DType> {
    DType::with_code(|codes| codes.device == name)
}

fn is_in(class: &str, dtype: DType) -> bool {
    match class {
        _ if dtype.is_narrow() => class == "narrow",
        "ordered" => !dtype.is_complex(),
        "bitwise" => !dtype.is_differentiable(),
        "integer" => dtype.is_integer(),
        "float" => dtype.is_float(),
        "complex" => dtype.is_complex(),
        _ => class == "any",
    }
}

/// The dtype that `$W` stands for.
pub fn widest(dtype: DType, has_f64: bool) -> DType {
    match dtype {
        _ if has_f64 && dtype.is_float() => DType::Float64,
        _ if has_f64 && dtype.is_complex() => DType::Complex128,
        _ => dtype.compute(),
    }
}

/// Puts in the types that follow from `$T`.
pub fn instantiate(text: &str, dtype: DType, has_f64: bool) -> String {
    let unsigned = if dtype.size() > 4 { DType::UInt64 } else { DType::UInt32 };
    [("$T", dtype), ("$C", dtype.compute()), ("$P", dtype.part()), ("$U", unsigned), ("$W", widest(dtype, has_f64))]
        .into_iter()
        .fold(text.to_owned(), |text, (sign, dtype)| text.replace(sign, code(dtype)))
}

/// A source widens exactly to one of four carriers, and `library/convert.c` makes each target from those.
fn cast(from: DType, to: DType) -> String {
    let [a, b, part, to_part] = [from, to, from.part(), to.part()].map(code);
    let value = match (from.is_complex(), to.is_complex()) {
        _ if from == to => "x".into(),
        (true, true) => format!("pair_{b}(cast_{part}_{to_part}(x.re), cast_{part}_{to_part}(x.im))"),
        (true, _) if to == DType::Bool => "x.re != 0 || x.im != 0".into(),
        (true, _) => format!("cast_{part}_{b}(x.re)"),
        (_, true) => format!("pair_{b}(cast_{a}_{to_part}(x), 0)"),
        _ if from.is_narrow() => format!("from_f32_{b}(widen_{a}(x))"),
        _ if from.is_float() || from == DType::UInt64 => format!("from_{a}_{b}(x)"),
        _ => format!("from_i64_{b}(x)"),
    };
    format!("FN {b} cast_{a}_{b}({a} x) {{ return {value}; }}\n")
}

/// The library's function of this name.
pub fn definition(name: &str, has_f64: bool) -> Option<String> {
    if let Some(exact) = LIBRARY.get(name) {
        return Some(exact[0].1.clone());
    }
    let (stem, dtype) = name.rsplit_once('_').and_then(|(stem, last)| Some((stem, dtype_of(last)?)))?;
    if let Some(from) = stem.strip_prefix("cast_").and_then(dtype_of) {
        return Some(cast(from, dtype));
    }
    if let Some(from) = stem.strip_prefix("bitcast_").filter(|from| dtype_of(from).is_some()) {
        let (to, union) = (code(dtype), format!("union {{ {from} from; {} to; }} both", code(dtype)));
        return Some(format!("FN {to} {name}({from} x) {{\n{union};\nboth.from = x;\nreturn both.to;\n}}\n"));
    }
    let (_, text) = LIBRARY.get(&format!("{stem}_$T"))?.iter().find(|(class, _)| is_in(class, dtype))?;
    Some(instantiate(text, dtype, has_f64))
}

struct Linker {
    has_f64: bool,
    seen: HashSet<String>,
    functions: String,
}

impl Linker {
    /// Adds the functions that `text` names, each after those that it calls.
    fn add_for(&mut self, text: &str) {
        for name in text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_') {
            if self.seen.insert(name.into())
                && let Some(function) = definition(name, self.has_f64)
            {
                self.add_for(&function);
                self.functions += &function;
            }
        }
    }
}

/// The whole text of a kernel, or `None` if it needs f64 and the device has none.
pub fn link(kernel: &str, has_f64: bool) -> Option<String> {
    let (kernel, mut text) = (without_comments(kernel), String::new());
    let mut linker = Linker { has_f64, seen: HashSet::new(), functions: String::new() };
    linker.add_for(&kernel);
    let used = || DType::ALL.iter().filter(|&&dtype| linker.seen.contains(code(dtype)));
    if used().any(|dtype| dtype.part() == DType::Float64) {
        text += has_f64.then_some("#define USES_F64\n")?;
    }
    text += &without_comments(PRELUDE);
    for &dtype in used().filter(|dtype| dtype.is_narrow()) {
        _ = writeln!(text, "typedef u{} {};", 8 * dtype.size(), code(dtype));
    }
    Some(text + &linker.functions + &kernel)
}
