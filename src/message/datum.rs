//! A decoded value, which can be serialized as JSON or formatted as PostgreSQL's text.
//!
//! The text encodes to the original bytes again, except for an array of boxes, which is formatted with commas. It
//! equals PostgreSQL's output, except that money is a plain number and a float's last digit can differ.

use std::borrow::Cow;
use std::ops::Index;

use serde::{Serialize, Serializer};

use super::text::array::format_array;
use super::text::scalar::format_float;

/// Each column's name with its text.
pub type TextRow = Vec<(String, Option<String>)>;

/// A value that no JSON type represents exactly is `Text`, NaN included. It has no `Debug`, so it cannot be logged.
#[derive(Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Datum<'a> {
    Null,
    Bool(bool),
    Long(i64),
    /// Parsed from the float's shortest text, so that 0.1 is not serialized as 0.10000000149011612.
    Float(f64),
    Double(f64),
    Text(Cow<'a, str>),
    List(Vec<Self>),
    #[serde(serialize_with = "serialize_members")]
    Record(DatumMembers<'a>),
}

pub type DatumMembers<'a> = Vec<(Cow<'a, str>, Datum<'a>)>;

fn serialize_members<S: Serializer>(members: &DatumMembers, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(members.iter().map(|(name, value)| (name, value)))
}

impl<'a> Datum<'a> {
    pub(super) fn from_f32(value: f32) -> Self {
        match value.to_string().parse() {
            Ok(shortest) if value.is_finite() => Self::Float(shortest),
            _ => Self::from_f64(value.into()),
        }
    }

    pub(super) fn from_f64(value: f64) -> Self {
        if value.is_finite() {
            Self::Double(value)
        } else {
            Self::Text(value.to_string().replace("inf", "Infinity").into())
        }
    }

    /// As PostgreSQL prints it. None for a null or a record.
    pub fn to_text(&self) -> Option<String> {
        Some(match self {
            Self::Null | Self::Record(_) => return None,
            Self::Bool(value) => if *value { "t" } else { "f" }.to_owned(),
            Self::Long(value) => value.to_string(),
            Self::Float(value) => format_float(*value, f32::DIGITS),
            Self::Double(value) => format_float(*value, f64::DIGITS),
            Self::Text(text) => text.to_string(),
            Self::List(items) => format_array(items.iter().map(Self::to_text)),
        })
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn as_long(&self) -> Option<i64> {
        if let Self::Long(value) = self { Some(*value) } else { None }
    }

    /// Empty unless it is a record.
    pub fn get_members(&self) -> &[(Cow<'a, str>, Self)] {
        if let Self::Record(members) = self { members } else { &[] }
    }

    pub fn into_owned(self) -> Datum<'static> {
        let to_owned = |text: Cow<str>| Cow::Owned(text.into_owned());
        match self {
            Self::Null => Datum::Null,
            Self::Bool(value) => Datum::Bool(value),
            Self::Long(value) => Datum::Long(value),
            Self::Float(value) => Datum::Float(value),
            Self::Double(value) => Datum::Double(value),
            Self::Text(text) => Datum::Text(to_owned(text)),
            Self::List(items) => Datum::List(items.into_iter().map(Self::into_owned).collect()),
            Self::Record(members) => {
                Datum::Record(members.into_iter().map(|(name, value)| (to_owned(name), value.into_owned())).collect())
            }
        }
    }
}

impl<'a> From<&'a str> for Datum<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text.into())
    }
}

/// Returns a record's member, or null if it has no such member.
impl Index<&str> for Datum<'_> {
    type Output = Self;

    fn index(&self, name: &str) -> &Self {
        self.get_members().iter().find(|(member, _)| member == name).map_or(&Datum::Null, |(_, value)| value)
    }
}
