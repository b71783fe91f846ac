//! Safe views of the lists, bit strings, buffers and environments that Slurm hands us.
//!
//! Each view is made by an unsafe `new`, whose caller promises that the pointer is of that kind and
//! outlives the view. Every unsafe block below rests on that promise and on `abi.rs`.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use super::abi::{
    self, BufferStart, CpuFunctions, GresDevice, GresRecord, Internals, RangeConverter, SlurmdConf,
};
use super::host::{self, c_string};
use crate::ffi::api::copy_of;
use crate::grant::Variable;
use crate::inventory::{DeviceNumber, Vendor};
use crate::slurm::affinity::Processors;
use crate::slurm::gres::Gres;
use crate::slurm::numbering::Numbering;
use crate::slurm::records::Record;

/// The stock plugin's list of device files.
#[derive(Default)]
pub struct Devices {
    pub numbering: Numbering,
    /// To what Slurm restricted last.
    pub allocated: BTreeSet<DeviceNumber>,
}

impl Devices {
    pub fn current() -> Self {
        let mut devices = Self::default();
        let (Some(stock), Ok(slurm)) = (host::stock(), host::internals()) else { return devices };
        // SAFETY: the stock plugin answers with its list of devices, or null.
        for device in unsafe { slurm.items::<GresDevice>((stock.plugin.gres_p_get_devices)()) } {
            let number = DeviceNumber { major: device.major, minor: device.minor };
            devices.numbering.0.insert(number, device.record_index as usize);
            devices.allocated.extend((device.allocated != 0).then_some(number));
        }
        devices
    }
}

impl Internals {
    fn allocate<T>(&self, bytes: usize) -> *mut T {
        // SAFETY: the arguments ask for zeroed memory, and name us should there be none.
        unsafe {
            (self.slurm_xcalloc)(1, bytes, true, false, c"gpufence".as_ptr(), 0, c"allocate".as_ptr()).cast()
        }
    }

    fn copy_text(&self, text: Option<&str>) -> *mut c_char {
        // SAFETY: Slurm copies the C string.
        text.map_or(null_mut(), |text| unsafe { (self.slurm_xstrdup)(c_string(text).as_ptr()) })
    }

    /// # Safety
    /// `list` must be null or a list of `T`.
    unsafe fn items<'a, T>(&self, list: abi::List) -> Vec<&'a T> {
        unsafe extern "C" fn collect(item: *mut c_void, items: *mut c_void) -> c_int {
            // SAFETY: `items` is the vector below.
            unsafe { &mut *items.cast::<Vec<*mut c_void>>() }.push(item);
            0
        }
        let mut items = Vec::<*mut c_void>::new();
        // SAFETY: as the caller promised.
        unsafe {
            if !list.is_null() {
                (self.slurm_list_for_each)(list, collect, (&raw mut items).cast());
            }
            items.into_iter().map(|item| &*item.cast()).collect()
        }
    }

    /// A new bit string of `size` bits, of which those in a list such as `0-3,8` are set.
    pub fn bits(&self, size: u32, set: &str) -> abi::Bits {
        // SAFETY: Slurm checks the list against the size.
        unsafe {
            let bits = (self.slurm_bit_alloc)(size.into());
            (self.slurm_bit_unfmt)(bits, c_string(set).as_ptr());
            bits
        }
    }

    /// # Safety
    /// `bits` must be null or a bit string.
    pub unsafe fn set_bits(&self, bits: abi::Bits) -> Vec<i64> {
        // SAFETY: as the caller promised; every index is below the size.
        unsafe {
            let size = if bits.is_null() { 0 } else { (self.slurm_bit_size)(bits) };
            (0..size).filter(|&index| (self.slurm_bit_test)(bits, index) != 0).collect()
        }
    }

    /// # Safety
    /// `buffer` must be a `buf_t` that is being filled.
    pub unsafe fn pack(&self, buffer: abi::Buffer, bytes: &[u8]) {
        // SAFETY: as the caller promised; Slurm copies the bytes.
        unsafe { (self.slurm_packmem)(bytes.as_ptr(), bytes.len() as u32, buffer) }
    }

