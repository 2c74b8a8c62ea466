//! Has glibc return a comparison's freed buffers to the kernel.
//!
//! By default, freeing a large buffer raises the amount that each arena may keep. Successive comparisons run on threads
//! with different arenas, so the process would grow by that amount for each of them.

/// It applies to the whole process, and is safe to repeat.
pub(super) fn limit_retained_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for parameter in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // Above the size of a chunk's buffer, so that a load still reuses those.
        const THRESHOLD_BYTES: libc::c_int = 4 << 20;
        // SAFETY: it takes no pointer, and either threshold is valid for the existing allocations.
        unsafe { libc::mallopt(parameter, THRESHOLD_BYTES) };
    }
}
