//! Memory that a process shares with the children that it forks afterwards.

use std::io;
use std::ops::Deref;
use std::sync::atomic::AtomicU8;

/// A shared memory mapping, in which a parent sees what its child writes. It is unmapped when dropped.
pub struct SharedBytes(&'static [AtomicU8]);

impl SharedBytes {
    /// Maps `length` bytes of shared memory, all set to zero.
    pub fn zeroed(length: usize) -> io::Result<Self> {
        let (access, sharing) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), length.max(1), access, sharing, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the mapping is zeroed and long enough, and `deref` lends it out only until `drop`.
        Ok(Self(unsafe { std::slice::from_raw_parts(start.cast(), length) }))
    }
}

impl Deref for SharedBytes {
    type Target = [AtomicU8];

    fn deref(&self) -> &[AtomicU8] {
        self.0
    }
}

impl Drop for SharedBytes {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `zeroed` made, and nothing borrows it any more.
        unsafe { libc::munmap(self.0.as_ptr().cast_mut().cast(), self.0.len().max(1)) };
    }
}
