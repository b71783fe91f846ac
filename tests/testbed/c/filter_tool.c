/*
 * Somebody else's device filters.
 *
 *   filter-tool attach CGROUP none|override|multi   one that denies /dev/full; prints its id
 *   filter-tool list CGROUP                         prints the id of its last filter
 *   filter-tool detach CGROUP ID
 *   filter-tool per-file CGROUP COUNT               one rule for each of COUNT files; prints the milliseconds
 *   filter-tool loaded                              prints those ids of its input that the kernel still has
 *   filter-tool refuse COMMAND...                   runs it where bpf() gives EPERM
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

#include "bpf_calls.h"

#define LOAD(target, offset) { BPF_LDX | BPF_MEM | BPF_W, target, 1, offset, 0 }
#define SKIP_UNLESS(target, value, count) { BPF_JMP | BPF_JNE | BPF_K, target, 0, count, value }
#define RETURN(verdict) { BPF_ALU64 | BPF_MOV | BPF_K, 0, 0, 0, verdict }, { BPF_JMP | BPF_EXIT, 0, 0, 0, 0 }
#define APPEND(...) do { \
		struct bpf_insn more[] = { __VA_ARGS__ }; \
		memcpy(program + length, more, sizeof more); \
		length += sizeof more / sizeof *more; \
	} while (0)

static void deny(int cgroup, int major, int first_minor, int count, int flags)
{
	static struct bpf_insn program[1 << 14];
	unsigned length = 0;

	APPEND(LOAD(2, 0), { BPF_ALU | BPF_AND | BPF_K, 2, 0, 0, 0xffff }, LOAD(4, 4), LOAD(5, 8));
	for (int minor = first_minor; minor < first_minor + count; minor++)
		APPEND(SKIP_UNLESS(2, BPF_DEVCG_DEV_CHAR, 4), SKIP_UNLESS(4, major, 3), SKIP_UNLESS(5, minor, 2), RETURN(0));
	APPEND(RETURN(1));
	int loaded = BPF(BPF_PROG_LOAD, .prog_type = BPF_PROG_TYPE_CGROUP_DEVICE, .insn_cnt = length,
			 .insns = (unsigned long)program, .license = (unsigned long)"MIT");
	if (loaded < 0 || BPF(BPF_PROG_ATTACH, .target_fd = cgroup, .attach_bpf_fd = loaded, .attach_type = BPF_CGROUP_DEVICE,
			      .attach_flags = flags))
		err(1, "cannot attach");
}

static double milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static void refuse(char **command)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_bpf, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	if (!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 4, rules }))
		execvp(command[0], command);
	err(1, "cannot run %s", command[0]);
}

int main(int argc, char **argv)
{
	__u32 id, ids[64];

	if (argc > 2 && !strcmp(argv[1], "refuse"))
		refuse(argv + 2);
	if (argc == 2) {
		while (scanf("%u", &id) == 1)
			if (!close(BPF(BPF_PROG_GET_FD_BY_ID, .prog_id = id)))
				printf("%u\n", id);
		return 0;
	}
	double start = milliseconds();
	int cgroup = argc >= 3 ? open(argv[2], O_RDONLY) : -1;
	if (cgroup < 0)
		errx(2, "no cgroup was named");
	if (!strcmp(argv[1], "attach"))
		deny(cgroup, 1, 7, 1, argv[3][0] == 'm' ? BPF_F_ALLOW_MULTI : argv[3][0] == 'o' ? BPF_F_ALLOW_OVERRIDE : 0);
	if (!strcmp(argv[1], "attach") || !strcmp(argv[1], "list")) {
		int count = attached_filters(cgroup, ids);
		return count < 1 || printf("%u\n", ids[count - 1]) < 0;
	}
	if (!strcmp(argv[1], "detach"))
		return BPF(BPF_PROG_DETACH, .target_fd = cgroup, .attach_type = BPF_CGROUP_DEVICE,
			   .attach_bpf_fd = BPF(BPF_PROG_GET_FD_BY_ID, .prog_id = atoi(argv[3]))) != 0;
	deny(cgroup, 226, 0, atoi(argv[3]), BPF_F_ALLOW_MULTI);
	return printf("%f\n", milliseconds() - start) < 0;
}
