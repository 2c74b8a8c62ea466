//! A temporary file that has no name, so the kernel frees it when the process ends in any way.
//!
//! Its content is encrypted with a random key that stays in memory, which makes the locations as opaque as the hashes.

use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use openssl::symm::{Cipher, encrypt};

use crate::config::LoadConfig;
use crate::error::{Error, ErrorCode, Result};

/// Both the size of a cipher block, and the unit of every offset and length.
pub(super) const WORD_BYTES: usize = 16;
/// The database may share the file system, so a twentieth of it is left free, up to this size.
const MAX_RESERVED_BYTES: u64 = 1 << 30;

/// The size of all spill files of this process.
static SPILLED_BYTES: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Debug)]
pub struct SpillSettings {
    pub directory: PathBuf,
    /// For the entries of the table and of its topics together. Every other buffer is a fraction of it.
    pub memory_bytes: usize,
    pub max_spilled_bytes: Option<u64>,
}

impl SpillSettings {
    pub fn from_config(config: &LoadConfig) -> Self {
        Self {
            directory: config.spill_directory.clone().unwrap_or_else(get_default_directory),
            memory_bytes: config.spill_after_megabytes.saturating_mul(1 << 20),
            max_spilled_bytes: config.max_spill_megabytes.map(|megabytes| megabytes.saturating_mul(1 << 20)),
        }
    }

    fn build_error(&self, reason: impl Display) -> Error {
        let cause = format!("cannot write a comparison's temporary file in {}: {reason}", self.directory.display());
        let mend = "set `spill_directory` in [load] to a writable directory with 100 bytes free for each row of the \
                    table, and raise `max_spill_megabytes` if it is set";
        Error::new(ErrorCode::SpillFailed, cause, mend)
    }
}

/// `/tmp` is often backed by memory.
fn get_default_directory() -> PathBuf {
    let disk_directory = PathBuf::from("/var/tmp");
    if std::env::var_os("TMPDIR").is_none() && disk_directory.is_dir() { disk_directory } else { std::env::temp_dir() }
}

pub(super) struct SpillFile {
    settings: SpillSettings,
    file: File,
    cipher_key: [u8; 16],
    length: u64,
}

impl SpillFile {
    pub fn create_file(settings: &SpillSettings) -> Result<Self> {
        let file = tempfile::tempfile_in(&settings.directory).map_err(|error| settings.build_error(error))?;
        let mut cipher_key = [0; _];
        openssl::rand::rand_bytes(&mut cipher_key).map_err(|error| settings.build_error(error))?;
        Ok(Self { settings: settings.clone(), file, cipher_key, length: 0 })
    }

    pub fn get_length(&self) -> u64 {
        self.length
    }

    /// After an error the file must be dropped.
    pub fn append_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let (offset, byte_count) = (self.length, bytes.len() as u64);
        self.length += byte_count;
        let spilled_bytes = SPILLED_BYTES.fetch_add(byte_count, Relaxed) + byte_count;
        if let Some(limit) = self.settings.max_spilled_bytes.filter(|&limit| spilled_bytes > limit) {
            return Err(self.settings.build_error(format_args!("it exceeds max_spill_megabytes = {}", limit >> 20)));
        }
        // A file system that reports no size is limited only by its write errors.
        if let Ok(usage) = rustix::fs::fstatvfs(&self.file)
            && usage.f_blocks > 0
        {
            let [free_bytes, total_bytes] = [usage.f_bavail, usage.f_blocks].map(|count| count * usage.f_frsize);
            if free_bytes < byte_count + MAX_RESERVED_BYTES.min(total_bytes / 20) {
                let reason = format!("its file system has only {} MB free", free_bytes >> 20);
                return Err(self.settings.build_error(reason));
            }
        }
        let ciphertext = self.apply_keystream(offset, bytes)?;
        self.file.write_all_at(&ciphertext, offset).map_err(|error| self.settings.build_error(error))
    }

    pub fn read_bytes(&self, offset: u64, byte_count: usize) -> Result<Vec<u8>> {
        let mut ciphertext = vec![0; byte_count];
        self.file.read_exact_at(&mut ciphertext, offset).map_err(|error| self.settings.build_error(error))?;
        self.apply_keystream(offset, &ciphertext)
    }

    /// In counter mode, this both encrypts and decrypts, from any block of the file.
    fn apply_keystream(&self, offset: u64, bytes: &[u8]) -> Result<Vec<u8>> {
        let counter = u128::from(offset / WORD_BYTES as u64).to_be_bytes();
        encrypt(Cipher::aes_128_ctr(), &self.cipher_key, Some(&counter), bytes)
            .map_err(|error| self.settings.build_error(error))
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        SPILLED_BYTES.fetch_sub(self.length, Relaxed);
    }
}
