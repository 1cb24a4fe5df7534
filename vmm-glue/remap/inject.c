#include "vmm-glue/remap/inject.h"

#include "support/error.h"

#ifdef __x86_64__

#include <elf.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "support/cleanup.h"
#include "support/io.h"
#include "support/proc.h"
#include "support/text.h"
#include "vmm-glue/remap/guard.h"
#include "vmm-glue/remap/tracee.h"

/*
 * The code that the process runs for us. It lies over the end of the vDSO, where there are only
 * section headers and padding.
 *
 * stub_call makes one call, and goes on with the registers in stub_resume, as if nothing had
 * happened. It gets that far only without its tracer, and a helper then exits.
 *
 * stub_list makes %rbp calls, each a struct system_call, from %rsp on. It stops at an error other
 * than EINVAL. stub_next is that loop with a call in its registers already.
 */
__asm__(".pushsection .rodata\n"
	"stub_call:	syscall\n"
	"		mov %rax, %rcx\n"
	"		jrcxz 1f\n"
	"		mov stub_resume(%rip), %rax\n"
	"		mov stub_resume+8(%rip), %rdi\n"
	"		mov stub_resume+16(%rip), %rsi\n"
	"		mov stub_resume+24(%rip), %rdx\n"
	"		mov stub_resume+32(%rip), %r10\n"
	"		mov stub_resume+40(%rip), %rcx\n"
	"		mov stub_resume+48(%rip), %r11\n"
	"		jmp *stub_resume+56(%rip)\n"
	"1:		mov $60, %eax\n"
	"		syscall\n"
	"stub_list:	pop %rax; pop %rdi; pop %rsi; pop %rdx; pop %r10; pop %r8; pop %r9\n"
	"stub_next:	syscall\n"
	"		cmp $-22, %rax\n"
	"		je 2f\n"
	"		cmp $-4095, %rax\n"
	"		jae 3f\n"
	"2:		dec %rbp\n"
	"		jnz stub_list\n"
	"3:		int3\n"
	"stub_resume:\n"
	".popsection");

extern const uint8_t stub_call[], stub_list[], stub_next[], stub_resume[];

#define MOST_NUMA_NODES 1024
#define STUB_BYTES 192
#define STUB_OFFSET(label) ((uintptr_t)(label) - (uintptr_t)stub_call)

/* What the helper's calls point to. The calls themselves follow it. */
struct scratch {
	struct msghdr message;
	int sockets[2];
	uint64_t nodes[MOST_NUMA_NODES / 64];
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(INJECT_MAX_FDS * sizeof(int))];
};

struct injection {
	const struct frozen *process;
	struct tracee thread; /* of the process */
	struct tracee helper;
	int memory;
	uint64_t stub, scratch; /* addresses */
	bool keeps_policy;
	int *opened; /* gets the descriptor that the calls have opened; may be NULL */
};

static int find_stub_address(struct injection *injection)
{
	const pid_t pid = injection->process->pid;
	CLEANUP(freep) char *vector = NULL;
	Elf64_Ehdr header;
	size_t len;
	int ret = proc_read(pid, "auxv", &vector, &len);

	for (size_t at = 0; ret == 0 && at + sizeof(Elf64_auxv_t) <= len;
	     at += sizeof(Elf64_auxv_t)) {
		Elf64_auxv_t entry;

		memcpy(&entry, vector + at, sizeof(entry));
		if (entry.a_type != AT_SYSINFO_EHDR)
			continue;
		ret = pread_exact(injection->memory, &header, sizeof(header), entry.a_un.a_val);
		if (ret < 0 || memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
		    header.e_machine != EM_X86_64)
			break;
		injection->stub = entry.a_un.a_val - STUB_BYTES +
				  pages_in(header.e_shoff + STUB_BYTES) * PAGE_BYTES;
		return 0;
	}
	return ret ?: -ENOTSUP;
}

static int write_stub(const struct injection *injection)
{
	const struct user_regs_struct regs = registers_on_resuming(injection->thread.regs);
	const uint64_t resume[] = { regs.rax, regs.rdi, regs.rsi, regs.rdx,
				    regs.r10, regs.rcx, regs.r11, regs.rip };
	uint8_t stub[STUB_BYTES] = { 0 };

	memcpy(mempcpy(stub, stub_call, STUB_OFFSET(stub_resume)), resume, sizeof(resume));
	return pwrite_all(injection->memory, stub, sizeof(stub), injection->stub);
}

/* Returns the helper's result, or a negative errno. */
static long helper_run(struct injection *injection, struct user_regs_struct regs)
{
	int ret = tracee_run_to_trap(&injection->helper, &regs);

	return ret ?: (long)regs.rax;
}