    /// What `pack` added, if that is what comes next. Anything else is left for the next plugin.
    ///
    /// # Safety
    /// `buffer` must be a `buf_t` that is being read, and must outlive the result.
    pub unsafe fn unpack_if<'a>(&self, buffer: abi::Buffer, is_ours: fn(&[u8]) -> bool) -> Option<&'a [u8]> {
        // SAFETY: as the caller promised.
        let buffer = unsafe { &mut *buffer.cast::<BufferStart>() };
        // SAFETY: the buffer has that many bytes.
        let all = unsafe { std::slice::from_raw_parts(buffer.bytes, buffer.size as usize) };
        let (length, rest) = all.get(buffer.position as usize..)?.split_first_chunk::<4>()?;
        let bytes = rest.get(..u32::from_be_bytes(*length) as usize).filter(|bytes| is_ours(bytes))?;
        buffer.position += (length.len() + bytes.len()) as u32;
        Some(bytes)
    }

    /// Whether `task/cgroup` is loaded and has `ConstrainDevices=yes`.
    pub fn constrains_devices(&self) -> bool {
        // SAFETY: it only reads Slurm's configuration.
        unsafe { (self.gres_use_local_device_index)() }
    }

    /// The number by which Slurm tells names and types apart.
    pub fn id_of(&self, name: &str) -> u32 {
        // SAFETY: it only reads the C string.
        unsafe { (self.gres_build_id)(c_string(name).as_ptr()) }
    }
}

/// # Safety
/// The record's strings must be null or valid.
unsafe fn describe(record: &GresRecord) -> Gres {
    // SAFETY: as the caller promised.
    unsafe {
        Gres {
            name: copy_of(record.name).unwrap_or_default().to_ascii_lowercase(),
            type_name: copy_of(record.type_name),
            count: record.count,
            files: copy_of(record.files),
            is_explicit: record.flags & abi::EXPLICIT != 0,
        }
    }
}

/// slurmd's list of all the node's GRES records.
pub struct RecordList {
    slurm: &'static Internals,
    list: abi::List,
    cpu_count: u32,
}

impl RecordList {
    pub unsafe fn new(slurm: &'static Internals, list: abi::List, cpu_count: u32) -> Self {
        Self { slurm, list, cpu_count }
    }

    pub fn configured(&self) -> Vec<Gres> {
        // SAFETY: the list holds records.
        unsafe {
            self.slurm.items::<GresRecord>(self.list).into_iter().map(|record| describe(record)).collect()
        }
    }

    pub fn remove(&self, mut is_unwanted: fn(&Gres) -> bool) {
        unsafe extern "C" fn ask(record: *mut c_void, is_unwanted: *mut c_void) -> c_int {
            // SAFETY: the list holds records, and `is_unwanted` is the function below.
            unsafe { (*is_unwanted.cast::<fn(&Gres) -> bool>())(&describe(&*record.cast())).into() }
        }
        // SAFETY: the list frees the records that it drops.
        unsafe { (self.slurm.slurm_list_delete_all)(self.list, ask, (&raw mut is_unwanted).cast()) };
    }

