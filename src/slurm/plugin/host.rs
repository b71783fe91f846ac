//! The Slurm program that loaded us: its version, its log, its functions and its stock plugin.

use std::ffi::{CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use libc::RTLD_DEFAULT;

use super::abi::{self, BuildPrologState, Internals, Logger, RocmSmi, SetPrologVariables, StockPlugin};
use crate::ffi;
use crate::slurm::release::Release;

#[unsafe(no_mangle)]
static plugin_name: [u8; 9] = *b"gpufence\0";
#[unsafe(no_mangle)]
static plugin_type: [u8; 9] = *b"gres/gpu\0";
/// Slurm wants its own version here, to the last digit, and looks right after loading the file.
#[unsafe(no_mangle)]
static plugin_version: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = adopt_host;

const STOCK_PLUGIN: &str = "gres_gpu.so";
/// Any of Slurm's plugins will do. Nearly every program has the first loaded already.
const VERSION_SOURCES: [&str; 3] = ["auth_munge.so", STOCK_PLUGIN, "auth_slurm.so"];

extern "C" fn adopt_host() {
    // SAFETY: these are Slurm's logging functions, or absent in any other program.
    let Ok(logger) = (unsafe { Logger::find(RTLD_DEFAULT) }) else { return };
    ffi::guarded((), || {
        static LOGGER: OnceLock<Logger> = OnceLock::new();
        if log::set_logger(LOGGER.get_or_init(|| logger)).is_ok() {
            log::set_max_level(log::LevelFilter::Info);
        }
        let version = VERSION_SOURCES.iter().find_map(|name| {
            // SAFETY: every Slurm plugin has this `uint32_t`, and stays loaded.
            unsafe { Some(*abi::function::<*const u32>(open_plugin(name).ok()?, "plugin_version").ok()?) }
        });
        match version {
            Some(version) => plugin_version.store(version, Relaxed),
            None => {
                log::error!("cannot tell Slurm's version: none of its plugins is in {:?}", plugin_folders())
            }
        }
    });
}

pub fn release() -> Release {
    Release(plugin_version.load(Relaxed))
}

/// Slurm's plugins lie beside `libslurmfull.so`, or under the prefix of a program that has it built in.
fn plugin_folders() -> Vec<PathBuf> {
    // SAFETY: the address is only looked up.
    let core = unsafe { abi::function::<*const c_void>(RTLD_DEFAULT, "slurm_xcalloc") };
    let file = core
        .ok()
        .and_then(ffi::file_containing)
        .filter(|file| file.extension().is_some_and(|end| end == "so"));
    if let Some(folder) = file.as_deref().and_then(Path::parent) {
        return vec![folder.to_owned()];
    }
    let program = std::env::current_exe().unwrap_or_default();
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
    vec![prefix.join("lib/slurm"), prefix.join("lib64/slurm")]
}

fn open_plugin(name: &str) -> Result<*mut c_void, String> {
    let folders = plugin_folders();
    let path = folders.iter().map(|folder| folder.join(name)).find(|path| path.exists());
    let path = path.ok_or_else(|| format!("Slurm's own {name} is not in {folders:?}"))?;
    let c_path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    // SAFETY: this is how Slurm loads the same file. The handle is never closed.
    let handle = unsafe { libc::dlopen(c_path.as_ptr(), libc::RTLD_LAZY) };
    // SAFETY: the address is only compared.
    let name_address = || unsafe { abi::function::<*const u8>(handle, "plugin_name") };
    match handle.is_null() {
        true => Err(format!("cannot load {}", path.display())),
        // Wrapping ourselves would recurse without end.
        false if name_address() == Ok(plugin_name.as_ptr()) => {
            Err(format!("{} must stay Slurm's own", path.display()))
        }
        false => Ok(handle),
    }
}

pub struct Stock {
    pub plugin: StockPlugin,
    pub build_prolog_state: BuildPrologState,
    pub set_prolog_variables: SetPrologVariables,
}

/// The plugin that we wrap. Its absence is logged once.
pub fn stock() -> Option<&'static Stock> {
    static STOCK: OnceLock<Option<Stock>> = OnceLock::new();
    let load = || {
        let library = open_plugin(STOCK_PLUGIN)?;
        let stem = if release().is_22_05() { "gres_p_epilog" } else { "gres_p_prep" };
        // SAFETY: these are the entry points of a gres plugin, and `init` is called once, first.
        unsafe {
            let stock = Stock {
                plugin: StockPlugin::find(library)?,
                build_prolog_state: abi::function(library, &format!("{stem}_build_env"))?,
                set_prolog_variables: abi::function(library, &format!("{stem}_set_env"))?,
            };
            match abi::function::<unsafe extern "C" fn() -> c_int>(library, "init").map(|init| init()) {
                Ok(abi::SUCCESS) | Err(_) => Ok(stock),
                Ok(_) => Err(format!("Slurm's own {STOCK_PLUGIN} failed to start")),
            }
        }
    };
    STOCK.get_or_init(|| load().inspect_err(|error: &String| log::error!("{error}")).ok()).as_ref()
}

/// Fails on a series that we do not know, so that none of its structures is ever touched.
pub fn internals() -> Result<&'static Internals, String> {
    static INTERNALS: OnceLock<Result<Internals, String>> = OnceLock::new();
    // SAFETY: the declarations were compared with this series.
    let find = || release().require_known().and_then(|()| unsafe { Internals::find(RTLD_DEFAULT) });
    INTERNALS.get_or_init(find).as_ref().map_err(Clone::clone)
}

/// ROCm SMI lists the GPUs that it can open when it starts. Up to 25.05 that is before slurmstepd has
/// entered its cgroup, and Slurm would set the clocks of the node's first GPUs instead of the step's.
pub fn restart_rocm_smi() {
    // SAFETY: these are the library's public functions, and no task runs yet that Slurm would ask it about.
    unsafe {
        let Ok(library) = RocmSmi::find(RTLD_DEFAULT) else { return };
        if (library.rsmi_shut_down)() == abi::SUCCESS {
            (library.rsmi_init)(0);
        }
    }
}

/// Has `handler` run before each `fork` of this process.
pub fn before_each_fork(handler: extern "C" fn()) {
    let own_file = ffi::file_containing(handler as *const c_void);
    let Some(own_file) = own_file.and_then(|file| CString::new(file.as_os_str().as_bytes()).ok()) else {
        return;
    };
    // SAFETY: the handle is never closed, so the handler stays loaded. It takes no arguments and does not unwind.
    // Handlers run in the reverse order of their registration, so Slurm's own have not yet locked its log.
    unsafe {
        if !libc::dlopen(own_file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_null() {
            libc::pthread_atfork(Some(handler), None, None);
        }
    }
}

/// Text from a driver or a file cannot end a C string early or forge a line of the log.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace(char::is_control, " ")).unwrap_or_default()
}

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    /// In slurmstepd, errors also reach the job's standard error.
    fn log(&self, record: &log::Record) {
        let write = if record.level() == log::Level::Error { self.slurm_error } else { self.slurm_info };
        // SAFETY: the format takes one C string.
        unsafe { write(c"gpufence: %s".as_ptr(), c_string(&record.args().to_string()).as_ptr()) }
    }

    fn flush(&self) {}
}
