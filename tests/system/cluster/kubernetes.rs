//! On a real API server and scheduler, with Node objects and no kubelet.

use fastrand::Rng;
use serde_json::{Value, json};
use testbed::machine::{Machine, as_user};
use testbed::nodes;

use super::{assert_agreement, counts, last_fix, why, why_json};
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![
    gpus_behind_a_taint_are_counted_and_the_toleration_is_given,
    builds_that_cannot_be_placed_learn_what_holds_the_cpus,
    fits_now_agrees_with_the_scheduler,
];

pub const GPU: &str = "nvidia.com/gpu";

fn start(site: &Site, objects: Vec<Value>) -> Machine {
    let machine = site.machine(&nodes::without_gpus());
    machine.ok("kubernetes.sh server");
    create(&machine, objects);
    machine
}

fn create(machine: &Machine, objects: Vec<Value>) {
    machine.write(
        "/tmp/objects.json",
        json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
    );
    machine.ok("kubectl create --validate=false -f /tmp/objects.json >/dev/null");
}

pub fn node(name: &str, labels: Value, taints: Value, mut stock: Value) -> Value {
    stock.as_object_mut().unwrap().entry("pods").or_insert("110".into());
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels},
        "spec": {"taints": taints}, "status": {"capacity": stock, "allocatable": stock}})
}

pub fn container(name: &str, resources: Value) -> Value {
    json!({"name": name, "image": "none", "resources": resources})
}

pub fn pod(name: &str, resources: Value, mut spec: Value) -> Value {
    spec.as_object_mut().unwrap().entry("containers").or_insert(json!([container("main", resources)]));
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

/// Explains a pod that the scheduler has turned down, pastes the fix, and waits until the pod is bound.
#[track_caller]
fn explain_and_fix(machine: &Machine, name: &str) -> String {
    machine.wait_until(&format!("kubectl get pod {name} -o json | grep -q Unschedulable"));
    let explanation = why(machine, name);
    machine.ok(last_fix(&explanation));
    let changed =
        if explanation.contains("in a copy of the pod") { format!("{name}-changed") } else { name.into() };
    machine.wait_until(&format!("[[ -n $(kubectl get pod {changed} -o jsonpath={{.spec.nodeName}}) ]]"));
    explanation
}

fn gpus_behind_a_taint_are_counted_and_the_toleration_is_given(site: &Site) {
    let taint = json!([{"key": "notebooksonly", "value": "yes", "effect": "NoSchedule"}]);
    let t4 = json!({"nvidia.com/gpu.product": "Tesla-T4"});
    let machine = start(
        site,
        vec![
            node("gpu-1", t4, taint, json!({"cpu": "8", "memory": "32Gi", GPU: "1"})),
            node("worker-1", json!({}), json!([]), json!({"cpu": "8", "memory": "32Gi"})),
            pod("notebook", json!({"limits": {GPU: "1"}}), json!({})),
        ],
    );
    machine.ok("kubernetes.sh scheduler");
    let table = machine.ok(&as_user("gpufence avail"));
    assert_eq!(counts(&table, "nvidia.com/gpu (Tesla-T4)"), "1 1 0 0 0 1");
    assert_contains(&table, "1 GPU barred on gpu-1: tainted with notebooksonly=yes:NoSchedule\n");
    assert_contains(
        &table,
        r#"toleration: {"effect":"NoSchedule","key":"notebooksonly","operator":"Equal","value":"yes"}"#,
    );
    let headline = "Pod default/notebook can never run as asked: it does not tolerate the taint notebooksonly of gpu-1.\n";
    assert_contains(&explain_and_fix(&machine, "notebook"), headline);
    assert_eq!(
        why(&machine, "default/notebook"),
        "Pod default/notebook does not wait: it is bound to gpu-1, where the kubelet has yet to start it.\n"
    );

    create(
        &machine,
        vec![
            node(
                "gpu-2",
                json!({"nvidia.com/gpu.product": "NVIDIA-L40S"}),
                json!([]),
                json!({"cpu": "8", "memory": "32Gi", GPU: "5"}),
            ),
            pod("misspelt", json!({"limits": {"nvidia.com/gpus": "1"}}), json!({})),
            pod(
                "mislabelled",
                json!({"limits": {GPU: "1"}}),
                json!({"nodeSelector": {"nvidia.com/gpu.product": "L40S"}}),
            ),
        ],
    );
    assert_contains(
        &explain_and_fix(&machine, "misspelt"),
        "no node has nvidia.com/gpus; the most similar name is nvidia.com/gpu.",
    );
    assert_contains(&explain_and_fix(&machine, "mislabelled"), "the most similar name is NVIDIA-L40S.");
    // A corrected name is a guess, so the pods that had the mistakes are still there.
    machine.ok("kubectl delete pod misspelt mislabelled; kubectl cordon gpu-2");
    create(
        &machine,
        vec![
            pod("late", json!({"limits": {GPU: "1"}}), json!({})),
            pod("large", json!({"limits": {GPU: "8"}}), json!({})),
        ],
    );
    assert_contains(&explain_and_fix(&machine, "late"), "must wait: gpu-2 is cordoned.");
    assert_contains(
        &explain_and_fix(&machine, "large"),
        "it asks for 8 nvidia.com/gpu on one node, and no node has more than 5",
    );

    let claim = json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]});
    create(&machine, vec![pod("stored", json!({}), claim)]);
    machine.wait_until("kubectl get pod stored -o json | grep -q Unschedulable");
    assert_contains(
        &why(&machine, "stored"),
        "it depends on volumes, which gpufence does not model. Kubernetes says: 0/3 nodes",
    );
    dynamic_allocation_is_counted(&machine);
    a_user_with_one_namespace_is_told_what_is_hidden(&machine);
}

