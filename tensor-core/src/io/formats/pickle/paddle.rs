//! What `paddle.save` writes: one pickle, with NumPy arrays for tensors.

use super::flatten::{Dialect, Found, flatten, sizes};
use super::objects::{Id, Object, Pickle};
use crate::DType;
use crate::io::contents::{Contents, Place};
use crate::io::entry::{Entry, Stored};
use crate::io::fault::{Outcome, refuse};
use crate::io::formats::npy_header;
use crate::io::source::Source;
use crate::io::storage::{Data, Piece, Storage, View};
use crate::layout::Layout;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// Paddle's own names of the parameters, such as `linear_0.w_0`.
const NAMES_KEY: &str = "StructuredToParameterName@@";
/// Protocols 2 and 3 cut an array of over 1 GiB into slices. This lists them, with the shape of the whole.
const SLICED_KEY: &str = "UnpackBigParamInfor@@";

pub fn open(source: &Arc<Source>, mut pickle: Pickle, stem: &str) -> Outcome<Contents> {
    let sliced = rejoin(&mut pickle)?;
    flatten(&pickle, &mut Paddle { pickle: &pickle, sliced, storages: HashMap::new() }, source, stem)
}

/// Takes Paddle's notes out of the top dict, and puts each sliced array's note in the place of its slices. Returns the
/// shape and the slices by that note.
fn rejoin(pickle: &mut Pickle) -> Outcome<HashMap<Id, (Id, Vec<Id>)>> {
    let (root, mut sliced) = (pickle.root, HashMap::new());
    if let Some(at) = pickle.pairs(root).iter().position(|&[key, _]| pickle.str(key) == Some(NAMES_KEY))
        && let Object::Dict(items) = &mut pickle.objects[root as usize]
    {
        items.drain(2 * at..2 * at + 2);
    }
    if pickle.field(root, SLICED_KEY).is_none() {
        return Ok(sliced);
    }
    Contents::check_count(pickle.pairs(root).len())?;
    let mut pairs: Vec<_> = pickle.pairs(root).iter().copied().map(Some).collect();
    let mut places: HashMap<_, _> =
        (0..).zip(pickle.pairs(root)).filter_map(|(at, &[key, _])| Some((pickle.name(key)?, at))).collect();
    let mut take = |key: &str| pairs.get_mut::<usize>(places.remove(key)?)?.take().map(|[_, value]| value);
    let notes = take(SLICED_KEY).map_or(&[][..], |notes| pickle.pairs(notes));
    for &[_, note] in notes {
        let names = pickle.field(note, "slices").map_or(&[][..], |names| pickle.items(names));
        let slices: Option<Vec<_>> = names.iter().map(|&name| take(pickle.name(name)?)).collect();
        match pickle.field(note, "OriginShape").zip(slices) {
            Some((shape, slices)) if !slices.is_empty() => sliced.insert(note, (shape, slices)),
            _ => refuse!("the pickle is damaged: a slice of a large tensor is missing"),
        };
    }
    let kept = pairs.iter().flatten().chain(notes).flatten().copied().collect();
    pickle.objects[root as usize] = Object::Dict(kept);
    Ok(sliced)
}

struct Paddle<'a> {
    pickle: &'a Pickle,
    sliced: HashMap<Id, (Id, Vec<Id>)>,
    /// By where each of their pieces starts.
    storages: HashMap<u64, Arc<Storage>>,
}

/// A NumPy array of numbers.
struct Array {
    dtype: DType,
    big_endian: bool,
    shape: Id,
    order: Order,
    data: Id,
}

enum Order {
    Rows,
    Fortran,
    /// The shape is that of the data, whose axes are then permuted by this.
    Permuted(Id),
}

