//! Safe views of the lists, bit strings, buffers and environments that Slurm hands us.
//!
//! A view of one of Slurm's pointers is made by an unsafe `new`, whose caller promises that the pointer is
//! of the right kind and outlives the view. The unsafe blocks here rely on that promise, and on
//! `c_headers/slurm_abi.h` being right for this series.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use model::grant::Variable;
use model::inventory::{DeviceNumber, Vendor};

use super::abi::{self, BufferStart, CpuFunctions, Found, GresDeviceStart, GresRecord, Internals};
use super::host::{self, c_string};
use crate::ffi::api::copy_of;
use crate::slurm::affinity::Processors;
use crate::slurm::gres::Gres;
use crate::slurm::numbering::Numbering;
use crate::slurm::records::Record;

/// A copy of the stock plugin's list of device files.
#[derive(Default)]
pub struct Devices {
    /// Slurm's index of the GPU that each file belongs to.
    pub numbering: Numbering,
    /// The files allocated to the job, step or task that Slurm has restricted most recently.
    pub allocated: BTreeSet<DeviceNumber>,
}

impl Devices {
    /// Copies the list as it is now. The copy is empty if the stock plugin or Slurm's functions cannot be used.
    pub fn current() -> Self {
        let mut devices = Self::default();
        let (Some(stock), Ok(slurm)) = (host::stock(), host::internals()) else { return devices };
        // SAFETY: the stock plugin returns its list of devices, or null.
        for device in unsafe { slurm.list_items::<GresDeviceStart>((stock.plugin.gres_p_get_devices)()) } {
            let number = DeviceNumber { major: device.major, minor: device.minor };
            devices.numbering.0.insert(number, device.record_index as usize);
            devices.allocated.extend((device.allocated != 0).then_some(number));
        }
        devices
    }
}

impl Internals {
    /// Moves `value` into memory from Slurm's allocator, so that Slurm can free it.
    fn allocate<T>(&self, value: T) -> *mut T {
        let (file, function) = (c"gpufence".as_ptr(), c"allocate".as_ptr());
        // SAFETY: Slurm returns enough zeroed memory for a `T`. If it has none it aborts, and names us as the caller.
        unsafe {
            let slot = (self.slurm_xcalloc)(1, size_of::<T>(), true, false, file, 0, function).cast::<T>();
            slot.write(value);
            slot
        }
    }

    /// Copies `text` into a C string from Slurm's allocator, so that Slurm can free it. `None` gives null.
    fn allocate_text(&self, text: Option<&str>) -> *mut c_char {
        // SAFETY: Slurm only reads the C string.
        text.map_or(null_mut(), |text| unsafe { (self.slurm_xstrdup)(c_string(text).as_ptr()) })
    }

    /// Returns references to the items of one of Slurm's lists, in order. A null list has none.
    ///
    /// # Safety
    /// `list` must be null or a list of `T`, whose items outlive the result.
    unsafe fn list_items<'a, T>(&self, list: abi::SlurmList) -> Vec<&'a T> {
        /// Adds one item to the vector `items`, and returns 0 so that Slurm goes on to the next.
        unsafe extern "C" fn collect(item: *mut c_void, items: *mut c_void) -> c_int {
            // SAFETY: `items` points to the vector below.
            unsafe { &mut *items.cast::<Vec<*mut c_void>>() }.push(item);
            0
        }
        let mut items = Vec::<*mut c_void>::new();
        // SAFETY: the caller promises a list of `T`.
        unsafe {
            if !list.is_null() {
                (self.slurm_list_for_each)(list, Some(collect), (&raw mut items).cast());
            }
            items.into_iter().map(|item| &*item.cast()).collect()
        }
    }

    /// Allocates a bit string of `size` bits, and sets those named in `ranges`, such as `0-3,8`. Ranges that Slurm
    /// rejects are not reported.
    pub fn allocate_bits(&self, size: u32, ranges: &str) -> abi::Bits {
        // SAFETY: Slurm checks the ranges against the size.
        unsafe {
            let bits = (self.slurm_bit_alloc)(size.into());
            (self.slurm_bit_unfmt)(bits, c_string(ranges).as_ptr());
            bits
        }
    }

    /// Returns the indices of the bits that are set, in ascending order. A null bit string has none.
    ///
    /// # Safety
    /// `bits` must be null or one of Slurm's bit strings.
    pub unsafe fn indices_in(&self, bits: abi::Bits) -> Vec<i64> {
        // SAFETY: the caller promises a bit string, and every index is below its size.
        unsafe {
            let size = if bits.is_null() { 0 } else { (self.slurm_bit_size)(bits) };
            (0..size).filter(|&index| (self.slurm_bit_test)(bits, index) != 0).collect()
        }
    }

    /// Appends the length of `bytes`, and then the bytes, to one of Slurm's buffers.
    ///
    /// # Safety
    /// `buffer` must be a buffer that is being filled.
    pub unsafe fn pack(&self, buffer: abi::Buffer, bytes: &[u8]) {
        // SAFETY: the caller promises such a buffer, and Slurm only reads the bytes.
        unsafe { (self.slurm_packmem)(bytes.as_ptr().cast_mut().cast(), bytes.len() as u32, buffer) }
    }

