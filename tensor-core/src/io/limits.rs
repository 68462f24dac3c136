//! Bounds on what a file may declare. Saving obeys them too, so that whatever is saved can be loaded.

/// NumPy's own limit.
pub(super) const MAX_RANK: usize = 64;

/// For a safetensors header or a shard index. The safetensors package has the same limit.
pub(super) const MAX_JSON_BYTES: u64 = 100_000_000;

/// NumPy itself stops at 10,000 unless told otherwise.
pub(super) const MAX_NPY_HEADER_BYTES: u64 = 1 << 20;

/// For the tensors of a checkpoint, and for its metadata keys. Each costs more in memory than in the file.
pub(super) const MAX_ENTRIES: usize = 1_000_000;

/// A checkpoint of more shards is read without keeping them open.
pub(super) const MAX_OPEN_SHARDS: usize = 128;

/// For a pickle's dicts and lists, and for GGUF's arrays.
pub(super) const MAX_NESTING: usize = 100;

/// For a pickle, and for the items that its dicts and lists unfold to. A tensor takes about 35. A large file may have more.
pub(super) const MAX_PICKLE_OPCODES: usize = 8_000_000;

/// For a pickle's strings, and for the keys and values that they unfold to. Arrays don't count.
pub(super) const MAX_PICKLE_TEXT_BYTES: u64 = 100_000_000;

/// The largest vocabularies take a tenth of this.
pub(super) const MAX_GGUF_HEADER_BYTES: u64 = 100_000_000;
