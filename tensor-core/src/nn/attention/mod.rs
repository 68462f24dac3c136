//! The cache of keys and values, the multi-head layer, and rotary embeddings.

mod cache;
mod multihead;
mod rotary;

pub use cache::KvCache;
pub use multihead::{MultiheadAttention, MultiheadAttentionBuilder};
pub use rotary::RotaryEmbedding;