/// The real scheduler gives one of three devices to a pod's claim.
fn dynamic_allocation_is_counted(machine: &Machine) {
    let object = |kind: &str, name: &str, spec: Value| json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let devices = [0, 1, 2].map(
        |number| json!({"name": format!("gpu-{number}"), "attributes": {"productName": {"string": "H100"}}}),
    );
    let pool = json!({"name": "worker-1", "generation": 1, "resourceSliceCount": 1});
    let mut objects = vec![
        object("DeviceClass", "gpu", json!({})),
        object(
            "ResourceSlice",
            "gpus",
            json!({"driver": "gpu.nvidia.com", "nodeName": "worker-1", "pool": pool, "devices": devices}),
        ),
    ];
    for (name, count) in [("one", 1), ("four", 4)] {
        let request = json!({"name": "gpu", "exactly": {"deviceClassName": "gpu", "count": count}});
        objects.push(object("ResourceClaim", name, json!({"devices": {"requests": [request]}})));
        objects.push(pod(
            name,
            json!({}),
            json!({"resourceClaims": [{"name": "gpu", "resourceClaimName": name}]}),
        ));
    }
    create(machine, objects);
    machine.wait_until("[[ -n $(kubectl get pod one -o jsonpath={.spec.nodeName}) ]]");
    assert_eq!(counts(&machine.ok(&as_user("gpufence avail")), "gpu.nvidia.com (H100)"), "3 2 2 1 0 0");
    assert_eq!(why_json(machine, "pod/four")["verdict"], "unknown");
}

