//! Attention: the fused op, its masks, the cache of keys and values, and the multi-head layer.

mod cache;
mod masks;
mod multihead;
mod op;

pub use cache::KvCache;
pub use masks::Masks;
pub use multihead::{MultiheadAttention, MultiheadAttentionBuilder};
pub use op::{scaled_dot_product_attention, scaled_dot_product_attention_with};
