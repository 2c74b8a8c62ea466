//! The secrets that masks need. A stored definition has only their fingerprints.

use std::sync::Arc;

use super::salted_hash::SaltedHash;
use super::transform::{CellTransform, HmacKey};
use crate::model::definition::ColumnMasking;
use crate::model::mask::Mask;

#[derive(Clone, Default)]
pub struct MaskSecrets {
    /// Each secret follows its fingerprint.
    hmac_key: Option<(String, HmacKey)>,
    salts: Vec<(String, Arc<str>)>,
}

impl MaskSecrets {
    pub fn new<'a>(hmac_key: Option<&[u8]>, salts: impl Iterator<Item = &'a str>) -> Self {
        Self {
            hmac_key: hmac_key.map(HmacKey::new).map(|key| (key.compute_fingerprint(), key)),
            salts: salts.map(|salt| (HmacKey::new(salt.as_bytes()).compute_fingerprint(), salt.into())).collect(),
        }
    }

    /// `salt` is one of those that `new` was given.
    pub fn build_masking(&self, mask: Mask, salt: Option<&str>) -> ColumnMasking {
        let fingerprint = match mask {
            Mask::Hmac => self.hmac_key.as_ref().map(|(fingerprint, _)| fingerprint),
            Mask::Hash(_) => {
                self.salts.iter().find(|(_, known)| Some(&**known) == salt).map(|(fingerprint, _)| fingerprint)
            }
            _ => None,
        };
        ColumnMasking { mask, key_fingerprint: fingerprint.cloned() }
    }

    /// Whether these secrets give the values that `masking` was stored with.
    pub fn has_secret(&self, masking: &ColumnMasking) -> bool {
        match masking.mask {
            Mask::Hmac => self.build_masking(Mask::Hmac, None) == *masking,
            Mask::Hash(_) => self.find_salt(masking).is_some(),
            _ => true,
        }
    }

    fn find_salt(&self, masking: &ColumnMasking) -> Option<&Arc<str>> {
        let mut salts = self.salts.iter();
        salts.find(|(fingerprint, _)| Some(fingerprint) == masking.key_fingerprint.as_ref()).map(|(_, salt)| salt)
    }

    /// A definition whose secret is missing has an error and is never used. If it were, the value would be redacted.
    pub fn build_transform(&self, masking: &ColumnMasking) -> CellTransform {
        let transform = match masking.mask {
            Mask::Hmac => self.hmac_key.as_ref().map(|(_, key)| CellTransform::Hmac(key.clone())),
            Mask::Hash(mask) => {
                self.find_salt(masking).map(|salt| CellTransform::Hash(SaltedHash::new(mask, Arc::clone(salt))))
            }
            Mask::Redact => None,
            Mask::Last(character_count) => Some(CellTransform::Last(character_count)),
            Mask::First(character_count) => Some(CellTransform::First(character_count)),
            Mask::FirstBytes(byte_count) => Some(CellTransform::FirstBytes(byte_count)),
            Mask::Stars(character_count) => Some(CellTransform::Stars("*".repeat(character_count.into()))),
        };
        transform.unwrap_or(CellTransform::Redact)
    }
}
