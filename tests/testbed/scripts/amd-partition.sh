#!/bin/bash
# Usage: amd-partition.sh ADDRESS MODE PARTITIONS
# Inside a sandbox, stands in for `amd-smi set --compute-partition` on one synthetic GPU of eight dies. As amdgpu does
# (amdkfd/kfd_topology.c), it removes that GPU's KFD nodes and appends new ones, so the other GPUs' numbers shift.
set -euo pipefail
address=$1 mode=$2 partitions=$3
bus=$((16#$(cut -d: -f2 <<<"$address")))
cd /sys/devices/virtual/kfd/kfd/topology

# Prints the property $2 of the node in the folder $1.
property() {
	awk -v name="$2" '$1 == name { print $2 }' "$1/properties"
}

# The new nodes change places with the old ones as in plug.sh, so that the other GPUs' nodes are never missing.
rm -rf .spare
mkdir -p .spare/nodes
next=0 own=()
for number in $(find nodes -mindepth 1 -maxdepth 1 -printf '%f\n' | sort -n); do
	if (($(property "nodes/$number" simd_count) > 0 && $(property "nodes/$number" location_id) >> 8 == bus)); then
		own+=("nodes/$number")
	else
		cp -r "nodes/$number" .spare/nodes/$((next++))
	fi
done

first=${own[0]}
minor=$(property "$first" drm_render_minor)
bytes=$(($(property "$first/mem_banks/0" size_in_bytes) * ${#own[@]} / partitions))
for ((partition = 0; partition < partitions; partition++)); do
	node=.spare/nodes/$((next++))
	cp -r "$first" $node
	echo $((2000 + minor + partition)) >$node/gpu_id
	sed -i -e "s/^simd_count .*/simd_count $((1024 / partitions))/" -e "s/^array_count .*/array_count $((32 / partitions))/" \
		-e "s/^num_xcc .*/num_xcc $((8 / partitions))/" -e "s/^location_id .*/location_id $((bus << 8 | partition))/" \
		-e "s/^drm_render_minor .*/drm_render_minor $((minor + partition))/" $node/properties
	sed -i "s/^size_in_bytes .*/size_in_bytes $bytes/" $node/mem_banks/0/properties
done
move-up .spare/nodes
echo "$mode" >"/sys/bus/pci/devices/$address/current_compute_partition"
