//! The conversion between a stored type and its runtime type, and the macros that declare a stored type with it.
//!
//! A declaration lists each stored name beside its runtime name. Both directions are generated from that one list, and
//! they are exhaustive: a runtime field or variant without a stored name does not compile.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// `Self` is the stored form of `Runtime`.
pub trait StoredForm<Runtime> {
    fn from_runtime(value: &Runtime) -> Self;
    fn into_runtime(self) -> Runtime;
}

/// Each field is declared as `json_key: StoredType = runtime_field`. The JSON has the keys in this order.
macro_rules! declare_stored_struct {
    ($stored:ident for $runtime:ty { $($(#[$attribute:meta])* $key:ident: $key_type:ty = $field:ident,)+ }) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $stored {
            $($(#[$attribute])* $key: $key_type,)+
        }

        impl $crate::state::v1::convert::StoredForm<$runtime> for $stored {
            fn from_runtime(value: &$runtime) -> Self {
                Self { $($key: $crate::state::v1::convert::StoredForm::from_runtime(&value.$field),)+ }
            }

            fn into_runtime(self) -> $runtime {
                type Runtime = $runtime;
                Runtime { $($field: $crate::state::v1::convert::StoredForm::into_runtime(self.$key),)+ }
            }
        }
    };
}

/// Each unit variant is declared as `RuntimeVariant = "json_value"`.
macro_rules! declare_stored_enum {
    ($stored:ident for $runtime:ident { $($variant:ident = $json_value:literal,)+ }) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $stored {
            $(#[serde(rename = $json_value)] $variant,)+
        }

        impl $crate::state::v1::convert::StoredForm<$runtime> for $stored {
            fn from_runtime(value: &$runtime) -> Self {
                match value {
                    $($runtime::$variant => Self::$variant,)+
                }
            }

            fn into_runtime(self) -> $runtime {
                match self {
                    $(Self::$variant => $runtime::$variant,)+
                }
            }
        }
    };
}

pub(super) use declare_stored_enum;
pub(super) use declare_stored_struct;

macro_rules! implement_identity_conversion {
    ($($primitive:ty),+) => {$(
        impl StoredForm<Self> for $primitive {
            fn from_runtime(value: &Self) -> Self {
                value.to_owned()
            }

            fn into_runtime(self) -> Self {
                self
            }
        }
    )+};
}

implement_identity_conversion!(bool, i16, i32, i64, u32, u64, usize, String);

impl<Runtime, Stored: StoredForm<Runtime>> StoredForm<Option<Runtime>> for Option<Stored> {
    fn from_runtime(value: &Option<Runtime>) -> Self {
        value.as_ref().map(Stored::from_runtime)
    }

    fn into_runtime(self) -> Option<Runtime> {
        self.map(Stored::into_runtime)
    }
}

impl<Runtime, Stored: StoredForm<Runtime>> StoredForm<Vec<Runtime>> for Vec<Stored> {
    fn from_runtime(items: &Vec<Runtime>) -> Self {
        items.iter().map(Stored::from_runtime).collect()
    }

    fn into_runtime(self) -> Vec<Runtime> {
        self.into_iter().map(Stored::into_runtime).collect()
    }
}

impl<Key: Clone + Ord, Runtime, Stored: StoredForm<Runtime>> StoredForm<BTreeMap<Key, Runtime>>
    for BTreeMap<Key, Stored>
{
    fn from_runtime(map: &BTreeMap<Key, Runtime>) -> Self {
        map.iter().map(|(key, value)| (key.clone(), Stored::from_runtime(value))).collect()
    }

    fn into_runtime(self) -> BTreeMap<Key, Runtime> {
        self.into_iter().map(|(key, value)| (key, value.into_runtime())).collect()
    }
}

impl<A, B, StoredA: StoredForm<A>, StoredB: StoredForm<B>> StoredForm<(A, B)> for (StoredA, StoredB) {
    fn from_runtime((first, second): &(A, B)) -> Self {
        (StoredA::from_runtime(first), StoredB::from_runtime(second))
    }

    fn into_runtime(self) -> (A, B) {
        (self.0.into_runtime(), self.1.into_runtime())
    }
}

/// A value that is stored as the string that users write or PostgreSQL prints: an LSN, a mask or a topic template.
pub struct TextV1<T>(T);

impl<T: Clone> StoredForm<T> for TextV1<T> {
    fn from_runtime(value: &T) -> Self {
        Self(value.clone())
    }

    fn into_runtime(self) -> T {
        self.0
    }
}

impl<T: Display> Serialize for TextV1<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for TextV1<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(serde::de::Error::custom)
    }
}
