//! Asks NVML about one GPU. Old drivers lack many of the calls, and what they cannot answer is left unknown.

use std::ffi::c_uint;

use engine::discover::nvml::{DeviceReport, HealthReport, MigReport};
use model::inventory::PciAddress;
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor, TemperatureThreshold};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::structs::device::FieldId;

const MAX_NVLINKS: u32 = 36;
const MIG_ENABLED: u32 = 1;
/// The NVML field in which the driver says what the GPU needs in order to recover, such as a reset.
const RECOVERY_ACTION: FieldId = FieldId(230);

/// Returns everything that discovery needs to know about `device`: its identity, links, MIG instances and health. What
/// the driver does not support is left unknown. It fails if the identity or the MIG instances cannot be read, or if the
/// GPU is lost or needs a reset.
pub fn describe(device: &Device) -> Result<DeviceReport, NvmlError> {
    let pci = device.pci_info()?;
    let has_mig = if_supported(device.mig_mode())?.is_some_and(|mode| mode.current == MIG_ENABLED);
    Ok(DeviceReport {
        pci: pci.bus_id.parse().map_err(|_| NvmlError::Unknown)?,
        device_id: (pci.pci_device_id >> 16) as u16,
        name: device.name()?,
        uuid: if_supported(device.uuid())?,
        minor: if_supported(device.minor_number())?,
        memory_bytes: memory_bytes(device),
        temperature_c: sensor_reading(device.temperature(TemperatureSensor::Gpu))?,
        links: (0..MAX_NVLINKS).filter_map(|link| nvlink_peer(device, link)).collect(),
        mig: has_mig.then(|| mig_instances(device)).transpose()?,
        health: health(device)?,
    })
}

/// Converts NVML's answer to `None` if this GPU or driver does not support the call. Other errors stay
/// errors.
fn if_supported<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
            Ok(None)
        }
        answer => answer.map(Some),
    }
}

/// Converts a failed reading of a sensor or counter to `None`. Only the errors that concern the whole GPU,
/// that it is lost or needs a reset, stay errors.
fn sensor_reading<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => Err(error),
        answer => Ok(answer.ok()),
    }
}

/// Reads the GPU's memory errors and repairs, the driver's advice on recovery, and the temperature limit. A failed
/// reading counts as unknown or as no problem. It fails only if the GPU is lost or needs a reset.
fn health(device: &Device) -> Result<HealthReport, NvmlError> {
    let [_, _, is_remap_pending, has_remap_failed] =
        sensor_reading(remapped_rows(device))?.unwrap_or_default();
    let recovery_action = sensor_reading(device.field_values_for(&[RECOVERY_ACTION]))?
        .and_then(|mut fields| fields.pop()?.ok()?.value.ok());
    Ok(HealthReport {
        uncorrected_errors: sensor_reading(
            device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile),
        )?,
        repair_pending: is_remap_pending != 0
            || sensor_reading(device.are_pages_pending_retired())? == Some(true),
        remap_failed: has_remap_failed != 0,
        recovery_action: match recovery_action {
            Some(SampleValue::U32(action)) => Some(action.into()),
            Some(SampleValue::U64(action)) => Some(action),
            _ => None,
        },
        slowdown_c: sensor_reading(device.temperature_threshold(TemperatureThreshold::Slowdown))?,
    })
}

/// Returns four numbers about remapped memory rows: how many for correctable errors, how many for
/// uncorrectable ones, whether a remapping is pending, and whether one has failed.
fn remapped_rows(device: &Device) -> Result<[c_uint; 4], NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetRemappedRows.as_ref())?;
    let mut numbers = [0; 4];
    let [corrected, uncorrected, pending, failed] = &mut numbers;
    // SAFETY: it takes a live handle and writes four numbers.
    nvml_try(unsafe { call(device.handle(), corrected, uncorrected, pending, failed) })?;
    Ok(numbers)
}

/// Returns the total memory of a GPU or MIG instance, or `None` if NVML does not say. nvml-wrapper uses only version 2
/// of the call, which came with driver 510, so version 1 is tried next.
fn memory_bytes(device: &Device) -> Option<u64> {
    device.memory_info().ok().map(|memory| memory.total).or_else(|| {
        let call = device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref().ok()?;
        // SAFETY: it takes a live handle and fills a struct of three numbers.
        unsafe {
            let mut memory = std::mem::MaybeUninit::zeroed();
            nvml_try(call(device.handle(), memory.as_mut_ptr())).ok()?;
            Some(memory.assume_init().total)
        }
    })
}

/// Returns the PCI address at the other end of the NVLink numbered `link`, or `None` if that link is inactive or cannot
/// be read.
fn nvlink_peer(device: &Device, link: u32) -> Option<PciAddress> {
    let link = device.link_wrapper_for(link);
    link.is_active().ok().filter(|&active| active)?;
    link.remote_pci_info().ok()?.bus_id.parse().ok()
}

/// Describes each MIG instance that exists on the GPU `parent`. It fails if any of them cannot be identified.
fn mig_instances(parent: &Device) -> Result<Vec<MigReport>, NvmlError> {
    let library = parent.nvml().lib();
    let mut instances = Vec::new();
    // The count is of the instances that could exist, and those that do need not have the first indexes.
    for index in 0..parent.mig_device_count()? {
        let instance = match parent.mig_device_by_index(index) {
            Err(NvmlError::NotFound) => continue,
            found => found?,
        };
        let (mut gpu_instance, mut compute_instance): (c_uint, c_uint) = (0, 0);
        // SAFETY: nvml-wrapper does not wrap these two. Each takes a live MIG handle and writes one number.
        unsafe {
            nvml_try(nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?(
                instance.handle(),
                &mut gpu_instance,
            ))?;
            nvml_try(nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?(
                instance.handle(),
                &mut compute_instance,
            ))?;
        }
        let (name, uuid) = (instance.name()?, instance.uuid()?);
        instances.push(MigReport {
            name,
            uuid,
            gpu_instance,
            compute_instance,
            memory_bytes: memory_bytes(&instance),
        });
    }
    Ok(instances)
}
