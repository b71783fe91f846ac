/*
 * Usage: kill-at STEP DAEMON any|child|parent|probe
 * Follows DAEMON and all that it starts, and sends SIGKILL just before the STEP-th step: to the process that
 * takes it (with `child`, DAEMON's own steps do not count), or to that process's parent.
 * It prints "ready", and later the step. With `probe` it kills nothing, but holds the STEP-th probe of a fence
 * still inside its cgroup, for as long as this program runs.
 *
 * A step is a system call that changes /run/gpufence or a cgroup, is bpf(), or tries a GPU file. Of a
 * series of like calls, only the first two count.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t field_of(pid_t thread, const char *format)
{
	char line[256];
	pid_t value = 0;

	sprintf(line, "/proc/%d/status", thread);
	FILE *status = fopen(line, "r");
	while (status && fgets(line, sizeof line, status) && !sscanf(line, format, &value))
		;
	if (status)
		fclose(status);
	return value;
}

/* A probe is a process whose end sends its parent no signal, which is field 38 of its stat file. */
static int is_probe(pid_t thread)
{
	char line[1024] = "";

	sprintf(line, "/proc/%d/stat", thread);
	FILE *stat = fopen(line, "r");
	char *field = stat && fgets(line, sizeof line, stat) ? strrchr(line, ')') : NULL;
	if (stat)
		fclose(stat);
	for (int number = 2; field && number < 38; number++)
		field = strchr(field + 1, ' ');
	return field && atoi(field) == 0;
}

static int describe(pid_t thread, const struct __ptrace_syscall_info *call, char *step)
{
	char name[64], path[1024] = "";
	int argument = 1;

	switch (call->entry.nr) {
	case SYS_bpf:
		return sprintf(step, "bpf %d", (int)call->entry.args[0]);
	case SYS_write: case SYS_flock: case SYS_fchmod:
		sprintf(name, "/proc/%d/fd/%d", thread, (int)call->entry.args[0]);
		if (readlink(name, path, sizeof path - 1) < 0)
			return 0;
		break;
#ifdef SYS_mkdir
	case SYS_mkdir: case SYS_rmdir: case SYS_unlink: case SYS_rename: case SYS_access:
		argument = 0;
#endif
	case SYS_mkdirat: case SYS_unlinkat: case SYS_renameat: case SYS_faccessat:
		sprintf(name, "/proc/%d/mem", thread);
		int memory = open(name, O_RDONLY);
		ssize_t length = pread(memory, path, sizeof path - 1, call->entry.args[argument]);
		close(memory);
		if (length < 0)
			return 0;
	}
	if (!strncmp(path, "/dev/dri/", 9))
		return sprintf(step, "try a GPU file");
	if (strncmp(path, "/run/gpufence", 13) && strncmp(path, "/sys/fs/cgroup", 14))
		return 0;
	return sprintf(step, "system call %d on %s", (int)call->entry.nr, path);
}

int main(int argc, char **argv)
{
	const long options = PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE;
	char step[1100], last[1100] = "";
	int left = atoi(argv[1]), repeats = 0, status;
	pid_t daemon = atoi(argv[2]), thread, last_probe = 0;
	glob_t threads;

	sprintf(step, "/proc/%d/task/*", daemon);
	if (argc != 4 || glob(step, 0, NULL, &threads))
		errx(2, "no such daemon");
	for (size_t i = 0; i < threads.gl_pathc; i++) {
		thread = atoi(strrchr(threads.gl_pathv[i], '/') + 1);
		if (!ptrace(PTRACE_SEIZE, thread, 0, options))
			ptrace(PTRACE_INTERRUPT, thread, 0, 0);
	}
	dprintf(1, "ready\n");
	while ((thread = waitpid(-1, &status, __WALL)) > 0) {
		struct __ptrace_syscall_info call;
		int is_call = WSTOPSIG(status) == (SIGTRAP | 0x80);

		if (!WIFSTOPPED(status))
			continue;
		if (is_call && ptrace(PTRACE_GET_SYSCALL_INFO, thread, sizeof call, &call) > 0 &&
		    call.op == PTRACE_SYSCALL_INFO_ENTRY && describe(thread, &call, step) &&
		    (argv[3][0] == 'a' || field_of(thread, "Tgid: %d") != daemon)) {
			if (!strcmp(argv[3], "probe")) {
				if (!strncmp(step, "try", 3) && thread != last_probe && is_probe(thread)) {
					last_probe = thread;
					if (--left == 0 && dprintf(1, "holding a probe\n") > 0)
						continue;
				}
				ptrace(PTRACE_SYSCALL, thread, 0, 0);
				continue;
			}
			repeats = strcmp(step, last) ? 0 : repeats + 1;
			strcpy(last, step);
			if (repeats < 2 && --left == 0) {
				kill(field_of(thread, argv[3][0] == 'p' ? "PPid: %d" : "Tgid: %d"), SIGKILL);
				return dprintf(1, "killed before: %s\n", step) < 0;
			}
		}
		ptrace(PTRACE_SYSCALL, thread, 0, is_call || status >> 16 ? 0 : WSTOPSIG(status));
	}
	return 1;
}
