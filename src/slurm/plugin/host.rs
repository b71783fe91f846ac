//! The Slurm program that has loaded us: its version, its log, its functions and its stock gres/gpu plugin.

use std::ffi::{CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use libc::RTLD_DEFAULT;

use super::abi::{self, Found, Internals, LoaderError, Logger, MissingSymbol, RocmSmi, StockEntryPoints};
use crate::ffi;
use crate::slurm::release::{Release, UnknownSeries};

#[unsafe(no_mangle)]
static plugin_name: [u8; 9] = *b"gpufence\0";
#[unsafe(no_mangle)]
static plugin_type: [u8; 9] = *b"gres/gpu\0";
/// The version of Slurm that this plugin claims to be built for. Slurm reads it right after loading the
/// file, and rejects the plugin unless it equals Slurm's own version to the last digit.
#[unsafe(no_mangle)]
static plugin_version: AtomicU32 = AtomicU32::new(0);

/// Makes the dynamic loader call [`adopt_log_and_version`] as it loads this file.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = adopt_log_and_version;

const STOCK_PLUGIN: &str = "gres_gpu.so";
/// The plugins of Slurm from which we try to read its version. Any plugin would do, and nearly every
/// Slurm program has already loaded the first.
const VERSION_SOURCES: [&str; 3] = ["auth_munge.so", STOCK_PLUGIN, "auth_slurm.so"];

/// Why we cannot use a part of the Slurm program that has loaded us.
#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error(transparent)]
    UnknownSeries(#[from] UnknownSeries),
    #[error(transparent)]
    MissingSymbol(#[from] MissingSymbol),
    #[error("Slurm's own {name} is not in {folders:?}")]
    MissingPlugin { name: &'static str, folders: Vec<PathBuf> },
    #[error("cannot load {}: {cause}", path.display())]
    CannotLoad { path: PathBuf, cause: LoaderError },
    #[error("{} has been replaced by gpufence, which needs Slurm's own file there; reinstall it, and put gpufence's folder into PluginDir", .0.display())]
    PluginIsOurs(PathBuf),
    #[error("Slurm's own {STOCK_PLUGIN} failed to start")]
    StockFailedToStart,
}

/// Sends our log to Slurm's, and sets `plugin_version` to Slurm's version, so that one file works with every release.
/// It does nothing in a program that is not part of Slurm. If the version cannot be found, that is logged and it stays
/// 0.
extern "C" fn adopt_log_and_version() {
    static LOGGER: OnceLock<Logger> = OnceLock::new();
    // SAFETY: these are Slurm's logging functions, and any other program lacks them.
    let Ok(logger) = (unsafe { Logger::find(RTLD_DEFAULT) }) else { return };
    ffi::guarded((), || {
        if log::set_logger(LOGGER.get_or_init(|| logger)).is_ok() {
            log::set_max_level(log::LevelFilter::Info);
        }
        let mut failures = Vec::new();
        for name in VERSION_SOURCES {
            match version_of_plugin(name) {
                Ok(version) => return plugin_version.store(version, Relaxed),
                Err(error) => failures.push(error.to_string()),
            }
        }
        log::error!("cannot tell Slurm's version: {}", failures.join("; "));
    });
}

/// Loads one of Slurm's own plugins, and returns the version of Slurm that it was built for.
fn version_of_plugin(name: &'static str) -> Result<u32, HostError> {
    let library = open_plugin(name)?;
    // SAFETY: every Slurm plugin has this number, and this one stays loaded.
    Ok(unsafe { *abi::find!(library, plugin_version)? })
}

/// Returns the release of the Slurm program that has loaded us, or 0.00.0 if that could not be found out.
pub fn release() -> Release {
    Release(plugin_version.load(Relaxed))
}

/// Returns the folders that may hold Slurm's own plugins. They lie beside `libslurmfull.so`, or under the
/// program's prefix if the program has that library built in.
fn plugin_folders() -> Vec<PathBuf> {
    // SAFETY: the function is not called; its address only shows which file has Slurm's common code.
    let allocator = unsafe { abi::find!(RTLD_DEFAULT, slurm_xcalloc) };
    let file = allocator.ok().and_then(|allocator| ffi::file_containing(allocator as *const c_void));
    let library = file.filter(|file| file.extension().is_some_and(|end| end == "so"));
    if let Some(folder) = library.as_deref().and_then(Path::parent) {
        return vec![folder.to_owned()];
    }
    let program = std::env::current_exe().unwrap_or_default();
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
    vec![prefix.join("lib/slurm"), prefix.join("lib64/slurm")]
}

/// Loads one of Slurm's own plugins by its file name, and returns a handle that is never closed. It fails if that file
/// is missing or cannot be loaded, and if it has been replaced by this library, because wrapping ourselves would
/// recurse without end.
fn open_plugin(name: &'static str) -> Result<*mut c_void, HostError> {
    let folders = plugin_folders();
    let path = folders.iter().map(|folder| folder.join(name)).find(|path| path.exists());
    let path = path.ok_or(HostError::MissingPlugin { name, folders })?;
    // SAFETY: Slurm loads the same file with the same flag.
    let library = unsafe { libc::dlopen(c_path(&path).as_ptr(), libc::RTLD_LAZY) };
    if library.is_null() {
        return Err(HostError::CannotLoad { path, cause: LoaderError::latest() });
    }
    // SAFETY: the handle is valid, and the address is only compared.
    let its_name = unsafe { abi::find!(library, plugin_name) };
    if its_name.is_ok_and(|address| std::ptr::addr_eq(address, &plugin_name)) {
        return Err(HostError::PluginIsOurs(path));
    }
    Ok(library)
}

/// Slurm's own gres/gpu plugin, which we wrap.
pub struct Stock {
    pub plugin: StockEntryPoints,
    pub build_prolog_state: Found<abi::gres_p_prep_build_env>,
    pub set_prolog_variables: Found<abi::gres_p_prep_set_env>,
}

/// Returns the stock plugin, which the first call loads and starts. If that fails, the reason is logged once, and this
/// and all later calls return `None`.
pub fn stock() -> Option<&'static Stock> {
    static STOCK: OnceLock<Option<Stock>> = OnceLock::new();
    STOCK.get_or_init(|| load_stock().inspect_err(|error| log::error!("{error}")).ok()).as_ref()
}

/// Loads the stock plugin, finds its entry points, and calls its `init` if it has one.
fn load_stock() -> Result<Stock, HostError> {
    let library = open_plugin(STOCK_PLUGIN)?;
    // SAFETY: these are the entry points of a gres plugin. Only `stock` calls this function, so `init` runs
    // once, and before any of the others.
    unsafe {
        let plugin = StockEntryPoints::find(library)?;
        let (build_prolog_state, set_prolog_variables) = if release().is_22_05() {
            (abi::find!(library, gres_p_epilog_build_env)?, abi::find!(library, gres_p_epilog_set_env)?)
        } else {
            (abi::find!(library, gres_p_prep_build_env)?, abi::find!(library, gres_p_prep_set_env)?)
        };
        if abi::find!(library, init).is_ok_and(|init| init() != abi::SUCCESS) {
            return Err(HostError::StockFailedToStart);
        }
        Ok(Stock { plugin, build_prolog_state, set_prolog_variables })
    }
}

/// Returns Slurm's internal functions. It fails if one is missing, and on a series that we do not know, so that we
/// never touch a structure whose layout may have changed. The first call's outcome is kept.
pub fn internals() -> Result<&'static Internals, &'static HostError> {
    static INTERNALS: OnceLock<Result<Internals, HostError>> = OnceLock::new();
    let find = || {
        release().require_known()?;
        // SAFETY: our header has been compared with Slurm's headers for this series.
        Ok(unsafe { Internals::find(RTLD_DEFAULT) }?)
    };
    INTERNALS.get_or_init(find).as_ref()
}

/// Restarts AMD's ROCm SMI library, if Slurm has loaded it, so that it lists only the step's GPUs. A failure is
/// ignored.
///
/// The library lists the GPUs that it can open when it starts. Up to 25.05 that is before slurmstepd has
/// entered its cgroup, and Slurm would set the clocks of the node's first GPUs instead of the step's.
pub fn restart_rocm_smi() {
    // SAFETY: these are the library's public functions, and no task runs yet that Slurm would ask it about.
    unsafe {
        let Ok(library) = RocmSmi::find(RTLD_DEFAULT) else { return };
        if (library.rsmi_shut_down)() == abi::ROCM_SMI_SUCCESS {
            (library.rsmi_init)(0);
        }
    }
}

/// Registers `handler` to run before each `fork` of this process, and keeps this library loaded for good. If that
/// fails, nothing is registered or reported. The handler may write to the log: such handlers run in the reverse order
/// of their registration, so Slurm's own have not locked it yet.
pub fn before_each_fork(handler: extern "C" fn()) {
    let Some(own_file) = ffi::file_containing(handler as *const c_void) else { return };
    // SAFETY: the handle is never closed, so the handler stays loaded. It takes no arguments and does not unwind.
    unsafe {
        if !libc::dlopen(c_path(&own_file).as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_null() {
            libc::pthread_atfork(Some(handler), None, None);
        }
    }
}

/// Converts the path of an existing file to a C string. Such a path cannot contain a NUL.
fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).unwrap_or_default()
}

/// Converts text to a C string, with a space in place of each control character, so that text from a
/// driver or a file cannot end the string early or forge a line of the log.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace(char::is_control, " ")).unwrap_or_default()
}

impl log::Log for Logger {
    /// Accepts every message, since Slurm applies its own log level.
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    /// Writes one message to Slurm's log. In slurmstepd, an error also reaches the job's standard error.
    fn log(&self, record: &log::Record) {
        let write = if record.level() == log::Level::Error { self.slurm_error } else { self.slurm_info };
        // SAFETY: the format takes one C string, and is given one.
        unsafe { write(c"gpufence: %s".as_ptr(), c_string(&record.args().to_string()).as_ptr()) }
    }

    /// Does nothing, since we buffer no messages.
    fn flush(&self) {}
}
