/*
 * A stand-in for librocm_smi64.so, with what Slurm's own detector calls. Like ROCm SMI, it lists the
 * GPUs that the caller's cgroup allows when it starts. They are renderD128 and the next three.
 * It notes each change of clocks in /tmp/clocks.
 */
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID = 1, NOT_STARTED = 8, NOT_FOUND = 10 };

static unsigned minors[4], gpu_count, users;

int rsmi_init(uint64_t flags)
{
	char path[32];

	if (users++)
		return OK;
	gpu_count = 0;
	for (unsigned minor = 128; minor < 132; minor++) {
		snprintf(path, sizeof path, "/dev/dri/renderD%u", minor);
		if (!access(path, R_OK))
			minors[gpu_count++] = minor;
	}
	return OK;
}

int rsmi_shut_down(void)
{
	if (!users)
		return NOT_STARTED;
	users--;
	return OK;
}

static void note_clocks(const char *change, unsigned gpu)
{
	FILE *notes = fopen("/tmp/clocks", "a");

	fprintf(notes, "%s renderD%u\n", change, minors[gpu]);
	fclose(notes);
}

#define ANSWER(function, statement, ...) int function(__VA_ARGS__) { statement; return OK; }
#define ABOUT_GPU(function, statement, ...) \
	ANSWER(function, if (gpu >= gpu_count) return INVALID; statement, unsigned gpu, __VA_ARGS__)

struct version {
	unsigned major, minor, patch;
	const char *build;
};

ANSWER(rsmi_num_monitor_devices, *count = gpu_count, unsigned *count)
ANSWER(rsmi_status_string, *text = "an error of the stand-in", int status, const char **text)
ANSWER(rsmi_version_get, *version = ((struct version){ 7, 0, 0, "stand-in" }), struct version *version)
ANSWER(rsmi_version_str_get, snprintf(text, size, "stand-in"), int part, char *text, unsigned size)
ANSWER(rsmi_compute_process_info_by_pid_get, return NOT_FOUND, unsigned pid, void *process)
ABOUT_GPU(rsmi_dev_name_get, snprintf(text, size, "AMD Instinct MI210"), char *text, size_t size)
ABOUT_GPU(rsmi_dev_brand_get, snprintf(text, size, "AMD Instinct MI210"), char *text, unsigned size)
ABOUT_GPU(rsmi_dev_drm_render_minor_get, *minor = minors[gpu], unsigned *minor)
ABOUT_GPU(rsmi_dev_pci_id_get, *address = gpu << 8, uint64_t *address)
ABOUT_GPU(rsmi_dev_unique_id_get, *id = minors[gpu], uint64_t *id)
ABOUT_GPU(rsmi_topo_get_numa_node_number, *node = 0, unsigned *node)
/* One level, in a structure that differs between versions: all small numbers are 1. */
ABOUT_GPU(rsmi_dev_gpu_clk_freq_get, memcpy(levels, (unsigned[]){ 1, 1, 1, 1, 1, 1 }, 24), int clock, void *levels)
ABOUT_GPU(rsmi_dev_gpu_clk_freq_set, if (!clock) note_clocks("set", gpu), int clock, uint64_t levels)
ABOUT_GPU(rsmi_dev_perf_level_set, note_clocks("reset", gpu), int level)
