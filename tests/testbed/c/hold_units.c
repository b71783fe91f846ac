/*
 * Usage: hold-units MINOR...
 * A job of the soak test, as root. Prints "held", and the id of each filter on its v2 cgroup. It fails
 * if other render nodes open than these, if another job has one of them, or if it inherits a descriptor.
 */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "bpf_calls.h"

int main(int argc, char **argv)
{
	char path[4200], line[4096], is_own[64] = { 0 };
	__u32 ids[64];

	for (int descriptor = 3; descriptor < 64; descriptor++)
		if (fcntl(descriptor, F_GETFD) >= 0)
			errx(1, "descriptor %d was inherited", descriptor);
	if (chdir("/run/held"))
		err(1, "/run/held");
	for (int i = 1; i < argc; i++) {
		is_own[atoi(argv[i]) - 128] = 1;
		if (mkdir(argv[i], 0700))
			err(1, "renderD%s is held twice", argv[i]);
	}
	for (int i = 0; i < 64; i++) {
		sprintf(path, "/dev/dri/renderD%d", 128 + i);
		if ((access(path, R_OK) == 0) != is_own[i])
			errx(1, "%s is wrong", path);
	}
	FILE *memberships = fopen("/proc/self/cgroup", "r");
	while (fgets(line, sizeof line, memberships))
		if (!strncmp(line, "0::", 3)) {
			sprintf(path, "/sys/fs/cgroup%s", strtok(line + 3, "\n"));
			for (int i = attached_filters(open(path, O_RDONLY), ids); i > 0; i--)
				printf("%u\n", ids[i - 1]);
		}
	usleep(2000);
	for (int i = 1; i < argc; i++)
		rmdir(argv[i]);
	return puts("held") < 0;
}
