//! The `bpf` system calls that a device filter needs. Layouts are those of `linux/bpf.h`.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::program::Instruction;

const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_GET_FD_BY_ID: i32 = 13;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const PROG_QUERY: i32 = 16;

const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
pub const ALLOW_OVERRIDE: u32 = 1;
pub const ALLOW_MULTI: u32 = 2;
const QUERY_EFFECTIVE: u32 = 1;

/// The kernel allows 64 programs on one cgroup; this leaves room for those of its ancestors.
const MAX_LISTED: usize = 1024;

#[repr(C)]
#[derive(Default)]
struct LoadRequest {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    licence: u64,
    log_level: u32,
    log_size: u32,
    log: u64,
    kernel_version: u32,
    flags: u32,
    name: [u8; 16],
    /// Valgrind 3.19 reads these two, whatever size it is told.
    later_fields: [u32; 2],
}

#[repr(C)]
struct AttachRequest {
    cgroup: i32,
    program: i32,
    attach_type: u32,
    flags: u32,
}

#[repr(C)]
#[derive(Default)]
struct QueryRequest {
    cgroup: i32,
    attach_type: u32,
    query_flags: u32,
    attach_flags: u32,
    ids: u64,
    count: u32,
    /// Newer kernels write a revision number here, whatever size they are told.
    later_fields: [u32; 25],
}

#[repr(C)]
struct InfoRequest {
    object: i32,
    size: u32,
    info: u64,
}

#[repr(C)]
#[derive(Default)]
struct ProgramInfo {
    earlier_fields: [u64; 8],
    name: [u8; 16],
}

pub struct Programs {
    pub ids: Vec<u32>,
    flags: u32,
}

impl Programs {
    pub fn allows_more(&self) -> bool {
        self.flags & ALLOW_MULTI != 0
    }
}

pub fn load(program: &[Instruction], name: &str) -> io::Result<OwnedFd> {
    let mut request = LoadRequest {
        program_type: PROG_TYPE_CGROUP_DEVICE,
        instruction_count: program.len() as u32,
        instructions: program.as_ptr() as u64,
        licence: c"MIT OR Apache-2.0".as_ptr() as u64,
        name: padded(name),
        ..LoadRequest::default()
    };
    loop {
        // SAFETY: the request points to the instructions and a C string, which outlive the call.
        match unsafe { call(PROG_LOAD, &mut request) } {
            // The verifier gives up when a signal is pending.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // SAFETY: the result is a new descriptor.
            result => return result.map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) }),
        }
    }
}

pub fn program_by_id(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: the request holds no pointer, and the result is a new descriptor.
    unsafe { call(PROG_GET_FD_BY_ID, &mut [id, 0, 0]).map(|descriptor| OwnedFd::from_raw_fd(descriptor)) }
}

pub fn padded(name: &str) -> [u8; 16] {
    std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0))
}

pub fn name_of(program: &OwnedFd) -> io::Result<[u8; 16]> {
    let mut info = ProgramInfo::default();
    let mut request = InfoRequest {
        object: program.as_raw_fd(),
        size: size_of::<ProgramInfo>() as u32,
        info: &raw mut info as u64,
    };
    // SAFETY: the request points to `size` bytes, in which every length that would go with a pointer is zero.
    unsafe { call(OBJ_GET_INFO_BY_FD, &mut request) }?;
    Ok(info.name)
}

/// The attachment lasts as long as the cgroup.
pub fn attach(cgroup: &File, program: &OwnedFd, flags: u32) -> io::Result<()> {
    let mut request = AttachRequest {
        cgroup: cgroup.as_raw_fd(),
        program: program.as_raw_fd(),
        attach_type: ATTACH_CGROUP_DEVICE,
        flags,
    };
    // SAFETY: the request holds no pointer.
    unsafe { call(PROG_ATTACH, &mut request) }.map(drop)
}

/// The programs on this very cgroup.
pub fn attached(cgroup: &File) -> io::Result<Programs> {
    query(cgroup, 0)
}

/// The programs that apply to this cgroup, the nearest first.
pub fn effective(cgroup: &File) -> io::Result<Programs> {
    query(cgroup, QUERY_EFFECTIVE)
}

fn query(cgroup: &File, query_flags: u32) -> io::Result<Programs> {
    let mut ids = vec![0; MAX_LISTED];
    let mut request = QueryRequest {
        cgroup: cgroup.as_raw_fd(),
        attach_type: ATTACH_CGROUP_DEVICE,
        query_flags,
        ids: ids.as_mut_ptr() as u64,
        count: MAX_LISTED as u32,
        ..QueryRequest::default()
    };
    // SAFETY: the request points to room for `count` ids.
    unsafe { call(PROG_QUERY, &mut request) }?;
    ids.truncate(request.count as usize);
    Ok(Programs { ids, flags: request.attach_flags })
}

/// # Safety
/// `request` must be laid out as `command` expects, and its pointers must be valid.
unsafe fn call<T>(command: i32, request: &mut T) -> io::Result<i32> {
    // SAFETY: as the caller promised.
    match unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(request), size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
