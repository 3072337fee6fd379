//! A digest of all that postcard leaves out of a value: the names of its fields and variants, and
//! the types of its leaves.

use postcard::{Error, Result};
use rallier_core::fingerprint::{digest_name, mix};
use serde::Serialize;
use serde::ser::{self, Serializer};

/// The elements of a sequence or a map may come in any order, as those of a hash table do.
pub(super) fn shape_of<T: Serialize + ?Sized>(value: &T) -> Result<u64> {
    value.serialize(Shape)
}

struct Shape;

/// The digest of a compound value so far.
struct Parts(u64);

impl Parts {
    fn named(name: &str) -> Result<Self> {
        Ok(Self(digest_name(name).into()))
    }

    /// Adds a part whose place matters.
    fn push<T: Serialize + ?Sized>(&mut self, name: &str, value: &T) -> Result<()> {
        self.0 = mix(mix(digest_name(name), self.0), shape_of(value)?).into();
        Ok(())
    }

    /// Adds a part whose place does not.
    fn add<T: Serialize + ?Sized>(&mut self, role: u32, value: &T) -> Result<()> {
        self.0 = self.0.wrapping_add(mix(role, shape_of(value)?).into());
        Ok(())
    }
}

macro_rules! leaves {
    ($($number:literal $method:ident($($type:ty),*))*) => {
        $(fn $method(self, $(_: $type),*) -> Result<u64> { Ok($number) })*
    };
}

impl Serializer for Shape {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = Parts;
    type SerializeTuple = Parts;
    type SerializeTupleStruct = Parts;
    type SerializeTupleVariant = Parts;
    type SerializeMap = Parts;
    type SerializeStruct = Parts;
    type SerializeStructVariant = Parts;

    leaves! {
        1 serialize_bool(bool) 2 serialize_char(char) 3 serialize_str(&str) 4 serialize_bytes(&[u8])
        5 serialize_i8(i8) 6 serialize_i16(i16) 7 serialize_i32(i32) 8 serialize_i64(i64)
        9 serialize_u8(u8) 10 serialize_u16(u16) 11 serialize_u32(u32) 12 serialize_u64(u64)
        13 serialize_i128(i128) 14 serialize_u128(u128) 15 serialize_f32(f32) 16 serialize_f64(f64)
        17 serialize_none() 18 serialize_unit() 19 serialize_unit_struct(&'static str)
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<u64> {
        self.serialize_newtype_struct("Some", value)
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result<u64> {
        Ok(digest_name(variant).into())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Result<u64> {
        Ok(mix(digest_name(name), shape_of(value)?).into())
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<u64> {
        self.serialize_newtype_struct(variant, value)
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Parts> {
        Parts::named("sequence")
    }

    fn serialize_tuple(self, _: usize) -> Result<Parts> {
        Parts::named("tuple")
    }

    fn serialize_tuple_struct(self, name: &str, _: usize) -> Result<Parts> {
        Parts::named(name)
    }

    fn serialize_tuple_variant(self, _: &str, _: u32, variant: &str, _: usize) -> Result<Parts> {
        Parts::named(variant)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Parts> {
        Parts::named("map")
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Parts> {
        Parts::named("struct")
    }

    fn serialize_struct_variant(self, _: &str, _: u32, variant: &str, _: usize) -> Result<Parts> {
        Parts::named(variant)
    }
}

macro_rules! compounds {
    ($($trait:ident { $($method:ident($($key:ident)?) => $add:ident($role:expr)),* })*) => {$(
        impl ser::$trait for Parts {
            type Ok = u64;
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(
                &mut self, $($key: &'static str,)? value: &T,
            ) -> Result<()> {
                self.$add($role, value)
            })*

            fn end(self) -> Result<u64> {
                Ok(self.0)
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() => add(0) }
    SerializeMap { serialize_key() => add(1), serialize_value() => add(2) }
    SerializeTuple { serialize_element() => push("") }
    SerializeTupleStruct { serialize_field() => push("") }
    SerializeTupleVariant { serialize_field() => push("") }
    SerializeStruct { serialize_field(name) => push(name) }
    SerializeStructVariant { serialize_field(name) => push(name) }
}
