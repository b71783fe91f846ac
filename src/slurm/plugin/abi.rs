//! Our own declarations of the few Slurm structures and functions that we touch. Slurm installs no
//! header for them. They hold for the series listed in `../release.rs`.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;

pub type List = *mut c_void;
pub type Bits = *mut c_void;
pub type Buffer = *mut c_void;
pub type Spank = *mut c_void;
pub type Environment = *mut *mut *mut c_char;

pub const SUCCESS: c_int = 0;
pub const FAILURE: c_int = -1;

/// `gres_slurmd_conf_t`
#[repr(C)]
pub struct GresRecord {
    pub flags: u32,
    pub count: u64,
    pub cpu_count: u32,
    pub cores: *mut c_char,
    pub cpu_bits: Bits,
    pub files: *mut c_char,
    pub links: *mut c_char,
    pub name: *mut c_char,
    pub type_name: *mut c_char,
    pub unique_id: *mut c_char,
    pub plugin_id: u32,
}

pub const SEVERAL_FILES: u32 = 0x1;
pub const HAS_FILE: u32 = 0x2;
pub const HAS_TYPE: u32 = 0x4;
pub const SETS_CUDA_MASK: u32 = 0x20;
pub const SETS_ROCR_MASK: u32 = 0x40;
pub const SHARED: u32 = 0x200;
pub const ONE_SHARING: u32 = 0x400;
pub const SETS_ZE_MASK: u32 = 0x800;
pub const EXPLICIT: u32 = 0x1000;

/// The start of `buf_t`.
#[repr(C)]
pub struct BufferStart {
    magic: u32,
    pub bytes: *const u8,
    pub size: u32,
    pub position: u32,
}

/// The part of `gres_device_t` that all series share. There is one for each file of each record.
#[repr(C)]
pub struct GresDevice {
    pub record_index: c_int,
    pub allocated: c_int,
    pub major: u32,
    pub minor: u32,
    pub kind: c_int,
}

/// The start of `node_config_load_t` in 22.05.
#[repr(C)]
pub struct LoadContext2205 {
    pub cpu_count: u32,
    pub in_slurmd: bool,
}

/// The start of `node_config_load_t` from 23.02 on.
#[repr(C)]
pub struct LoadContext {
    pub cpu_count: u32,
    pub gres_name: *mut c_char,
    pub in_slurmd: bool,
}

/// The start of `slurmd_conf_t`, which slurmd's `conf` points to.
#[repr(C)]
pub struct SlurmdConf<Start> {
    start: Start,
    others: [*const c_void; 4],
    cpus: u16,
    boards: u16,
    sockets: u16,
    threads: u16,
    reserved_cpus: *const c_char,
    reserved_cores: u16,
    reserved_memory: u64,
    pub cores_per_socket: u16,
}

/// Three pointers to the program's name and arguments.
pub type StartUpTo2302 = [*const c_void; 3];

#[repr(C)]
pub struct StartFrom2311 {
    arguments: [*const c_void; 2],
    argument_count: c_int,
    program: [c_char; libc::PATH_MAX as usize],
}

#[cfg(target_pointer_width = "64")]
const _: () = {
    assert!(size_of::<GresRecord>() == 88 && offset_of!(GresRecord, files) == 40);
    assert!(offset_of!(GresRecord, plugin_id) == 80 && offset_of!(GresDevice, kind) == 16);
    assert!(offset_of!(BufferStart, position) == 20);
    assert!(offset_of!(LoadContext2205, in_slurmd) == 4 && offset_of!(LoadContext, in_slurmd) == 16);
    assert!(offset_of!(SlurmdConf<StartUpTo2302>, cores_per_socket) == 88);
    assert!(offset_of!(SlurmdConf<StartFrom2311>, cores_per_socket) == 4184);
};

/// Values of `spank_item_t`.
pub const JOB_ID: c_int = 2;
pub const STEP_ID: c_int = 3;
pub const LOCAL_TASK_COUNT: c_int = 6;
pub const TASK_ID: c_int = 11;
pub const TASK_PID: c_int = 14;
pub const RESTART_COUNT: c_int = 29;

pub const INTERACTIVE_STEP: u32 = 0xffff_fffa;
pub const BATCH_STEP: u32 = 0xffff_fffb;
pub const EXTERN_STEP: u32 = 0xffff_fffc;

pub type Visitor = unsafe extern "C" fn(item: *mut c_void, state: *mut c_void) -> c_int;