impl Paddle<'_> {
    /// Outside a state dict a tensor is `(name, array)`, or `eval("data", {"data": array})`.
    fn unwrapped(&self, id: Id) -> Option<Id> {
        let pickle = self.pickle;
        let pair = match pickle.call(id).map(|call| (call.name, call.arguments)) {
            Some(("tuple", &[pair])) => pair,
            Some(("eval", &[_, variables])) => return pickle.pairs(variables).first().map(|&[_, array]| array),
            _ => id,
        };
        match pickle.get(pair) {
            Object::Tuple(items) if items.len() == 2 && pickle.str(items[0]).is_some() => Some(items[1]),
            _ => None,
        }
    }

    fn array(&self, id: Id) -> Option<Array> {
        let pickle = self.pickle;
        let call = pickle.call(self.unwrapped(id).unwrap_or(id)).filter(|call| call.module.starts_with("numpy"))?;
        let (dtype, shape, order, data) = match (call.name, call.arguments, call.state.map(|state| pickle.items(state)))
        {
            ("_reconstruct", _, Some(&[_version, shape, dtype, fortran, data])) => {
                (dtype, shape, if pickle.is_true(fortran) { Order::Fortran } else { Order::Rows }, data)
            }
            ("_frombuffer", &[data, dtype, shape, order, ref axes @ ..], _) => match (pickle.str(order)?, axes) {
                ("K", &[axes]) => (dtype, shape, Order::Permuted(axes), data),
                (order, _) => (dtype, shape, if order == "F" { Order::Fortran } else { Order::Rows }, data),
            },
            _ => return None,
        };
        let dtype = pickle.call(dtype)?;
        let (code, byte_order) = (dtype.arguments.first()?, pickle.items(dtype.state?).get(1)?);
        let descr = [byte_order, code].map(|&text| pickle.name(text).unwrap_or_default()).concat();
        let (Stored::Known(dtype), big_endian) = npy_header::interpret(&descr) else { return None };
        // NumPy has no bfloat16, and Paddle no uint16.
        let dtype = if dtype == DType::UInt16 { DType::BFloat16 } else { dtype };
        Some(Array { dtype, big_endian, shape, order, data })
    }

    /// Where an array's bytes are, and whether they are spelled as text.
    fn bytes(&self, id: Id) -> Option<(Range<u64>, bool)> {
        let place = |id| match self.pickle.get(id) {
            Object::Bytes(place) | Object::Text { place, .. } => Some(place.clone()),
            _ => None,
        };
        match self.pickle.call(id).map(|call| (call.name, call.arguments)) {
            Some(("encode", &[text, _latin1])) => Some((place(text)?, true)),
            Some(("bytes", [])) => Some((0..0, false)),
            _ => Some((place(id)?, false)),
        }
    }

    fn piece(&self, array: &Array) -> Outcome<Piece> {
        let shape = sizes(self.pickle, array.shape)?;
        let len = Entry::new("", array.dtype, &shape).byte_len()?;
        let Some((range, as_text)) = self.bytes(array.data) else {
            refuse!("the pickle is damaged: an array has no data")
        };
        let found = range.end - range.start;
        if found < len || found > len << u8::from(as_text) {
            refuse!("the pickle is damaged: {} {shape:?} takes {len} bytes, and it has {found}", array.dtype);
        }
        Ok(Piece { range, as_text, len })
    }

    /// Arrays of the same bytes share a storage, so that a small file can't fill memory with copies.
    fn storage(&mut self, pieces: Vec<Piece>, big_endian: bool) -> Outcome<Arc<Storage>> {
        let starts: Vec<_> = pieces.iter().filter(|piece| piece.len > 0).map(|piece| piece.range.start).collect();
        let len = pieces.iter().fold(0, |sum: u64, piece| sum.saturating_add(piece.len));
        let known = starts.first().and_then(|start| self.storages.get(start));
        if let Some(known) = known.filter(|known| pieces.len() == 1 && known.len == len) {
            // One byte has no order, and Python makes one object of all that are equal.
            if known.big_endian == big_endian || len == 1 {
                return Ok(known.clone());
            }
        }
        let storage = Arc::new(Storage { data: Data::Pieces(pieces), len, big_endian });
        if starts.into_iter().any(|start| self.storages.insert(start, storage.clone()).is_some()) {
            refuse!("the pickle is damaged: its data is also part of another array");
        }
        Ok(storage)
    }
}

impl Dialect for Paddle<'_> {
    fn is_tensor(&self, id: Id) -> bool {
        self.sliced.contains_key(&id) || self.array(id).is_some()
    }

    fn tensor(&mut self, id: Id) -> Outcome<Found> {
        let (whole, parts) =
            self.sliced.get(&id).map_or((None, vec![id]), |(shape, slices)| (Some(*shape), slices.clone()));
        let arrays: Option<Vec<_>> = parts.iter().map(|&part| self.array(part)).collect();
        let Some(arrays) = arrays.filter(|arrays| arrays.iter().all(|array| array.dtype == arrays[0].dtype)) else {
            refuse!("the pickle is damaged: its slices are not arrays of one dtype");
        };
        let Array { dtype, big_endian, shape, ref order, .. } = arrays[0];
        let pieces = arrays.iter().map(|array| self.piece(array)).collect::<Outcome<_>>()?;
        let (storage, mut shape) = (self.storage(pieces, big_endian)?, sizes(self.pickle, whole.unwrap_or(shape))?);
        if Entry::new("", dtype, &shape).byte_len()? != storage.len {
            refuse!("the pickle is damaged: its slices don't add up to its shape {shape:?}");
        }
        let axes: Vec<_> = match *order {
            Order::Rows => (0..shape.len()).collect(),
            Order::Fortran => {
                shape.reverse();
                (0..shape.len()).rev().collect()
            }
            Order::Permuted(axes) => sizes(self.pickle, axes)?,
        };
        if axes.len() != shape.len() || (0..shape.len()).any(|axis| !axes.contains(&axis)) {
            refuse!("the pickle is damaged: {axes:?} is not an order of its axes");
        }
        let layout = Layout::contiguous(&shape)?.permute(&axes);
        let view = View::new(storage, dtype, (0, layout.shape(), layout.strides()), [false; 2])?;
        Ok((Stored::Known(dtype), layout.shape().into(), Place::View(view)))
    }
}
