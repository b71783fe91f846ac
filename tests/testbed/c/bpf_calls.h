/* The bpf() calls that the test tools need. They share no code with gpufence. */
#include <linux/bpf.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BPF(command, ...) syscall(SYS_bpf, command, &(union bpf_attr){ __VA_ARGS__ }, sizeof(union bpf_attr))

/* The ids of the device filters on this very cgroup. Gives their number. */
static inline int attached_filters(int cgroup, __u32 ids[64])
{
	union bpf_attr request = { 0 };

	request.query.target_fd = cgroup;
	request.query.attach_type = BPF_CGROUP_DEVICE;
	request.query.prog_ids = (unsigned long)ids;
	request.query.prog_cnt = 64;
	return syscall(SYS_bpf, BPF_PROG_QUERY, &request, sizeof request) ? -1 : (int)request.query.prog_cnt;
}
