/*
 * Usage: take-id PID
 * Waits up to a minute until nothing uses this process id, and leaves an idle process that has it.
 */
#include <err.h>
#include <errno.h>
#include <linux/sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char **words)
{
	if (count != 2)
		errx(2, "usage: take-id PID");
	pid_t id = atoi(words[1]);
	struct clone_args wanted = { .exit_signal = SIGCHLD, .set_tid = (uintptr_t)&id, .set_tid_size = 1 };
	long child;

	for (int tries = 600000; (child = syscall(SYS_clone3, &wanted, sizeof wanted)) < 0; usleep(100))
		if (errno != EEXIST || !tries--)
			err(1, "cannot take the id %d", id);
	if (child == 0) {
		/* It must keep no pipe or lock of the test's. */
		for (int descriptor = 0; descriptor < 256; descriptor++)
			close(descriptor);
		pause();
	}
	return 0;
}