    pub fn append(&self, record: &Record) {
        let slurm = self.slurm;
        let role = match (record.name.as_str(), record.vendor) {
            ("shard", _) => abi::SHARED,
            ("mps", _) => abi::SHARED | abi::ONE_SHARING,
            (_, Vendor::Nvidia) => abi::SETS_CUDA_MASK,
            (_, Vendor::Amd) => abi::SETS_ROCR_MASK,
            (_, Vendor::Intel) => abi::SETS_ZE_MASK,
        };
        let several = if record.files.len() > 1 { abi::SEVERAL_FILES } else { 0 };
        let explicit = if record.is_explicit { abi::EXPLICIT } else { 0 };
        let filled = GresRecord {
            flags: abi::HAS_FILE | abi::HAS_TYPE | role | several | explicit,
            count: record.count,
            cpu_count: self.cpu_count,
            cores: slurm.copy_text(record.socket.as_ref().map(|socket| socket.cores.as_str())),
            cpu_bits: record
                .socket
                .as_ref()
                .map_or(null_mut(), |socket| slurm.bits(self.cpu_count, &socket.cpus)),
            files: slurm.copy_text(Some(&record.files.join(","))),
            links: slurm.copy_text(record.links.as_deref()),
            name: slurm.copy_text(Some(&record.name)),
            type_name: slurm.copy_text(Some(&record.type_name)),
            unique_id: slurm.copy_text(record.mig_uuid.as_deref()),
            plugin_id: slurm.id_of(&record.name),
        };
        let slot: *mut GresRecord = slurm.allocate(size_of::<GresRecord>());
        // SAFETY: the slot is new and large enough. From here on the list owns all of it.
        unsafe {
            slot.write(filled);
            (slurm.slurm_list_append)(self.list, slot.cast());
        }
    }
}

/// The variables of a Prolog or Epilog.
pub struct PrologEnvironment(&'static Internals, abi::Environment);

impl PrologEnvironment {
    pub unsafe fn new(slurm: &'static Internals, environment: abi::Environment) -> Self {
        Self(slurm, environment)
    }

    pub fn get(&self, name: &CStr) -> Option<String> {
        // SAFETY: Slurm takes a null array as an empty one, and answers with null or a C string.
        unsafe { copy_of((self.0.slurm_getenvp)(*self.1, name.as_ptr())) }
    }

    pub fn apply(&self, (name, value): &Variable) {
        let name = c_string(name);
        // SAFETY: Slurm copies both strings.
        unsafe {
            match value {
                Some(value) => {
                    _ = (self.0.slurm_env_array_overwrite)(self.1, name.as_ptr(), c_string(value).as_ptr())
                }
                None => (self.0.slurm_unsetenvp)(*self.1, name.as_ptr()),
            }
        }
    }
}

/// slurmd's own view of the processors.
pub struct SlurmdProcessors(&'static Internals, CpuFunctions);

impl SlurmdProcessors {
    pub fn find(slurm: &'static Internals) -> Option<Self> {
        // SAFETY: having `Internals` shows that this is a series that we know.
        unsafe { CpuFunctions::find(libc::RTLD_DEFAULT) }.ok().map(|functions| Self(slurm, functions))
    }

    fn convert(&self, converter: RangeConverter, range: &str) -> Option<String> {
        let mut converted = null_mut();
        // SAFETY: Slurm reads the range and may allocate an answer, which goes back to its allocator.
        unsafe {
            let succeeded = converter(c_string(range).as_ptr(), &mut converted) == abi::SUCCESS;
            let text = copy_of(converted).filter(|_| succeeded);
            (self.0.slurm_xfree)(&mut converted);
            text
        }
    }
}

impl Processors for SlurmdProcessors {
    fn cores_per_socket(&self) -> Option<u32> {
        // SAFETY: in slurmd, `conf` points to its configuration, which has this release's layout and
        // has been read before any gres plugin is called.
        let cores = unsafe {
            let conf = *abi::function::<*const *const c_void>(libc::RTLD_DEFAULT, "conf").ok()?;
            if host::release().is_up_to_23_02() {
                conf.cast::<SlurmdConf<abi::StartUpTo2302>>().as_ref()?.cores_per_socket
            } else {
                conf.cast::<SlurmdConf<abi::StartFrom2311>>().as_ref()?.cores_per_socket
            }
        };
        (cores > 0).then_some(cores.into())
    }

    fn cores_of(&self, cpus: &str) -> Option<String> {
        self.convert(self.1.xcpuinfo_mac_to_abs, cpus)
    }

    fn cpus_of(&self, cores: &str) -> Option<String> {
        self.convert(self.1.xcpuinfo_abs_to_mac, cores)
    }
}
