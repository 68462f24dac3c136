//! Sorting by integer keys. The standard library's sorts are large, and each type of element or closure would compile
//! one more in every user's build.

/// Puts the `count` least keys first, in order.
#[inline(never)]
pub fn sort_least<K: Ord>(keys: &mut [K], count: usize) {
    if count < keys.len() {
        keys.select_nth_unstable(count);
    }
    keys[..count].sort_unstable();
}

/// The positions of the `count` least keys, in order. Equal keys keep their order. It works in the empty `pairs`.
pub fn least(keys: impl Iterator<Item = u64>, count: usize, mut pairs: Vec<u128>) -> impl Iterator<Item = usize> {
    pairs.extend(keys.zip(0..).map(|(key, position)| u128::from(key) << 64 | position));
    sort_least(&mut pairs, count);
    pairs.into_iter().take(count).map(|pair| pair as u64 as usize)
}

/// The positions of `items` in the order of their keys. Equal keys keep their order.
pub fn order_by<T>(items: &[T], key: impl Fn(&T) -> u64) -> impl Iterator<Item = usize> {
    least(items.iter().map(key), items.len(), Vec::new())
}

/// A stable sort that allocates nothing, for lists as short as a tensor's axes.
pub fn sort_few<T, K: Ord>(items: &mut [T], key: impl Fn(&T) -> K) {
    for end in 1..items.len() {
        let mut at = end;
        while at > 0 && key(&items[at - 1]) > key(&items[at]) {
            items.swap(at - 1, at);
            at -= 1;
        }
    }
}
