//! Measures a piece of code: its heap allocations, and the branches that it reaches.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

thread_local! {
    /// The bytes in use, and their peak.
    static HEAP_BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
    static ALLOCATION_COUNT: Cell<usize> = const { Cell::new(0) };
}

fn add_heap_bytes(byte_count: isize) {
    let (used_bytes, peak_bytes) = HEAP_BYTES.get();
    HEAP_BYTES.set((used_bytes + byte_count, peak_bytes.max(used_bytes + byte_count)));
}

// SAFETY: every call is forwarded unchanged. The default `realloc` and `alloc_zeroed` call these two methods.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        add_heap_bytes(layout.size() as isize);
        ALLOCATION_COUNT.set(ALLOCATION_COUNT.get() + 1);
        // SAFETY: the caller's contract is the system allocator's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        add_heap_bytes(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Returns the result of `function`, and the most bytes that it held on this thread.
pub(super) fn measure_peak_memory<T>(function: impl FnOnce() -> T) -> (T, usize) {
    HEAP_BYTES.set((0, 0));
    (function(), HEAP_BYTES.get().1 as usize)
}

/// Returns the result of `function`, and the number of its allocations and reallocations on this thread.
pub(crate) fn count_allocations<T>(function: impl FnOnce() -> T) -> (T, usize) {
    ALLOCATION_COUNT.set(0);
    (function(), ALLOCATION_COUNT.get())
}

/// One for each branch, in a build with coverage instrumentation.
static BRANCH_COUNTERS: OnceLock<&[AtomicU8]> = OnceLock::new();

/// LLVM's instrumentation calls this before `main`.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sanitizer_cov_8bit_counters_init(start: *const AtomicU8, end: *const AtomicU8) {
    // SAFETY: these are the bounds of one section of bytes, which lasts as long as the process.
    BRANCH_COUNTERS.get_or_init(|| unsafe { std::slice::from_raw_parts(start, end.offset_from_unsigned(start)) });
}

/// The counters of a set of branches, all zero until the branch is reached.
pub(super) struct BranchCoverage(Vec<&'static AtomicU8>);

impl BranchCoverage {
    pub fn from_unreached_branches() -> Self {
        let mut branches = Self(BRANCH_COUNTERS.get().copied().unwrap_or_default().iter().collect());
        branches.take_reached_branches();
        branches
    }

    /// Removes the branches that were reached since the last call, and resets their counters.
    pub fn take_reached_branches(&mut self) -> Self {
        let reached = Self(self.0.extract_if(.., |counter| counter.load(Relaxed) > 0).collect());
        reached.0.iter().for_each(|counter| counter.store(0, Relaxed));
        reached
    }

    /// Whether `function` reaches one of the branches, which is then removed.
    pub fn is_reached_by(&mut self, function: impl FnOnce()) -> bool {
        !self.0.is_empty() && {
            function();
            !self.take_reached_branches().0.is_empty()
        }
    }
}