/// The user ann may first list only the pods of her namespace, and then the nodes too.
fn a_user_with_one_namespace_is_told_what_is_hidden(machine: &Machine) {
    machine.ok(r#"kubectl create namespace lab
        kubectl create role see -n lab --verb=get,list --resource=pods
        kubectl create rolebinding see -n lab --role=see --user=ann
        sed 's/test-token/ann-token/; s/"user": "test"}/"user": "test", "namespace": "lab"}/' $KUBECONFIG >/tmp/ann"#);
    let mut waiting = pod("mine", json!({"limits": {GPU: "2"}}), json!({}));
    waiting["metadata"]["namespace"] = "lab".into();
    create(machine, vec![waiting]);
    machine.wait_until("kubectl get pod mine -n lab -o json | grep -q Unschedulable");
    let as_ann = |command: &str| machine.run(&as_user(&format!("KUBECONFIG=/tmp/ann gpufence {command}")));
    assert_contains(&as_ann("why mine").stdout, "may or may not fit: you may not list the nodes");
    assert_contains(&as_ann("why lab/mine").stdout, "Insufficient nvidia.com/gpu");
    assert_contains(&as_ann("why default/late").stderr, "pods is forbidden");
    assert_contains(&as_ann("avail").stderr, "you may not list the cluster's nodes");

    machine.ok("kubectl create clusterrole see --verb=list --resource=nodes
        kubectl create clusterrolebinding see --clusterrole=see --user=ann");
    machine.wait_until("KUBECONFIG=/tmp/ann kubectl get nodes");
    assert_contains(&as_ann("why mine").stdout, "it depends on the pods of other namespaces");
    assert_contains(&as_ann("avail").stdout, "You may not list the pods of all namespaces.");
}

fn builds_that_cannot_be_placed_learn_what_holds_the_cpus(site: &Site) {
    let mut objects = Vec::new();
    for (role, count, memory) in [("master", 3, "16G"), ("infra", 2, "32G"), ("worker", 3, "16G")] {
        let taints = json!([{"key": format!("node-role.kubernetes.io/{role}"), "effect": "NoSchedule"}]);
        let taints = if role == "worker" { json!([]) } else { taints };
        let stock = json!({"cpu": "3500m", "memory": memory});
        objects.extend(
            (1..=count)
                .map(|number| node(&format!("{role}-{number}"), json!({}), taints.clone(), stock.clone())),
        );
    }
    let holders = [
        ("prometheus-0", 1, "1500m"),
        ("prometheus-1", 2, "1500m"),
        ("dns-1", 1, "600m"),
        ("dns-2", 2, "600m"),
        ("registry", 3, "2500m"),
    ];
    objects.extend(holders.map(|(name, worker, cpu)| {
        pod(name, json!({"requests": {"cpu": cpu}}), json!({"nodeName": format!("worker-{worker}")}))
    }));
    let build = json!({"requests": {"cpu": "2", "memory": "6Gi"}, "limits": {"cpu": "4", "memory": "8Gi"}});
    objects.push(pod(
        "cuda-build",
        build.clone(),
        json!({"restartPolicy": "Never", "initContainers": [container("clone", build)]}),
    ));
    let machine = start(site, objects);
    machine.ok("kubernetes.sh scheduler");

    let explanation = explain_and_fix(&machine, "cuda-build");
    for part in [
        "Pod default/cuda-build must wait: no node has room; the nearest, worker-1, lacks 0.6 CPUs.\n",
        "  worker-1 and worker-2: each lacks 0.6 CPUs\n",
        "held by default/prometheus-0 (1.5 CPUs) and default/dns-1 (0.6 CPUs)\n",
        "  worker-3: lacks 1 CPU\n",
        "master-1, master-2 and master-3: each is tainted with node-role.kubernetes.io/master:NoSchedule\n",
        "Waiting will not help: the pods that hold what it needs do not end by themselves.\n",
        "The largest request that fits now: 1.4 CPUs and 6 GiB of memory.\n",
    ] {
        assert_contains(&explanation, part);
    }
    assert!(!explanation.contains("toleration"), "{explanation}");
}

fn pick(random: &mut Rng, options: &[&str]) -> Value {
    (*random.choice(options).unwrap()).into()
}

fn random_resources(random: &mut Rng) -> Value {
    let mut resources = json!({"requests": {}, "limits": {}});
    let kinds = [
        ("cpu", &["0", "250m", "0.5", "1", "1500m", "2"][..]),
        ("memory", &["512Mi", "1Gi", "1G", "2e9", "3Gi"]),
    ];
    for (name, options) in kinds {
        if random.u8(..4) > 0 {
            resources[if random.u8(..4) > 0 { "requests" } else { "limits" }][name] = pick(random, options);
        }
    }
    if random.u8(..3) == 0 {
        resources["limits"][GPU] = pick(random, &["1", "1", "2"]);
    }
    resources
}

fn random_pod(random: &mut Rng, name: &str, mut spec: Value) -> Value {
    let containers = |random: &mut Rng, stem: &str, count| -> Vec<_> {
        (0..count).map(|number| container(&format!("{stem}{number}"), random_resources(random))).collect()
    };
    let [count, init_count] = [random.u8(1..=2), random.u8(..5).saturating_sub(2)];
    let mut inits = containers(random, "init", init_count);
    inits.iter_mut().filter(|_| random.bool()).for_each(|init| init["restartPolicy"] = "Always".into());
    (spec["containers"], spec["initContainers"]) = (containers(random, "main", count).into(), inits.into());
    match random.u8(..10) {
        0 => spec["runtimeClassName"] = "heavy".into(),
        1 => {
            (spec["containers"], spec["initContainers"]) = (json!([container("main", json!({}))]), json!([]));
            spec["resources"] = json!({"requests": {"cpu": pick(random, &["1", "3"])}});
        }
        _ => {}
    }
    pod(name, Value::Null, spec)
}

/// Its nodes have a label of their own, which its pod selects.
fn random_cluster(random: &mut Rng, case: usize) -> Vec<Value> {
    let effects = ["NoSchedule", "NoExecute", "PreferNoSchedule"];
    let mut objects = Vec::new();
    for number in 0..random.u8(1..=3) {
        let name = format!("c{case}-n{number}");
        let taints = (0..random.u8(..5).saturating_sub(2)).map(|index| {
            json!({"key": format!("k{index}"), "value": pick(random, &["", "v"]), "effect": pick(random, &effects)})
        });
        let taints: Vec<_> = taints.collect();
        let mut labels = json!({"case": case.to_string(), "rank": random.u8(..9).to_string()});
        if random.bool() {
            labels["zone"] = pick(random, &["a", "b"]);
        }
        let stock = json!({"cpu": pick(random, &["2", "3500m", "6"]), "memory": pick(random, &["4Gi", "8G", "12Gi"]),
            GPU: pick(random, &["0", "2", "4"]), "pods": pick(random, &["2", "110", "110"])});
        objects.push(node(&name, labels, taints.into(), stock));
        objects.last_mut().unwrap()["spec"]["unschedulable"] = (random.u8(..8) == 0).into();
        for index in 0..random.u8(..3) {
            let mut holder = random_pod(random, &format!("{name}-p{index}"), json!({"nodeName": name}));
            holder["metadata"]["labels"] = json!({"ended": (random.u8(..5) == 0).to_string()});
            objects.push(holder);
        }
    }
    let tolerations = (0..random.u8(..3)).map(|_| match random.u8(..8) {
        0 => json!({"operator": "Exists"}),
        1 => json!({"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}),
        2..5 => json!({"key": pick(random, &["k0", "k1"]), "operator": "Exists", "effect": pick(random, &["", "NoSchedule"])}),
        _ => json!({"key": "k0", "value": pick(random, &["", "v"]), "effect": pick(random, &["", "NoExecute"])}),
    });
    let mut spec =
        json!({"nodeSelector": {"case": case.to_string()}, "tolerations": tolerations.collect::<Vec<_>>()});
    let terms = (0..random.u8(..5).saturating_sub(2)).map(|_| match random.u8(..4) {
        0 => json!({"matchExpressions": [{"key": "zone", "operator": pick(random, &["In", "NotIn"]), "values": ["a"]}]}),
        1 => json!({"matchExpressions": [{"key": "zone", "operator": pick(random, &["Exists", "DoesNotExist"])}]}),
        2 => json!({"matchExpressions": [{"key": "rank", "operator": pick(random, &["Gt", "Lt"]), "values": ["4"]}]}),
        _ => json!({"matchFields": [{"key": "metadata.name", "operator": pick(random, &["In", "NotIn"]), "values": [format!("c{case}-n0")]}]}),
    });
    if let terms @ [_, ..] = &terms.collect::<Vec<_>>()[..] {
        spec["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    }
    let mut waiting = random_pod(random, &format!("c{case}"), spec);
    waiting["metadata"]["labels"] = json!({"waits": "true"});
    objects.push(waiting);
    objects
}

fn fits_now_agrees_with_the_scheduler(site: &Site) {
    const CASES: usize = 300;
    let mut random = Rng::with_seed(7);
    let clusters: Vec<_> = (0..CASES).map(|case| random_cluster(&mut random, case)).collect();
    let overhead = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "heavy"},
        "handler": "heavy", "overhead": {"podFixed": {"cpu": "750m", "memory": "1Gi"}}});
    let machine = start(site, vec![overhead]);
    create(&machine, clusters.concat());
    machine.ok(r#"kubectl patch $(kubectl get pods -l ended=true -o name) --subresource=status -p '{"status": {"phase": "Succeeded"}}'
        kubectl get nodes,pods -A -o json >/tmp/before.json
        kubernetes.sh scheduler"#);
    let states = r#"kubectl get pods -l waits=true -o jsonpath='{range .items[*]}{.metadata.name} {.status.conditions[0].status}{"\n"}{end}'"#;
    machine.wait_until(&format!("sleep 1; (($({states} | grep -cE 'True|False') == {CASES}))"));
    let states = machine.ok(states);
    let cases = clusters.iter().enumerate().map(|(case, objects)| {
        let report = why_json(&machine, &format!("c{case} --from /tmp/before.json"));
        (json!(objects).to_string(), report, states.lines().any(|line| line == format!("c{case} True")))
    });
    assert_agreement(&cases.collect::<Vec<_>>(), CASES);
}
