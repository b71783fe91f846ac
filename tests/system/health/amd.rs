//! The rules for AMD GPUs. The files have the formats of amdgpu's source in Linux 6.12 and later.

use serde_json::{Value, json};
use testbed::hardware::{Hardware, pci_folder};
use testbed::nodes;

use super::{Verdict, Verdict::*, assert_verdicts, list_with, verdicts};
use crate::suite::{Folder, Named, Site, assert_contains, gpufence, named};

pub const TESTS: &[Named<fn()>] = named![
    each_error_count_is_read_whether_or_not_the_others_exist,
    a_page_flagged_f_is_a_fault_only_under_a_driver_whose_flags_are_true,
    heat_is_a_fault_at_the_emergency_limit_and_a_warning_at_the_critical_one,
    a_reset_in_progress_is_not_a_lost_gpu,
    a_ryzens_graphics_without_a_kfd_node_are_no_fault,
    a_narrowed_pcie_link_is_a_warning_and_a_narrow_slot_is_not,
    a_site_chooses_a_rules_severity,
];
pub const IN_A_SANDBOX: &[Named<fn(&Site)>] = named![a_damaged_gpu_stays_out_while_it_sleeps];

const JUNCTION: &str = "hwmon/hwmon0/temp2_input";
const MEMORY: &str = "hwmon/hwmon0/temp3_input";

fn address(gpu: usize) -> String {
    format!("0000:{:02x}:00.0", 0x10 + gpu)
}

/// Makes a node with one MI355X for each entry of `files`, which has the files of that GPU's PCI folder.
fn node_with(files: &[&[(&str, &str)]]) -> Hardware {
    let mut node = nodes::mi355x_at(&Vec::from_iter(0x10..0x10 + files.len() as u32), "SPX", "NPS1", 1);
    for (gpu, files) in files.iter().enumerate() {
        let limits =
            [("temp2_crit", 100), ("temp2_emergency", 110), ("temp3_crit", 95), ("temp3_emergency", 105)];
        let folder = pci_folder(&address(gpu));
        limits
            .iter()
            .for_each(|(name, celsius)| node.file(format!("{folder}/hwmon/hwmon0/{name}"), celsius * 1000));
        files.iter().for_each(|(name, content)| node.file(format!("{folder}/{name}"), content));
    }
    node
}

#[track_caller]
fn assert_cases(cases: &[(&[(&str, &str)], Verdict)]) -> Value {
    let (files, expected): (Vec<_>, Vec<_>) = cases.iter().copied().unzip();
    assert_verdicts(&node_with(&files), &expected)
}

fn each_error_count_is_read_whether_or_not_the_others_exist() {
    let memory =
        Fault("uncorrectable memory errors (2); a GPU reset does not clear the count, but a reboot does");
    assert_cases(&[
        (&[("ras/aca_umc", "ue: 2\nce: 0\nde: 0")], memory),
        (&[("ras/umc_err_count", "ue: 2\nce: 0")], memory),
        (&[("ras/aca_umc", "ue: 0\nce: 70\nde: 0"), ("ras/aca_gfx", "ue: 4\nce: 0\nde: 0")], Fine),
        (&[("ras/aca_umc", "Query currently inaccessible")], Fine),
        (&[("ras/aca_umc", "ue: 0\nce: 0\nde: 3")], Warning("deferred memory errors (3)")),
        (&[("ras/aca_xgmi_wafl", "ue: 1\nce: 0\nde: 0")], Fault("XGMI links have had uncorrectable")),
        (&[("ras/xgmi_wafl_err_count", "ue: 1\nce: 0")], Fault("XGMI links have had uncorrectable")),
        (&[("ras/aca_xgmi_wafl", "ue: 0\nce: 900\nde: 0")], Fine),
    ]);
}

