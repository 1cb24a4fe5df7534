/*
 * stock_vm FILE [blocked|ignored|reset|no-irqchip]
 *
 * A VM as stock VMMs make it: an in-kernel irqchip, HLT exits, interrupts on, and FILE mapped
 * privately. For each page number on standard input, its guest reads that page's first byte. That
 * is printed, or else why KVM_RUN failed. The word says how it treats SIGBUS, or what it lacks.
 */
#include <err.h>

#ifdef __x86_64__
#include <errno.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/macros.h"

/* Guest addresses. Nothing lies at DEVICE, so a store there leaves KVM_RUN. */
#define TABLES 0
#define CODE (3 * PAGE_BYTES)
#define LOW_BYTES (4 * PAGE_BYTES)
#define DEVICE (2 * MIB)
#define MEMORY (4 * MIB)

#define USER_PAGE 0x67 /* present, writable, accessed and dirty too */
#define LARGE_PAGE 0x80
#define INTERRUPTS_ON 0x202

#define must(call) check(call, #call)

static const char *mode;
static int vcpu;
static struct kvm_run *run;

static long check(long result, const char *call)
{
	if (result < 0)
		err(1, "%s", call);
	return result;
}

static void *add_slot(int vm, uint32_t slot, uint64_t address, size_t len, int fd)
{
	void *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
	const struct kvm_userspace_memory_region region = { slot, 0, address, len,
							    (uintptr_t)bytes };

	must(ioctl(vm, KVM_SET_USER_MEMORY_REGION, &region));
	return bytes;
}

static void load_guest(uint64_t *low)
{
	/* mov (%rsi), %al; mov %al, (%rdi); and again */
	static const uint8_t code[] = { 0x8a, 0x06, 0x88, 0x07, 0xeb, 0xfa };

	low[0] = PAGE_BYTES | USER_PAGE;
	low[512] = 2 * PAGE_BYTES | USER_PAGE;
	for (uint64_t i = 0; i < 512; i++)
		low[1024 + i] = i * 2 * MIB | USER_PAGE | LARGE_PAGE;
	memcpy((uint8_t *)low + CODE, code, sizeof(code));
}

static void enter_long_mode_in_ring_3(int kvm)
{
	static union {
		struct kvm_cpuid2 head;
		uint8_t room[16 * KIB];
	} cpuid = { .head.nent = 256 };
	struct kvm_sregs sregs;

	must(ioctl(kvm, KVM_GET_SUPPORTED_CPUID, &cpuid));
	must(ioctl(vcpu, KVM_SET_CPUID2, &cpuid));
	must(ioctl(vcpu, KVM_GET_SREGS, &sregs));
	sregs.cs = (struct kvm_segment){
		.limit = ~0U, .selector = 0x33, .type = 11, .present = 1, .dpl = 3, .s = 1, .g = 1
	};
	sregs.ss = sregs.cs;
	sregs.cs.l = sregs.ss.db = 1;
	sregs.ss.selector = 0x2b;
	sregs.ss.type = 3;
	sregs.cr0 = 0x80010033;
	sregs.cr3 = TABLES;
	sregs.cr4 = 0x20;
	sregs.efer = 0x500;
	must(ioctl(vcpu, KVM_SET_SREGS, &sregs));
}

static void *run_vcpu(void *unused)
{
	struct kvm_regs regs = { .rip = CODE, .rdi = DEVICE, .rflags = INTERRUPTS_ON };
	char line[32];
	sigset_t all;
	int ret;

	sigfillset(&all);
	if (strcmp(mode, "blocked") == 0)
		pthread_sigmask(SIG_BLOCK, &all, NULL);
	while (fgets(line, sizeof(line), stdin)) {
		regs.rsi = MEMORY + strtoull(line, NULL, 10) * PAGE_BYTES;
		must(ioctl(vcpu, KVM_SET_REGS, &regs));
		do
			ret = ioctl(vcpu, KVM_RUN, 0);
		while (ret < 0 && errno == EINTR);
		if (ret < 0)
			puts(strerror(errno));
		else if (run->exit_reason == KVM_EXIT_MMIO)
			printf("%d\n", run->mmio.data[0]);
		else
			printf("exit %u\n", run->exit_reason);
		fflush(stdout);
	}
	return NULL;
}

static void on_sigbus(int number)
{
	signal(number, SIG_DFL); /* as Rust's runtime does, which counts on a second fault */
}

int main(int argc, char **argv)
{
	int kvm = must(open("/dev/kvm", O_RDWR)), vm = must(ioctl(kvm, KVM_CREATE_VM, 0));
	int file = must(open(argv[1], O_RDONLY));
	pthread_t thread;

	mode = argc > 2 ? argv[2] : "";
	signal(SIGBUS, strcmp(mode, "ignored") == 0 ? SIG_IGN
		       : strcmp(mode, "reset") == 0 ? on_sigbus
						    : SIG_DFL);
	load_guest(add_slot(vm, 0, 0, LOW_BYTES, -1));
	add_slot(vm, 1, MEMORY, must(lseek(file, 0, SEEK_END)), file);
	if (strcmp(mode, "no-irqchip") != 0)
		must(ioctl(vm, KVM_CREATE_IRQCHIP, 0));
	vcpu = must(ioctl(vm, KVM_CREATE_VCPU, 0));
	run = mmap(NULL, must(ioctl(kvm, KVM_GET_VCPU_MMAP_SIZE, 0)), PROT_READ | PROT_WRITE,
		   MAP_SHARED, vcpu, 0);
	enter_long_mode_in_ring_3(kvm);
	return pthread_create(&thread, NULL, run_vcpu, NULL) || pthread_join(thread, NULL);
}
#else
int main(void)
{
	errx(1, "the guest is for x86-64");
}
#endif
