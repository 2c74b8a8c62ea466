//! The values of a message's `op` and `cause` fields.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Read,
    Create,
    Update,
    Delete,
    Truncate,
}

impl Op {
    pub const ALL: [Self; 5] = [Self::Read, Self::Create, Self::Update, Self::Delete, Self::Truncate];

    /// The inverse of [`Self::as_str`].
    #[inline]
    pub fn from_code(code: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|op| op.as_str().as_bytes() == code)
    }

    /// As in the envelope's `op`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Read => "r",
            Self::Create => "c",
            Self::Update => "u",
            Self::Delete => "d",
            Self::Truncate => "t",
        }
    }
}

/// Distinguishes the application's changes from the records of a load, a sweep or a TRUNCATE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventCause {
    Change,
    Load,
    Sweep,
    Truncate,
}

impl EventCause {
    pub const ALL: [Self; 4] = [Self::Change, Self::Load, Self::Sweep, Self::Truncate];

    /// As in `source.cause`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Change => "change",
            Self::Load => "load",
            Self::Sweep => "sweep",
            Self::Truncate => "truncate",
        }
    }
}