    /// Takes the bytes that [`Self::pack`] wrote from the buffer, if they come next and `is_ours` accepts
    /// them. Otherwise it takes nothing, because what comes next belongs to the next plugin.
    ///
    /// # Safety
    /// `buffer` must be a buffer that is being read, and must outlive the result.
    pub unsafe fn unpack_if<'a>(&self, buffer: abi::Buffer, is_ours: fn(&[u8]) -> bool) -> Option<&'a [u8]> {
        // SAFETY: the caller promises a buffer, and every buffer starts with these fields.
        let buffer = unsafe { &mut *buffer.cast::<BufferStart>() };
        // SAFETY: the buffer holds `size` bytes.
        let all = unsafe { std::slice::from_raw_parts(buffer.bytes.cast::<u8>(), buffer.size as usize) };
        let (length, rest) = all.get(buffer.position as usize..)?.split_first_chunk::<4>()?;
        let bytes = rest.get(..u32::from_be_bytes(*length) as usize).filter(|bytes| is_ours(bytes))?;
        buffer.position += (length.len() + bytes.len()) as u32;
        Some(bytes)
    }

    /// Whether Slurm restricts a job's devices: `task/cgroup` is loaded and has `ConstrainDevices=yes`.
    pub fn constrains_devices(&self) -> bool {
        // SAFETY: the function only reads Slurm's configuration.
        unsafe { (self.gres_use_local_device_index)() }
    }

    /// Returns the hash by which Slurm identifies a GRES name or type. Two names can have the same hash.
    pub fn id_of(&self, name: &str) -> u32 {
        // SAFETY: the function only reads the C string.
        unsafe { (self.gres_build_id)(c_string(name).as_ptr().cast_mut()) }
    }
}

/// Copies the fields that we use out of one of Slurm's GRES records.
///
/// # Safety
/// Each of the record's strings must be null or a C string.
unsafe fn read_record(record: &GresRecord) -> Gres {
    // SAFETY: the caller promises that the strings can be read.
    unsafe {
        Gres {
            name: copy_of(record.name).unwrap_or_default().to_ascii_lowercase(),
            type_name: copy_of(record.type_name),
            count: record.count,
            files: copy_of(record.files),
            links: copy_of(record.links),
            is_explicit: record.flags & abi::RECORD_IS_EXPLICIT != 0,
        }
    }
}

/// slurmd's list of all the node's GRES records.
pub struct RecordList {
    slurm: &'static Internals,
    list: abi::SlurmList,
    /// How many CPUs the node has, which each record repeats.
    cpu_count: u32,
}

impl RecordList {
    /// Wraps the list that slurmd gives to `gres_p_node_config_load`.
    ///
    /// # Safety
    /// `list` must be a list of GRES records that outlives the result.
    pub unsafe fn new(slurm: &'static Internals, list: abi::SlurmList, cpu_count: u32) -> Self {
        Self { slurm, list, cpu_count }
    }

    /// Returns a copy of each record. Until the list is changed, they are what slurm.conf and gres.conf say.
    pub fn configured(&self) -> Vec<Gres> {
        // SAFETY: the list holds records, whose strings Slurm keeps valid.
        unsafe { self.slurm.list_items(self.list).into_iter().map(|record| read_record(record)).collect() }
    }

    /// Deletes every record for which `is_unwanted` returns true.
    pub fn remove(&self, mut is_unwanted: fn(&Gres) -> bool) {
        /// Calls `is_unwanted` on one record, and returns 1 if Slurm is to delete the record.
        unsafe extern "C" fn test(record: *mut c_void, is_unwanted: *mut c_void) -> c_int {
            // SAFETY: the list holds records, and `is_unwanted` points to the argument of `remove`.
            unsafe { (*is_unwanted.cast::<fn(&Gres) -> bool>())(&read_record(&*record.cast())).into() }
        }
        // SAFETY: the list frees the records that it deletes, and we keep no reference to any.
        unsafe { (self.slurm.slurm_list_delete_all)(self.list, Some(test), (&raw mut is_unwanted).cast()) };
    }

