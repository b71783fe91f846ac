//! Finds Slurm's symbols at run time, and gives each the type that `c_headers/slurm_abi.h` declares.
//!
//! The library is not linked with Slurm, because other programs load it too. The types and constants
//! are generated into `bindings.rs` and re-exported here. A symbol's type has the symbol's own name.

use std::ffi::c_void;

pub use super::bindings::*;
use crate::ffi::api::copy_of;

/// A symbol that we need is not in the program or library where we looked.
#[derive(Debug, thiserror::Error)]
#[error("Slurm has no symbol {name}, which gpufence needs: {cause}")]
pub struct MissingSymbol {
    name: &'static str,
    cause: LoaderError,
}

/// The dynamic loader's explanation of a failed `dlopen` or `dlsym`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoaderError(String);

impl LoaderError {
    /// Returns the explanation of this thread's latest failure. Call it at once: the next call to the
    /// loader discards that.
    pub fn latest() -> Self {
        // SAFETY: `dlerror` returns null or a C string, which is copied before the loader is called again.
        let text = unsafe { copy_of(libc::dlerror()) };
        Self(text.unwrap_or_else(|| "the dynamic loader gives no reason".to_owned()))
    }
}

/// The type of a symbol's address as bindgen writes it, which is an `Option` for a function.
pub trait Address {
    /// The type of the address once it is known not to be null.
    type Found: Copy;
}

impl<F: Copy> Address for Option<F> {
    type Found = F;
}

impl<T> Address for *const T {
    type Found = Self;
}

impl<T> Address for *mut T {
    type Found = Self;
}

/// The address of a symbol that has been found. A function can be called through it directly.
pub type Found<A> = <A as Address>::Found;

/// Returns the address of the symbol `name` in `library`. Use [`find!`], which picks the right `A`.
///
/// # Safety
/// `library` must be a `dlopen` handle or `RTLD_DEFAULT`, and `A` the type of the symbol's address.
pub unsafe fn find_symbol<A: Address>(
    library: *mut c_void,
    name: &'static str,
) -> Result<Found<A>, MissingSymbol> {
    const { assert!(size_of::<Found<A>>() == size_of::<*mut c_void>()) };
    let c_name = format!("{name}\0");
    // SAFETY: the caller promises a valid handle, and the name ends in a NUL.
    let address = unsafe { libc::dlsym(library, c_name.as_ptr().cast()) };
    if address.is_null() {
        return Err(MissingSymbol { name, cause: LoaderError::latest() });
    }
    // SAFETY: the address is not null, and the caller promises that it has this type.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

/// Returns the address of a symbol in a library, with the type that our header declares for it.
/// It is as unsafe as [`find_symbol`]: the symbol must really have that type.
macro_rules! find {
    ($library:expr, $name:ident) => {
        abi::find_symbol::<abi::$name>($library, stringify!($name))
    };
}
pub(super) use find;

/// Stops the build unless each of these entry points has the type that our header declares for it.
macro_rules! assert_declared_types {
    ($($name:ident),+ $(,)?) => { $(const _: abi::$name = Some($name);)+ };
}
pub(super) use assert_declared_types;

/// Declares a struct with a field for each of the named functions, and a `find` that fills it in.
macro_rules! function_table {
    ($(#[$about:meta])* $table:ident { $($name:ident),+ $(,)? }) => {
        $(#[$about])*
        pub struct $table { $(pub $name: Found<$name>,)+ }

        impl $table {
            /// Finds all of these functions in `library`, or fails on the first that is missing.
            ///
            /// # Safety
            /// `library` must be a `dlopen` handle or `RTLD_DEFAULT`, and its functions must have the
            /// types that our header declares.
            pub unsafe fn find(library: *mut c_void) -> Result<Self, MissingSymbol> {
                // SAFETY: the caller promises what `find_symbol` requires.
                unsafe { Ok(Self { $($name: find_symbol::<$name>(library, stringify!($name))?,)+ }) }
            }
        }
    };
}

function_table! {
    /// The functions that write to Slurm's log. Every Slurm program has them.
    Logger { slurm_error, slurm_info }
}

function_table! {
    /// Slurm's public interface for SPANK plugins.
    SpankFunctions { spank_get_item, spank_getenv, spank_setenv, spank_unsetenv }
}

function_table! {
    /// The internal functions that Slurm's daemons have. They include Slurm's allocator, because Slurm
    /// frees whatever we give it.
    Internals {
        slurm_xcalloc, slurm_xfree, slurm_xstrdup,
        slurm_list_append, slurm_list_for_each, slurm_list_delete_all,
        slurm_bit_alloc, slurm_bit_size, slurm_bit_test, slurm_bit_unfmt,
        slurm_packmem,
        slurm_getenvp, slurm_unsetenvp, slurm_env_array_overwrite,
        gres_build_id, gres_use_local_device_index,
    }
}

function_table! {
    /// slurmd's converters between the kernel's numbering of CPUs (`mac`) and Slurm's of cores (`abs`).
    CpuFunctions { xcpuinfo_mac_to_abs, xcpuinfo_abs_to_mac }
}

function_table! {
    /// The entry points that the stock plugin has in every series.
    StockEntryPoints {
        gres_p_node_config_load, gres_p_send_stepd, gres_p_recv_stepd, gres_p_get_devices,
        gres_p_job_set_env, gres_p_step_set_env, gres_p_task_set_env,
        gres_p_step_hardware_init, gres_p_step_hardware_fini,
    }
}

function_table! {
    /// The functions that start and stop AMD's ROCm SMI library, which Slurm loads for `AutoDetect=rsmi`.
    RocmSmi { rsmi_init, rsmi_shut_down }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_for_a_missing_symbol_has_the_loaders_explanation() {
        // SAFETY: the test program has no such function, so none can have the wrong type.
        let error = unsafe { Logger::find(libc::RTLD_DEFAULT) }.err().unwrap().to_string();
        assert!(error.starts_with("Slurm has no symbol slurm_error, "), "{error}");
        assert!(error.contains("undefined symbol"), "{error}");
    }
}
