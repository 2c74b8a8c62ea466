//! The types that pgsluice distinguishes, and which changes of type preserve the values in a topic.
//!
//! Every other PostgreSQL type is [`ColumnType::Text`].

/// Money is a 64-bit count of the smallest currency unit.
pub const MONEY_PRECISION: u16 = 19;
/// The highest decimal precision that data warehouses commonly support.
const KEY_PRECISION: u16 = 38;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ColumnType {
    Bool,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    /// Precision and scale.
    Decimal(u16, u16),
    /// The scale, which is the currency's.
    Money(u8),
    Date,
    Time,
    Timestamp,
    Timestamptz,
    /// Only `message::map_type` returns the three millisecond types. No column or key has them.
    TimeMillis,
    TimestampMillis,
    TimestamptzMillis,
    Uuid,
    Text,
    /// Encoded as text, but its array elements are delimited by semicolons.
    Box,
    Array(Box<ColumnType>),
}

impl ColumnType {
    /// For a type that is neither an array nor a domain.
    pub fn from_scalar_oid(base_oid: u32, typmod: i32, money_scale: u8) -> Self {
        match base_oid {
            16 => Self::Bool,
            17 => Self::Bytes,
            21 | 23 => Self::Int,
            20 | 26 => Self::Long,
            603 => Self::Box,
            700 => Self::Float,
            701 => Self::Double,
            790 => Self::Money(money_scale),
            1082 => Self::Date,
            1083 => Self::Time,
            1114 => Self::Timestamp,
            1184 => Self::Timestamptz,
            1700 if typmod >= 4 => Self::from_numeric_typmod(typmod - 4),
            2950 => Self::Uuid,
            _ => Self::Text,
        }
    }

    /// The precision is in the upper 16 bits, and the scale in the lowest 11, signed. Avro needs
    /// `0 <= scale <= precision`.
    fn from_numeric_typmod(modifier: i32) -> Self {
        let (precision, scale) = (modifier >> 16, modifier << 21 >> 21);
        Self::Decimal((precision - scale.min(0)).max(scale) as u16, scale.max(0) as u16)
    }

    pub fn from_money_scale(scale: u8) -> Self {
        Self::Decimal(MONEY_PRECISION, scale.into())
    }

    /// For an array declared with one dimension.
    pub fn from_element(element: Self) -> Self {
        Self::Array(Box::new(if matches!(element, Self::Array(_)) { Self::Text } else { element }))
    }

    /// The byte between the elements of an array of this type.
    pub fn get_array_delimiter(&self) -> u8 {
        if *self == Self::Box { b';' } else { b',' }
    }

    pub fn has_millisecond_unit(&self) -> bool {
        match self {
            Self::Array(element) => element.has_millisecond_unit(),
            _ => matches!(self, Self::TimeMillis | Self::TimestampMillis | Self::TimestamptzMillis),
        }
    }

    /// Whether every value of this type has the same encoding and meaning under `new`.
    ///
    /// It compares types only: an `ALTER TABLE` that rewrites the table may have changed the values themselves.
    pub fn can_widen_to(&self, new: &Self) -> bool {
        match (self, new) {
            (Self::Int, Self::Long) => true,
            (Self::Decimal(precision, scale), Self::Decimal(new_precision, new_scale)) => {
                precision <= new_precision && scale == new_scale
            }
            (Self::Array(element), Self::Array(new)) => element.can_widen_to(new),
            _ => self == new,
        }
    }

    /// Whether a value has the same key bytes, with the same meaning, under this type and `other`.
    pub fn has_same_key_encoding(&self, other: &Self) -> bool {
        self.to_key_type() == other.to_key_type()
    }

    /// Whether Avro's schema resolution reads a field of this type as `new` without changing its meaning.
    pub fn can_promote_to(&self, new: &Self) -> bool {
        match (self, new) {
            (Self::Int | Self::Long, Self::Float | Self::Double) | (Self::Float, Self::Double) => true,
            (Self::Array(element), Self::Array(new)) => element.can_promote_to(new),
            _ => self.can_widen_to(new),
        }
    }

    /// The type in a key, where every integer is a long.
    pub fn to_key_type(&self) -> Self {
        match self {
            Self::Int => Self::Long,
            // A key's schema never changes, so it must allow the column's precision to grow.
            Self::Decimal(precision, scale) => Self::Decimal(KEY_PRECISION.max(*precision), *scale),
            Self::Array(element) => Self::from_element(element.to_key_type()),
            other => other.clone(),
        }
    }
}
