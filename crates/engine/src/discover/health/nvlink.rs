//! Judges an NVIDIA GPU's NVLinks, and the fabric of switches that they lead to.

use model::health::{Rule, Symptom};
use model::inventory::Outlook::{MayPass, NeedsSetUp};
use model::inventory::{Gpu, PciAddress};

use crate::discover::nvml::{DeviceReport, FabricReport, Report};

/// The faults in NVML's mask of the fabric's health, by the place of their two bits. These are 1 for yes and 2 for no.
const FABRIC_FAULTS: [(u32, &str); 4] = [
    (4, "has an unhealthy route"),
    (0, "has lost bandwidth"),
    (2, "is recovering a route"),
    (6, "is recovering from a timeout"),
];
/// The place of four more bits in that mask, which are above 1 if the fabric is configured wrongly.
const CONFIGURATION_BITS: u32 = 8;
/// NVML's error number for something that a GPU does not have.
const NOT_SUPPORTED: u32 = 3;

/// Returns the symptoms of the fabric and the links of the GPU that `device` describes, and notes in `gpu` whether it
/// has joined the fabric and which links have been up. `node` is the report that `device` is part of.
pub fn symptoms(device: &DeviceReport, node: &Report, gpu: &mut Gpu) -> Vec<Symptom> {
    // MIG turns a GPU's links off, and its instances need no fabric.
    if device.mig.is_some() {
        gpu.links_seen_up.clear();
        return Vec::new();
    }
    let fabric = device.health.fabric.filter(|&fabric| is_needed(fabric));
    let not_joined = fabric.and_then(why_not_joined);
    gpu.has_joined_fabric = fabric.map(|_| not_joined.is_none());
    if not_joined.is_some() {
        return Vec::from_iter(not_joined);
    }
    let lost_links = lost_links(device, node, gpu);
    if lost_links.is_none() {
        gpu.warnings.extend(fewer_links_than_same_model(device, node));
    }
    lost_links.into_iter().chain(fabric.and_then(degradation)).collect()
}

/// Whether the GPU needs a fabric. One whose driver has found no link to a switch completes with `NOT_SUPPORTED`, and works
/// by itself.
fn is_needed(FabricReport { state, status, .. }: FabricReport) -> bool {
    state != FabricReport::UNSUPPORTED && (state, status) != (FabricReport::COMPLETE, NOT_SUPPORTED)
}

/// Returns the symptom of a GPU that has not joined its fabric. CUDA does not start on it.
fn why_not_joined(fabric: FabricReport) -> Option<Symptom> {
    let (outlook, what) = match (fabric.state, fabric.status) {
        (FabricReport::NOT_STARTED, _) => (NeedsSetUp, "has not begun to join the NVLink fabric".to_owned()),
        (FabricReport::IN_PROGRESS, _) => (MayPass, "has not joined the NVLink fabric yet".to_owned()),
        (FabricReport::COMPLETE, error @ 1..) => {
            (NeedsSetUp, format!("has failed to join the NVLink fabric (NVML error {error})"))
        }
        _ => return None,
    };
    Some(Rule::Fabric.symptom(outlook, format!("it {what}, so CUDA cannot start; check the fabric manager")))
}

/// Returns the symptom of a fabric that the GPU has joined, but that does not work fully.
fn degradation(FabricReport { health_mask, .. }: FabricReport) -> Option<Symptom> {
    let fault =
        FABRIC_FAULTS.iter().find(|(place, _)| health_mask >> place & 0b11 == 1).map(|(_, what)| *what);
    let what =
        fault.or((health_mask >> CONFIGURATION_BITS & 0b1111 > 1).then_some("is configured wrongly"))?;
    Some(Rule::FabricDegraded.symptom(MayPass, format!("its NVLink fabric {what}")))
}

/// Adds the links that are up now to those that `gpu` has been seen to have up, and returns the symptom of the others.
/// A link that has never been up is normal, as on a card without a bridge.
fn lost_links(device: &DeviceReport, node: &Report, gpu: &mut Gpu) -> Option<Symptom> {
    for link in device.health.nvlinks.iter().filter(|link| link.is_up) {
        let peer_gpu = link.peer.filter(|&peer| find(node, peer).is_some());
        let known_peer = gpu.links_seen_up.entry(link.number).or_default();
        *known_peer = peer_gpu.or(*known_peer);
    }
    // A link also goes down when the GPU at its other end is lost or turns MIG on, and that is no fault of this one.
    let uses_its_links = |peer| find(node, peer).is_some_and(|peer| peer.mig.is_none());
    gpu.links_seen_up.retain(|_, peer| peer.is_none_or(uses_its_links));
    let down = device.health.nvlinks.iter().filter(|link| !link.is_up).map(|link| link.number);
    let lost = down.filter(|number| gpu.links_seen_up.contains_key(number));
    let numbers: Vec<_> = lost.map(|number| number.to_string()).collect();
    let text = format!("an NVLink that was up is down (link {})", numbers.join(", "));
    (!numbers.is_empty()).then(|| Rule::LinkDown.symptom(MayPass, text))
}

/// Returns a warning if the GPU has some links up, but fewer than another of the same model. That shows a link which
/// has been down since the boot.
fn fewer_links_than_same_model(device: &DeviceReport, node: &Report) -> Option<String> {
    let links_up = |device: &DeviceReport| device.health.nvlinks.iter().filter(|link| link.is_up).count();
    let most = node.devices.iter().filter(|other| other.device_id == device.device_id).map(links_up).max()?;
    let own = links_up(device);
    (1..most)
        .contains(&own)
        .then(|| format!("it has {own} NVLinks up, and another GPU of its model has {most}"))
}

/// Returns what NVML says of the GPU at `address`, if it describes one there.
fn find(node: &Report, address: PciAddress) -> Option<&DeviceReport> {
    node.devices.iter().find(|device| device.pci == address)
}
