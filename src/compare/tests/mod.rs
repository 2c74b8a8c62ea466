mod compaction;
mod join;
mod ranks;
mod sorter;

use super::SpillSettings;

fn build_settings(directory: &std::path::Path, memory_bytes: usize) -> SpillSettings {
    SpillSettings { directory: directory.into(), memory_bytes, max_spilled_bytes: None }
}
