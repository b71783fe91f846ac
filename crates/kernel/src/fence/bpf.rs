//! Safe wrappers for the `bpf` system calls that load, attach, detach and list cgroup device filters.
//!
//! The numbers and the layouts of the structures are those of `linux/bpf.h`.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::program::Instruction;

const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_DETACH: i32 = 9;
const PROG_GET_FD_BY_ID: i32 = 13;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const PROG_QUERY: i32 = 16;

const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// An attach flag: a program on a descendant cgroup applies instead of this one.
pub const ALLOW_OVERRIDE: u32 = 1;
/// An attach flag: other programs may be attached to the cgroup and its descendants, and all of them apply.
pub const ALLOW_MULTI: u32 = 2;
/// A query flag: also list the programs that the cgroup inherits.
const QUERY_EFFECTIVE: u32 = 1;

/// The most programs that a query lists. The kernel allows 64 on one cgroup, and its ancestors add theirs.
const MAX_LISTED: usize = 1024;

/// The argument of `PROG_LOAD`.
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
    /// Unused space. Valgrind 3.19 reads these two fields, whatever size we pass.
    later_fields: [u32; 2],
}

/// The argument of `PROG_ATTACH` and `PROG_DETACH`.
#[repr(C)]
struct AttachRequest {
    cgroup: i32,
    program: i32,
    attach_type: u32,
    flags: u32,
}

/// The argument of `PROG_QUERY`.
#[repr(C)]
#[derive(Default)]
struct QueryRequest {
    cgroup: i32,
    attach_type: u32,
    query_flags: u32,
    attach_flags: u32,
    ids: u64,
    count: u32,
    /// Unused space. Newer kernels write a revision number here, whatever size we pass.
    later_fields: [u32; 25],
}

/// The argument of `OBJ_GET_INFO_BY_FD`.
#[repr(C)]
struct InfoRequest {
    object: i32,
    size: u32,
    info: u64,
}

/// The kernel's `struct bpf_prog_info`, up to the program's name.
#[repr(C)]
#[derive(Default)]
struct ProgramInfo {
    earlier_fields: [u64; 8],
    name: [u8; 16],
}

/// The device filters that a query found for a cgroup.
pub struct Programs {
    pub ids: Vec<u32>,
    flags: u32,
}

impl Programs {
    /// Whether the programs were attached with `ALLOW_MULTI`, so that another may be attached beside them.
    pub fn allows_more(&self) -> bool {
        self.flags & ALLOW_MULTI != 0
    }
}

/// Loads `program` into the kernel as a device filter called `name`. It has no effect until it is attached.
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
            // The kernel's verifier gives up when a signal is pending, so try again.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // SAFETY: the result is a new descriptor.
            result => return result.map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) }),
        }
    }
}

/// Opens the loaded program that has this id. Fails with `NotFound` if it has been unloaded.
pub fn program_by_id(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: the request holds no pointer, and the result is a new descriptor.
    unsafe { call(PROG_GET_FD_BY_ID, &mut [id, 0, 0]).map(|descriptor| OwnedFd::from_raw_fd(descriptor)) }
}

/// Returns `name` as the kernel stores a program's name: cut or padded with zeros to 16 bytes.
pub fn padded(name: &str) -> [u8; 16] {
    std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0))
}

/// Returns the name under which `program` was loaded, padded with zeros.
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

/// Attaches `program` to `cgroup` as a device filter, which outlives this process and both descriptors. With
/// `ALLOW_MULTI` it is added to the filters there. Otherwise it replaces one that was attached with the same `flags`.
pub fn attach(cgroup: &File, program: &OwnedFd, flags: u32) -> io::Result<()> {
    change_attachment(PROG_ATTACH, cgroup, program, flags)
}

/// Takes the device filter `program` off `cgroup`. If the cgroup's filter was attached without `ALLOW_MULTI`, the
/// kernel takes that one off, whichever it is.
pub fn detach(cgroup: &File, program: &OwnedFd) -> io::Result<()> {
    change_attachment(PROG_DETACH, cgroup, program, 0)
}

/// Makes the call `command`, which must be `PROG_ATTACH` or `PROG_DETACH`, for a device filter of `cgroup`.
fn change_attachment(command: i32, cgroup: &File, program: &OwnedFd, flags: u32) -> io::Result<()> {
    let mut request = AttachRequest {
        cgroup: cgroup.as_raw_fd(),
        program: program.as_raw_fd(),
        attach_type: ATTACH_CGROUP_DEVICE,
        flags,
    };
    // SAFETY: both commands take this request, which holds no pointer.
    unsafe { call(command, &mut request) }.map(drop)
}

/// Lists the device filters attached to `cgroup` itself, without those that it inherits.
pub fn attached(cgroup: &File) -> io::Result<Programs> {
    query(cgroup, 0)
}

/// Lists all device filters that apply to `cgroup`: its own first, then its ancestors', the nearest first.
pub fn effective(cgroup: &File) -> io::Result<Programs> {
    query(cgroup, QUERY_EFFECTIVE)
}

/// Asks the kernel for the device filters of `cgroup`. `query_flags` says whether inherited ones count.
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

/// Makes the `bpf` system call and returns its result, which for some commands is a new descriptor.
///
/// # Safety
/// `request` must be laid out as `command` expects, and its pointers must be valid.
unsafe fn call<T>(command: i32, request: &mut T) -> io::Result<i32> {
    // SAFETY: as the caller promised.
    match unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(request), size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
