//! The cache of keys and values, and the multi-head layer.

mod cache;
mod multihead;

pub use cache::KvCache;
pub use multihead::{MultiheadAttention, MultiheadAttentionBuilder};
