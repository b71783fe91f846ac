//! The one process that loads NVML. It prints a report and ends.

use std::ffi::c_uint;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Result, anyhow};
use gpufence::discover::nvml::{DeviceReport, MigReport, Report, SUBCOMMAND};
use gpufence::inventory::PciAddress;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};

use crate::output;

const MAX_NVLINKS: u32 = 36;
const MIG_ENABLED: u32 = 1;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value = "libnvidia-ml.so.1")]
    library: PathBuf,
    /// Seconds after which the process ends, whatever NVML is doing
    #[arg(long, default_value_t = 10)]
    lifetime: u64,
    /// Leave the work to a new process that nobody has to wait for
    #[arg(long)]
    detach: bool,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.detach {
        let mut worker = Command::new("/proc/self/exe");
        worker
            .arg0("gpufence")
            .args([SUBCOMMAND, "--lifetime", &arguments.lifetime.to_string(), "--library"])
            .arg(&arguments.library)
            .spawn()?;
        return Ok(ExitCode::SUCCESS);
    }
    let lifetime = Duration::from_secs(arguments.lifetime);
    std::thread::spawn(move || {
        std::thread::sleep(lifetime);
        // Not `exit`, which would run the hung library's destructors.
        signal_hook::low_level::exit(2);
    });
    let report = report(&arguments.library)
        .unwrap_or_else(|error| Report { devices: Vec::new(), errors: vec![error.to_string()] });
    output::print(&(serde_json::to_string(&report)? + "\n"))?;
    Ok(ExitCode::SUCCESS)
}

fn report(library: &Path) -> Result<Report> {
    let nvml = Nvml::builder().lib_path(library.as_os_str()).init().map_err(|error| match error {
        NvmlError::LibloadingError(cause) => {
            anyhow!("cannot load the NVML library ({cause}); install it, or set nvidia.library")
        }
        error => anyhow!("NVML does not start: {error}"),
    })?;
    // Shutting down can take as long as starting, and the end of the process does it as well.
    let nvml = std::mem::ManuallyDrop::new(nvml);
    let mut report = Report::default();
    for index in 0..nvml.device_count().map_err(|error| anyhow!("NVML cannot count the GPUs: {error}"))? {
        match nvml.device_by_index(index).map_err(Into::into).and_then(|device| describe(&device)) {
            Ok(device) => report.devices.push(device),
            Err(error) => report.errors.push(format!("NVML cannot describe its GPU {index}: {error}")),
        }
    }
    Ok(report)
}

fn describe(device: &Device) -> Result<DeviceReport> {
    let pci = device.pci_info()?;
    let has_mig = match device.mig_mode() {
        Ok(mode) => mode.current == MIG_ENABLED,
        Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) => false,
        Err(error) => return Err(error.into()),
    };
    Ok(DeviceReport {
        pci: pci.bus_id.parse().map_err(anyhow::Error::msg)?,
        device_id: (pci.pci_device_id >> 16) as u16,
        name: device.name()?,
        uuid: device.uuid()?,
        minor: device.minor_number()?,
        memory_bytes: memory_bytes(device),
        temperature_c: device.temperature(TemperatureSensor::Gpu).ok(),
        links: (0..MAX_NVLINKS).filter_map(|link| far_end(device, link)).collect(),
        mig: has_mig.then(|| instances(device)).transpose()?,
    })
}

fn memory_bytes(device: &Device) -> Option<u64> {
    device.memory_info().ok().map(|memory| memory.total)
}

fn far_end(device: &Device, link: u32) -> Option<PciAddress> {
    let link = device.link_wrapper_for(link);
    link.is_active().ok().filter(|&active| active)?;
    link.remote_pci_info().ok()?.bus_id.parse().ok()
}

fn instances(parent: &Device) -> Result<Vec<MigReport>, NvmlError> {
    let library = parent.nvml().lib();
    let mut instances = Vec::new();
    // This count is how many there could be, and those that exist need not be the first.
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