/// Declares a struct of function pointers, each found under its field's name.
macro_rules! functions {
    ($(#[$about:meta])* $table:ident { $($name:ident: $signature:ty,)* }) => {
        $(#[$about])*
        pub struct $table { $(pub $name: $signature,)* }

        impl $table {
            /// # Safety
            /// `library` must be a `dlopen` handle, and its functions must be as declared.
            pub unsafe fn find(library: *mut c_void) -> Result<Self, String> {
                // SAFETY: as the caller promised.
                unsafe { Ok(Self { $($name: function(library, stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    /// In every Slurm program.
    Logger {
        slurm_error: unsafe extern "C" fn(*const c_char, ...),
        slurm_info: unsafe extern "C" fn(*const c_char, ...),
    }
}

functions! {
    /// Slurm's public interface for SPANK plugins.
    SpankFunctions {
        spank_get_item: unsafe extern "C" fn(Spank, c_int, ...) -> c_int,
        spank_getenv: unsafe extern "C" fn(Spank, *const c_char, *mut c_char, c_int) -> c_int,
        spank_setenv: unsafe extern "C" fn(Spank, *const c_char, *const c_char, c_int) -> c_int,
        spank_unsetenv: unsafe extern "C" fn(Spank, *const c_char) -> c_int,
    }
}

functions! {
    /// In the daemons. Slurm frees what we give it, so that must come from its allocator.
    Internals {
        slurm_xcalloc: unsafe extern "C" fn(usize, usize, bool, bool, *const c_char, c_int, *const c_char) -> *mut c_void,
        slurm_xfree: unsafe extern "C" fn(*mut *mut c_char),
        slurm_xstrdup: unsafe extern "C" fn(*const c_char) -> *mut c_char,
        slurm_list_append: unsafe extern "C" fn(List, *mut c_void),
        slurm_list_for_each: unsafe extern "C" fn(List, Visitor, *mut c_void) -> c_int,
        slurm_list_delete_all: unsafe extern "C" fn(List, Visitor, *mut c_void) -> c_int,
        slurm_bit_alloc: unsafe extern "C" fn(i64) -> Bits,
        slurm_bit_size: unsafe extern "C" fn(Bits) -> i64,
        slurm_bit_test: unsafe extern "C" fn(Bits, i64) -> c_int,
        slurm_bit_unfmt: unsafe extern "C" fn(Bits, *const c_char) -> c_int,
        slurm_packmem: unsafe extern "C" fn(*const u8, u32, Buffer),
        slurm_getenvp: unsafe extern "C" fn(*mut *mut c_char, *const c_char) -> *const c_char,
        slurm_unsetenvp: unsafe extern "C" fn(*mut *mut c_char, *const c_char),
        slurm_env_array_overwrite: unsafe extern "C" fn(Environment, *const c_char, *const c_char) -> c_int,
        gres_build_id: unsafe extern "C" fn(*const c_char) -> u32,
        gres_use_local_device_index: unsafe extern "C" fn() -> bool,
    }
}

pub type RangeConverter = unsafe extern "C" fn(*const c_char, *mut *mut c_char) -> c_int;

functions! {
    /// In slurmd. `mac` is the kernel's numbering of CPUs, and `abs` Slurm's numbering of cores.
    CpuFunctions {
        xcpuinfo_mac_to_abs: RangeConverter,
        xcpuinfo_abs_to_mac: RangeConverter,
    }
}

functions! {
    /// The stock plugin's entry points that every series has.
    StockPlugin {
        gres_p_node_config_load: unsafe extern "C" fn(List, *mut c_void) -> c_int,
        gres_p_job_set_env: unsafe extern "C" fn(Environment, Bits, u64, c_int),
        gres_p_step_set_env: unsafe extern "C" fn(Environment, Bits, u64, c_int),
        gres_p_task_set_env: unsafe extern "C" fn(Environment, Bits, u64, Bits, c_int),
        gres_p_send_stepd: unsafe extern "C" fn(Buffer),
        gres_p_recv_stepd: unsafe extern "C" fn(Buffer),
        gres_p_get_devices: unsafe extern "C" fn() -> List,
        gres_p_step_hardware_init: unsafe extern "C" fn(Bits, *mut c_char),
        gres_p_step_hardware_fini: unsafe extern "C" fn(),
    }
}

functions! {
    /// AMD's library, which Slurm loads for `AutoDetect=rsmi`.
    RocmSmi {
        rsmi_init: unsafe extern "C" fn(u64) -> c_int,
        rsmi_shut_down: unsafe extern "C" fn() -> c_int,
    }
}

pub type BuildPrologState = unsafe extern "C" fn(*mut c_void) -> *mut c_void;
pub type SetPrologVariables = unsafe extern "C" fn(Environment, *mut c_void, c_int);

/// # Safety
/// `library` must be a `dlopen` handle, and `F` the type of a pointer to the symbol.
pub unsafe fn function<F: Copy>(library: *mut c_void, name: &str) -> Result<F, String> {
    const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
    // SAFETY: the name ends in NUL, and the caller vouches for the rest.
    unsafe {
        let address = libc::dlsym(library, format!("{name}\0").as_ptr().cast());
        if address.is_null() {
            Err(format!("Slurm has no {name}"))
        } else {
            Ok(std::mem::transmute_copy(&address))
        }
    }
}