fn a_page_flagged_f_is_a_fault_only_under_a_driver_whose_flags_are_true() {
    let pages = |last| format!("0x00000001 : 0x00001000 : R\n0x00000002 : 0x00001000 : {last}");
    let (file, failed) = ("ras/gpu_vram_bad_pages", Fault("could not be retired"));
    for (kernel, separate_driver, expected) in [
        ("6.10.0", None, failed),
        ("7.2.1-generic", None, failed),
        ("6.9.12", None, Fine),
        ("5.14.0-427.el9.x86_64", None, Fine),
        ("5.14.0-427.el9.x86_64", Some("6.12.12"), failed),
        ("6.11.0", Some("6.8.5"), Fine),
        ("", None, Fine),
    ] {
        let mut node = node_with(&[&[(file, &pages('F'))], &[(file, &pages('P'))]]);
        node.file("proc/sys/kernel/osrelease", kernel);
        separate_driver.inspect(|version| node.file("sys/module/amdgpu/version", version));
        assert_verdicts(&node, &[expected, Fine]);
    }
}

fn heat_is_a_fault_at_the_emergency_limit_and_a_warning_at_the_critical_one() {
    let report = assert_cases(&[
        (&[(JUNCTION, "1518782639")], Fine),
        (&[(JUNCTION, "")], Fine),
        (&[(JUNCTION, "-273000")], Fine),
        (&[(JUNCTION, "99000"), (MEMORY, "94000")], Fine),
        (&[(JUNCTION, "109000")], Warning("it has reached 100 C, so the GPU throttles")),
        (&[(JUNCTION, "110000")], Fault("it is over its temperature limit of 110 C")),
        (&[(MEMORY, "104000")], Warning("its memory has reached 95 C")),
        (&[(MEMORY, "105000")], Fault("its memory is over its temperature limit of 105 C")),
    ]);
    assert!((0..3).all(|gpu| report["gpus"][gpu]["temperature_c"].is_null()));
}

fn a_reset_in_progress_is_not_a_lost_gpu() {
    let mut node = node_with(&[&[], &[("power/runtime_status", "suspended")]]);
    (0..2).for_each(|gpu| node.drop_off_the_bus(&address(gpu)));
    // A sleeping GPU's configuration space reads as all ones too.
    assert_verdicts(&node, &[Fault("fallen off the bus"), Fine]);

    // No folder can refuse a read as the driver does, so the refusal is put into a capture.
    let folder = Folder::of(&node);
    let path = folder.join("capture").display().to_string();
    assert_eq!(folder.run(&["capture", &path]).status, 0);
    let mut capture: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let replay = |capture: &Value| {
        std::fs::write(&path, capture.to_string()).unwrap();
        verdicts(&gpufence(&["list", "--json", "--root", &path]).stdout).remove(0)
    };
    let sensor = format!("sys/bus/pci/devices/{}/{JUNCTION}", address(0));
    let (eperm, eio, ebusy) = (1, 5, 16);
    for (errno, expected) in [
        (eio, "fault: it has fallen off"),
        (eperm, "warning: its driver is resetting"),
        (ebusy, "warning: its driver is resetting"),
    ] {
        capture["content"]["tree"]["files"][&sensor] = json!({"error": "refused", "errno": errno});
        assert_contains(&replay(&capture), expected);
    }
    capture["content"]["earlier"] = json!([{
        "name": "gpu0", "vendor": "amd", "pci": address(0), "links": [], "withheld": false, "units": [],
        "warnings": ["its driver is resetting it"],
    }]);
    assert_contains(&replay(&capture), "fault: its reset has not finished");
}

fn a_ryzens_graphics_without_a_kfd_node_are_no_fault() {
    let mut node = node_with(&[&[]]);
    // These are Raphael, a model that only its neighbour gives away, and a discrete card.
    for (bus, device_id) in [("20", 0x164e), ("21", 0x1fff), ("22", 0x744c)] {
        node.add_pci(&format!("0000:{bus}:00.0"), 0x1002, device_id, 0x030000, 0);
        node.bind(&format!("0000:{bus}:00.0"), "amdgpu");
    }
    node.add_pci("0000:21:00.2", 0x1022, 0x1649, 0x108000, 0);
    node.add_pci("0000:22:00.2", 0x1002, 0x7446, 0x0c0330, 0);
    let report = assert_verdicts(&node, &[Fine, Fine, Fine, Fault("lists no compute (KFD) node")]);
    assert_eq!(report["counts"], json!({"mi355x": 1}));
}

