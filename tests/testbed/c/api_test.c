/* Drives the C API through the installed header. It runs as root on the partitioned node. */
#define _GNU_SOURCE
#undef NDEBUG
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <gpufence.h>

static void expect(char *text, const char *part)
{
	if (!text || !strstr(text, part)) {
		fprintf(stderr, "no \"%s\" in:\n%s\n", part, text ? text : "null");
		_exit(1);
	}
	gpufence_free(text);
}

static const char *describe(void *calls, const char *vnode)
{
	++*(int *)calls;
	return strcmp(vnode, "n1") ? NULL : "resources_available.arch\tlinux\n";
}

static void write_file(const char *path, const char *text)
{
	FILE *file = fopen(path, "w");
	assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

#define EVENT(type) "pbs.get_local_nodename()=n1\npbs.event().type=" type "\n"
#define JOB "pbs.event().job.id=1.n1\npbs.event().job.run_version=1\n"
#define GIVEN "pbs.event().job.exec_vnode=(n1[gpu0p0]:ngpus=1+n1[gpu0p1]:ngpus=1)\n"

int main(void)
{
	int calls = 0;
	gpufence_pbs_event event = { "/run/event", "/run", NULL, getpid(), describe, &calls }, empty = { 0 };

	expect(gpufence_inventory_json(), "\"counts\":{\"mi355x_qpx\":32}");
	expect(gpufence_elim_record("x gres_t4 gres_mi355x_qpx"), "2 gres_mi355x_qpx 32 gres_t4 0\n");
	assert(!gpufence_elim_record("x"));
	gpufence_free(NULL);
	expect(gpufence_pbs_handle(NULL), "fail\ta required argument is null\n");
	expect(gpufence_pbs_handle(&empty), "fail\ta required argument is null\n");
	expect(gpufence_pbs_handle(&event), "fail\tcannot read /run/event");

	assert(mkdir("/run/mom_priv", 0700) == 0 && mkdir("/run/mom_priv/hooks", 0700) == 0);
	write_file("/run/mom_priv/hooks/resourcedef", "");
	write_file("/run/event", EVENT("exechost_periodic"));
	expect(gpufence_pbs_handle(&event), "resource\tn1[gpu7p3]\tarch\tstring\tlinux\n");
	assert(calls > 32);

	write_file("/run/event", JOB GIVEN GIVEN EVENT("execjob_launch"));
	expect(gpufence_pbs_handle(&event), "refuse\tthe event's job.exec_vnode is imitated");
	write_file("/run/event", JOB GIVEN EVENT("execjob_launch"));
	expect(gpufence_pbs_handle(&event), "setenv\tROCR_VISIBLE_DEVICES\t0\\,1\n");
	assert(open("/dev/dri/renderD129", O_RDWR) < 0 && errno != EPERM);
	assert(open("/dev/dri/renderD130", O_RDWR) < 0 && errno == EPERM);
	expect(gpufence_inventory_json(), "\"holder\":\"pbs:1.n1\"");
	return puts("passed") < 0;
}
