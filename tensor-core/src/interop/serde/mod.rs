//! `Serialize` and `Deserialize` for dtypes, tensors and maps of them.
//!
//! A tensor is a struct of `dtype`, `shape` and row-major `data`; a map is a struct of `tensors` and `metadata`.

mod data;

use std::collections::BTreeMap;
use std::fmt;

use serde_core::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_core::ser::{Serialize, SerializeStruct, Serializer};

use self::data::{Data, DataOf};
use crate::{AnyTensor, DType, Element, Tensor, TensorMap};

const TENSOR_FIELDS: &[&str] = &["dtype", "shape", "data"];
const MAP_FIELDS: &[&str] = &["tensors", "metadata"];

impl Serialize for DType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_string())
    }
}

impl<'de> Deserialize<'de> for DType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

impl Serialize for AnyTensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Tensor", TENSOR_FIELDS.len())?;
        fields.serialize_field("dtype", &self.dtype())?;
        fields.serialize_field("shape", self.shape())?;
        fields.serialize_field("data", &DataOf(self))?;
        fields.end()
    }
}

impl<'de> Deserialize<'de> for AnyTensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_struct("Tensor", TENSOR_FIELDS, TensorVisitor)
    }
}

/// Saves the values, not the gradient or whether it is tracked.
impl<T: Element> Serialize for Tensor<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        AnyTensor::from(self).serialize(serializer)
    }
}

/// Refuses a dtype other than `T`.
impl<'de, T: Element> Deserialize<'de> for Tensor<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        AnyTensor::deserialize(deserializer)?.downcast().map_err(de::Error::custom)
    }
}

fn required<T, E: de::Error>(value: Option<T>, field: &'static str) -> Result<T, E> {
    value.ok_or_else(|| E::missing_field(field))
}

struct TensorVisitor;

impl<'de> Visitor<'de> for TensorVisitor {
    type Value = AnyTensor;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a tensor: dtype, shape and data")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<AnyTensor, A::Error> {
        let dtype = required(fields.next_element()?, "dtype")?;
        let shape: Vec<usize> = required(fields.next_element()?, "shape")?;
        let data: Data = required(fields.next_element()?, "data")?;
        data.into_tensor(dtype, &shape).map_err(de::Error::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<AnyTensor, A::Error> {
        let (mut dtype, mut shape, mut data) = (None, None::<Vec<usize>>, None::<Data>);
        while let Some(key) = fields.next_key::<String>()? {
            match key.as_str() {
                "dtype" => dtype = Some(fields.next_value()?),
                "shape" => shape = Some(fields.next_value()?),
                "data" => data = Some(fields.next_value()?),
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        let (dtype, shape) = (required(dtype, "dtype")?, required(shape, "shape")?);
        required(data, "data")?.into_tensor(dtype, &shape).map_err(de::Error::custom)
    }
}

/// The tensors of a map, without its metadata.
struct Tensors<M>(M);

impl Serialize for Tensors<&TensorMap> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0)
    }
}

impl<'de> Deserialize<'de> for Tensors<TensorMap> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Tensors(TensorMap::new()))
    }
}

impl<'de> Visitor<'de> for Tensors<TensorMap> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from names to tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((name, tensor)) = entries.next_entry::<String, AnyTensor>()? {
            if self.0.insert(&name, tensor).is_some() {
                return Err(de::Error::custom(format_args!("two tensors are named {name:?}")));
            }
        }
        Ok(self)
    }
}

impl Serialize for TensorMap {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("TensorMap", MAP_FIELDS.len())?;
        fields.serialize_field("tensors", &Tensors(self))?;
        fields.serialize_field("metadata", self.metadata())?;
        fields.end()
    }
}

impl<'de> Deserialize<'de> for TensorMap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_struct("TensorMap", MAP_FIELDS, MapVisitor)
    }
}

struct MapVisitor;

impl<'de> Visitor<'de> for MapVisitor {
    type Value = TensorMap;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a tensor map: tensors and metadata")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<TensorMap, A::Error> {
        let Tensors::<TensorMap>(mut map) = required(fields.next_element()?, "tensors")?;
        *map.metadata_mut() = fields.next_element()?.unwrap_or_default();
        Ok(map)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<TensorMap, A::Error> {
        let (mut tensors, mut metadata) = (None, BTreeMap::new());
        while let Some(key) = fields.next_key::<String>()? {
            match key.as_str() {
                "tensors" => tensors = Some(fields.next_value()?),
                "metadata" => metadata = fields.next_value()?,
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        let Tensors::<TensorMap>(mut map) = required(tensors, "tensors")?;
        *map.metadata_mut() = metadata;
        Ok(map)
    }
}