fn a_narrowed_pcie_link_is_a_warning_and_a_narrow_slot_is_not() {
    let levels = "0: 2.5GT/s, x1 619Mhz *\n1: 16.0GT/s, x16 619Mhz";
    let mut node = node_with(&[&[], &[], &[], &[("pp_dpm_pcie", levels)], &[]]);
    let mut set_lanes = |address: &str, used: u32, possible: u32| {
        node.file(format!("{}/current_link_width", pci_folder(address)), used);
        node.file(format!("{}/max_link_width", pci_folder(address)), possible);
    };
    // Each of the first four has a slot, and behind that the card's own two bridges.
    let bridges = |gpu: usize| [0xa0, 0xb0, 0xc0].map(|bus| format!("0000:{:02x}:00.0", bus + gpu));
    for (gpu, (used, of_slot)) in [(16, 16), (4, 16), (8, 8), (1, 16)].into_iter().enumerate() {
        let [slot, upstream, downstream] = bridges(gpu);
        set_lanes(&slot, used, of_slot);
        set_lanes(&upstream, used, 16);
        set_lanes(&downstream, 16, 16);
        set_lanes(&address(gpu), 16, 16);
    }
    // The last one's slot cannot be seen, as in a virtual machine.
    set_lanes(&address(4), 8, 16);
    (0..4).for_each(|gpu| node.put_behind(&address(gpu), &bridges(gpu).each_ref().map(String::as_str)));
    assert_verdicts(&node, &[Fine, Warning("at 0000:b1:00.0 uses 4 of 16 lanes"), Fine, Fine, Fine]);
}

fn a_site_chooses_a_rules_severity() {
    let folder = Folder::of(&node_with(&[
        &[("ras/aca_umc", "ue: 2\nce: 0\nde: 0")],
        &[(JUNCTION, "101000")],
        &[("ras/aca_umc", "ue: 0\nce: 0\nde: 3")],
    ]));
    let chosen =
        "[health.severity]\nmemory_errors = 'warning'\nThrottling = 'Fault'\ndeferred-errors = 'off'";
    let found = verdicts(&list_with(&folder, chosen).stdout);
    assert_eq!(
        Vec::from_iter(found.iter().map(|verdict| verdict.split(':').next().unwrap())),
        ["warning", "fault", "fine"]
    );
    for (mistake, message) in [
        ("heat = 'off'", "line 2: \"heat\" is not a health rule"),
        ("xid_13 = 'error'", "line 2: \"error\" is not a severity"),
    ] {
        assert_contains(&list_with(&folder, &format!("[health.severity]\n{mistake}")).stderr, message);
    }
}

fn a_damaged_gpu_stays_out_while_it_sleeps(site: &Site) {
    let node = node_with(&[
        &[("ras/aca_umc", "ue: 1\nce: 0\nde: 0"), ("power/runtime_status", "active")],
        &[(JUNCTION, "120000"), ("power/runtime_status", "active")],
    ]);
    let machine = site.machine(&node);
    let after = |script: &str| {
        verdicts(&machine.run(&format!("cd /sys/bus/pci/devices; {script}; gpufence list --json")).stdout)
    };
    // The record of damage would keep it out too, so it is deleted.
    let check = "gpufence check --health >&2 || true; rm -f /var/lib/gpufence/damaged.json";
    assert_contains(&after(check)[1], "fault: it is over its temperature limit");
    let unreadable =
        after(&format!("echo Query currently inaccessible >{}/ras/aca_umc; {check}", address(0)));
    assert_contains(&unreadable[0], "fault: it has had uncorrectable");
    let asleep = after(&format!("echo suspended | tee */power/runtime_status >&2; {check}; {check}"));
    assert_contains(&asleep[0], "fault: it has had uncorrectable");
    assert_eq!(asleep[1], "fine");
    assert_eq!(after("gpufence resume gpu0 >&2")[0], "fine");
}