    /// Converts one of our records to Slurm's form, and adds it at the end of the list.
    pub fn append(&self, record: &Record) {
        let (slurm, socket) = (self.slurm, record.socket.as_ref());
        let role = match (record.name.as_str(), record.vendor) {
            ("shard", _) => abi::RECORD_IS_SHARED,
            ("mps", _) => abi::RECORD_IS_SHARED | abi::RECORD_SHARES_ONE_GPU,
            (_, Vendor::Nvidia) => abi::RECORD_SETS_CUDA_MASK,
            (_, Vendor::Amd) => abi::RECORD_SETS_ROCR_MASK,
            (_, Vendor::Intel) => abi::RECORD_SETS_ZE_MASK,
        };
        let several = if record.files.len() > 1 { abi::RECORD_HAS_SEVERAL_FILES } else { 0 };
        let explicit = if record.is_explicit { abi::RECORD_IS_EXPLICIT } else { 0 };
        let converted = slurm.allocate(GresRecord {
            flags: abi::RECORD_HAS_FILE | abi::RECORD_HAS_TYPE | role | several | explicit,
            count: record.count,
            cpu_count: self.cpu_count,
            cores: slurm.allocate_text(socket.map(|socket| socket.cores.as_str())),
            cpu_bits: socket.map_or(null_mut(), |socket| slurm.allocate_bits(self.cpu_count, &socket.cpus)),
            files: slurm.allocate_text(Some(&record.files.join(","))),
            links: slurm.allocate_text(record.links.as_deref()),
            name: slurm.allocate_text(Some(&record.name)),
            type_name: slurm.allocate_text(Some(&record.type_name)),
            unique_id: slurm.allocate_text(record.mig_uuid.as_deref()),
            plugin_id: slurm.id_of(&record.name),
        });
        // SAFETY: the record and all that it points to come from Slurm's allocator. The list owns them from now on.
        unsafe { (slurm.slurm_list_append)(self.list, converted.cast()) };
    }
}

/// The environment that slurmd is building for a Prolog or Epilog.
pub struct PrologEnvironment {
    slurm: &'static Internals,
    environment: abi::Environment,
}

impl PrologEnvironment {
    /// Wraps the environment that slurmd gives to `gres_p_prep_set_env`.
    ///
    /// # Safety
    /// `environment` must be the address of one of Slurm's environment arrays, and must outlive the result.
    pub unsafe fn new(slurm: &'static Internals, environment: abi::Environment) -> Self {
        Self { slurm, environment }
    }

    /// Returns the value of a variable, if it is set.
    pub fn get(&self, name: &CStr) -> Option<String> {
        // SAFETY: Slurm treats a null array as an empty one, and returns null or a C string.
        unsafe { copy_of((self.slurm.slurm_getenvp)(*self.environment, name.as_ptr())) }
    }

    /// Sets a variable, or unsets it if it has no value. A failure is ignored.
    pub fn apply(&self, (name, value): &Variable) {
        let (slurm, name) = (self.slurm, c_string(name));
        // SAFETY: the environment is valid, and Slurm copies both strings.
        unsafe {
            match value.as_deref().map(c_string) {
                Some(value) => {
                    _ = (slurm.slurm_env_array_overwrite)(self.environment, name.as_ptr(), value.as_ptr())
                }
                None => (slurm.slurm_unsetenvp)(*self.environment, name.as_ptr()),
            }
        }
    }
}

/// The node's processors as slurmd counts them, which can differ from what the kernel reports.
pub struct SlurmdProcessors {
    slurm: &'static Internals,
    functions: CpuFunctions,
}

impl SlurmdProcessors {
    /// Finds slurmd's functions for converting CPU numbers. It returns `None` in a program that lacks them.
    pub fn find(slurm: &'static Internals) -> Option<Self> {
        // SAFETY: having `Internals` shows that our header has been compared with this series.
        let functions = unsafe { CpuFunctions::find(libc::RTLD_DEFAULT) }.ok()?;
        Some(Self { slurm, functions })
    }

    /// Passes `ranges`, such as `0-3,8`, through one of the two converters. `None` means that it failed.
    fn convert(&self, converter: Found<abi::xcpuinfo_mac_to_abs>, ranges: &str) -> Option<String> {
        let mut converted = null_mut();
        // SAFETY: Slurm only reads the ranges. It may allocate an answer, which goes back to its allocator.
        unsafe {
            let status = converter(c_string(ranges).as_ptr().cast_mut(), &mut converted);
            let text = copy_of(converted).filter(|_| status == abi::SUCCESS);
            (self.slurm.slurm_xfree)((&raw mut converted).cast());
            text
        }
    }
}

impl Processors for SlurmdProcessors {
    /// Reads the number of cores in a socket from slurmd's configuration. `None` means that it is unknown.
    fn cores_per_socket(&self) -> Option<u32> {
        // SAFETY: in slurmd, `conf` points to its configuration, which has this release's layout and
        // has been read before any gres plugin is called.
        let cores = unsafe {
            let conf = *abi::find!(libc::RTLD_DEFAULT, conf).ok()?;
            if host::release().is_up_to_23_02() {
                conf.cast::<abi::SlurmdConfStartUpTo2302>().as_ref()?.middle.cores_per_socket
            } else {
                conf.cast::<abi::SlurmdConfStartFrom2311>().as_ref()?.middle.cores_per_socket
            }
        };
        (cores > 0).then_some(cores.into())
    }

    /// Converts ranges of the kernel's CPU numbers to ranges of Slurm's core numbers.
    fn cores_of(&self, cpus: &str) -> Option<String> {
        self.convert(self.functions.xcpuinfo_mac_to_abs, cpus)
    }

    /// Converts ranges of Slurm's core numbers to ranges of the kernel's CPU numbers.
    fn cpus_of(&self, cores: &str) -> Option<String> {
        self.convert(self.functions.xcpuinfo_abs_to_mac, cores)
    }
}