static int map_scratch(struct injection *injection, size_t len)
{
	struct user_regs_struct regs = injection->thread.regs;
	long address;

	regs.rip = injection->stub + STUB_OFFSET(stub_next);
	regs.rbp = 1;
	regs.rax = SYS_mmap;
	regs.rdi = regs.r9 = 0;
	regs.rsi = len;
	regs.rdx = PROT_READ | PROT_WRITE;
	regs.r10 = MAP_PRIVATE | MAP_ANONYMOUS;
	regs.r8 = -1ULL;
	address = helper_run(injection, regs);
	injection->scratch = address < 0 ? 0 : (uint64_t)address;
	return address < 0 ? (int)address : 0;
}

/* The @count calls in the scratch memory, from number @first on. */
static int run_list(struct injection *injection, size_t first, size_t count)
{
	struct user_regs_struct regs = injection->thread.regs;
	long result;

	regs.rip = injection->stub + STUB_OFFSET(stub_list);
	regs.rsp = injection->scratch + sizeof(struct scratch) + first * sizeof(struct system_call);
	regs.rbp = count;
	result = helper_run(injection, regs);
	return result < 0 ? (int)result : 0;
}

/* Returns our own descriptor for the helper's @fd, or -1 and errno. */
static int take_fd(pid_t helper, int fd)
{
	CLEANUP(closep) int pidfd = (int)syscall(SYS_pidfd_open, helper, 0);

	return pidfd < 0 ? -1 : (int)syscall(SYS_pidfd_getfd, pidfd, fd, 0);
}

/* Into the helper's socket 0, for its socket 1 to receive. */
static int send_fds(pid_t helper, const fd_list *fds)
{
	CLEANUP(closep) int socket = take_fd(helper, 0);
	const size_t len = fds->count * sizeof(int);
	struct scratch local = { .message = { .msg_control = local.control,
					      .msg_controllen = CMSG_SPACE(len) } };
	struct cmsghdr *header = CMSG_FIRSTHDR(&local.message);

	*header = (struct cmsghdr){ CMSG_LEN(len), SOL_SOCKET, SCM_RIGHTS };
	if (len)
		memcpy(CMSG_DATA(header), fds->items, len);
	return socket < 0 || sendmsg(socket, &local.message, MSG_DONTWAIT) < 0 ? negative_errno()
									       : 0;
}

static bool inherits_policy(const struct injection *injection, const struct system_call *call)
{
	return injection->keeps_policy && call->number == SYS_mmap &&
	       call->arguments[3] & MAP_FIXED;
}

/* Returns the next free place in @list. The first of three calls writes the mode into the third. */
static size_t list_call(const struct injection *injection, struct system_call *list, size_t place,
			const struct system_call *call)
{
	const uint64_t address = call->arguments[0], len = call->arguments[1];
	const uint64_t nodes = injection->scratch + offsetof(struct scratch, nodes);
	const uint64_t mode = injection->scratch + sizeof(struct scratch) +
			      (place + 2) * sizeof(*list) +
			      offsetof(struct system_call, arguments[2]);

	if (inherits_policy(injection, call))
		list[place++] = (struct system_call){ SYS_get_mempolicy,
						      { mode, nodes, MOST_NUMA_NODES + 1, address,
							MPOL_F_ADDR } };
	list[place++] = *call;
	if (inherits_policy(injection, call))
		list[place++] =
			(struct system_call){ SYS_mbind,
					      { address, len, 0, nodes, MOST_NUMA_NODES + 1 } };
	return place;
}

static int run_calls(struct injection *injection, const call_list *calls, const fd_list *fds)
{
	enum {
		CLOSE,
		CONNECT,
		RECEIVE,
		CALLS
	};
	const size_t most = CALLS + calls->count * (injection->keeps_policy ? 3 : 1) + 1;
	const size_t len = sizeof(struct scratch) + most * sizeof(struct system_call);
	size_t unmap = CALLS;
	CLEANUP(freep) struct scratch *scratch = calloc(1, len);
	struct system_call *list = scratch ? (struct system_call *)(scratch + 1) : NULL;
	int ret = scratch ? map_scratch(injection, len) : -ENOMEM;
	const uint64_t at = injection->scratch;

	if (ret < 0)
		return ret; /* NOLINT(clang-analyzer-unix.Malloc) */
	scratch->message.msg_control = pointer_to(at + offsetof(struct scratch, control));
	scratch->message.msg_controllen = sizeof(scratch->control);
	list[CLOSE] = (struct system_call){ SYS_close_range, { 0, ~0U } };
	list[CONNECT] = (struct system_call){
		SYS_socketpair, { AF_UNIX, SOCK_DGRAM, 0, at + offsetof(struct scratch, sockets) }
	};
	list[RECEIVE] = (struct system_call){ SYS_recvmsg, { 1, at, MSG_DONTWAIT } };
	for (size_t i = 0; i < calls->count; i++)
		unmap = list_call(injection, list, unmap, &calls->items[i]);
	list[unmap] = (struct system_call){ SYS_munmap, { at, len } };

	ret = pwrite_all(injection->memory, scratch, len, at);
	if (ret == 0)
		ret = run_list(injection, CLOSE, 2);
	if (ret == 0)
		ret = send_fds(injection->helper.id, fds);
	if (ret == 0)
		ret = run_list(injection, RECEIVE, unmap + 1 - RECEIVE);
	if (ret < 0)
		run_list(injection, unmap, 1);
	return ret;
}

/*
 * Were the tracer to die, the threads could write to a page just before the dying helper's last
 * mmap() replaces it. So each has a SIGSTOP pending, and the signal that the helper sends at its
 * death is SIGCONT, which withdraws those.
 */
static int hold_threads(const struct frozen *process)
{
	for (size_t i = 0; i < process->threads.count; i++)
		if (tgkill(process->pid, process->threads.items[i], SIGSTOP) < 0 && errno != ESRCH)
			return negative_errno();
	return 0;
}

static int use_helper(struct injection *injection, const call_list *calls, const fd_list *fds)
{
	const struct frozen *process = injection->process;
	struct tracee *thread = &injection->thread;
	const bool holds = !threads_are_stopping(process);
	const struct system_call clone = { SYS_clone, { CLONE_VM | (holds ? SIGCONT : 0) } };
	const long child = tracee_call(thread, injection->stub, &clone);
	const struct system_call reap = { SYS_wait4, { (uint64_t)child, 0, __WALL } };
	int ret;

	if (child < 0)
		return (int)child;
	guard_hurry(thread->child, true);
	ret = tracee_adopt_child(thread, &injection->helper);
	if (ret == 0 && holds)
		ret = hold_threads(process);
	if (ret == 0)
		ret = run_calls(injection, calls, fds);
	if (ret == 0 && injection->opened &&
	    (*injection->opened = take_fd(thread->child, INJECT_FIRST_FD)) < 0)
		ret = negative_errno();
	kill(thread->child, SIGKILL);
	waitid(P_PID, (id_t)thread->child, &(siginfo_t){ 0 }, WEXITED | WNOWAIT | __WALL);
	if (holds)
		tracee_note_stops(thread);
	/* Only now does the process learn of that death. */
	waitid(P_PID, (id_t)thread->child, &(siginfo_t){ 0 }, WEXITED | __WALL);
	thread->swallows_cont = holds;
	tracee_call(thread, injection->stub, &reap);
	return ret;
}

static int inject(const struct frozen *process, const call_list *calls, const fd_list *fds,
		  bool keeps_policy, int *opened, struct layerfs_error *err)
{
	CLEANUP(closep) int memory = open(proc_path(process->pid, "mem").text, O_RDWR | O_CLOEXEC);
	struct injection injection = {
		.process = process, .memory = memory, .keeps_policy = keeps_policy, .opened = opened
	};
	uint8_t covered[STUB_BYTES];
	int ret = memory < 0 ? negative_errno() : find_stub_address(&injection);

	if (ret == -ENOTSUP)
		return error_set(err, ret, "process %d is no x86-64 program with a vDSO",
				 process->pid);
	if (ret == 0)
		ret = pread_exact(memory, covered, sizeof(covered), injection.stub);
	if (ret < 0)
		return error_cause(err, ret, "cannot reach the memory of process %d", process->pid);
	ret = tracee_choose(process, injection.stub, STUB_BYTES, &injection.thread, err);
	if (ret < 0)
		return ret;

	ret = write_stub(&injection);
	if (ret == 0)
		ret = use_helper(&injection, calls, fds);
	pwrite_all(memory, covered, sizeof(covered), injection.stub);
	tracee_resend_stops(&injection.thread);
	if (ret < 0)
		return error_cause(
			err, ret, "cannot change the mappings of process %d%s", process->pid,
			ret == -EAGAIN ? ", whose limit on tasks must allow three more" : "");
	return 0;
}

#else

static int inject(const struct frozen *process, const call_list *calls, const fd_list *fds,
		  bool keeps_policy, int *opened, struct layerfs_error *err)
{
	(void)process, (void)calls, (void)fds, (void)keeps_policy, (void)opened;
	return error_set(err, -ENOTSUP, "layerfs remaps another process on x86-64 only");
}

#endif

int inject_calls(const struct frozen *process, const call_list *calls, const fd_list *fds,
		 bool keeps_policy, struct layerfs_error *err)
{
	return inject(process, calls, fds, keeps_policy, NULL, err);
}

int inject_open(const struct frozen *process, const struct system_call *call,
		struct layerfs_error *err)
{
	struct system_call only = *call;
	int fd = -1;

	return inject(process, &(call_list){ &only, 1, 1 }, &(fd_list){ 0 }, false, &fd, err) ?: fd;
}
