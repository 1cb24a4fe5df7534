#include "vmm-glue/kvm/vcpu.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "vmm-glue/kvm/bad_page.h"
#include "vmm-glue/kvm/dirty.h"

/* More exits than the longest string instruction makes before KVM lets it be interrupted. */
#define MAX_EXITS_OF_INSTRUCTION 4096

DEFINE_CLEANUP(struct layerfs_vcpu *, vcpu_free)

void vcpu_free(struct layerfs_vcpu *vcpu)
{
	dirty_unmap_ring(vcpu);
	if (vcpu->run)
		munmap(vcpu->run, vcpu->vm->run_bytes);
	free(vcpu);
}

int layerfs_vm_add_vcpu(struct layerfs_vm *vm, int vcpu_fd, struct layerfs_vcpu **vcpu,
			struct layerfs_error *error)
{
	CLEANUP(vcpu_freep) struct layerfs_vcpu *added = NULL;
	void *run;
	int ret;

	if (vm->vcpus.count == STATE_MAX_VCPUS)
		return error_set(error, -E2BIG, "a VM has at most %d vCPUs", STATE_MAX_VCPUS);
	added = calloc(1, sizeof(*added));
	if (!added)
		return error_no_memory(error);
	*added = (struct layerfs_vcpu){ .vm = vm,
					.fd = vcpu_fd,
					.index = (uint32_t)vm->vcpus.count };

	run = mmap(NULL, vm->run_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, vcpu_fd, 0);
	if (run == MAP_FAILED)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return error_errno(error, "vCPU %u: cannot map descriptor %d", added->index,
				   vcpu_fd);
	added->run = run;
	/* It means nothing to KVM. It tells the mount to send no SIGBUS for a bad page. */
	if (fcntl(vcpu_fd, F_SETFL, O_NONBLOCK) < 0)
		return error_errno(error, "vCPU %u: cannot set O_NONBLOCK", added->index);
	ret = dirty_map_ring(added, error);
	if (ret < 0)
		return ret;
	if (array_push(&vm->vcpus, added) < 0)
		return error_no_memory(error);
	vm->state_accepted = false;
	*vcpu = TAKE_PTR(added);
	return 0;
}

struct kvm_run *layerfs_vcpu_kvm_run(const struct layerfs_vcpu *vcpu)
{
	return vcpu->run;
}

/* One KVM_RUN. Returns 0 with an exit, or -EAGAIN if there is nothing to do but call again. */
static int enter(struct layerfs_vcpu *vcpu, struct layerfs_error *err)
{
	int ret = ioctl(vcpu->fd, KVM_RUN, 0) < 0 ? negative_errno() : 0;
	bool ring_full = ret == 0 && vcpu->run->exit_reason == KVM_EXIT_DIRTY_RING_FULL;
	int logged = dirty_after_run(vcpu, ring_full, err);

	vcpu->exit_pending = ret == 0 && !ring_full;
	if (logged < 0)
		return logged;
	if (ret < 0)
		return error_cause(err, ret, "KVM_RUN");
	return ring_full ? -EAGAIN : 0;
}

static int run_to_exit(struct layerfs_vcpu *vcpu, struct layerfs_error *err)
{
	int ret;

	/* KVM itself says EAGAIN when a secondary vCPU's first INIT wakes it. */
	do
		ret = enter(vcpu, err);
	while (ret == -EAGAIN);
	if (ret == -EFAULT)
		return bad_page_explain_fault(vcpu, err);
	return ret < 0 ? ret : bad_page_check_exit(vcpu, err);
}

int layerfs_vcpu_run(struct layerfs_vcpu *vcpu, struct layerfs_error *error)
{
	int ret = vm_check_usable(vcpu->vm, error);

	if (ret < 0)
		return ret;
	if (TAKE_VALUE(vcpu->exit_unseen, false))
		return 0;
	vcpu->running = true;
	ret = run_to_exit(vcpu, error);
	vcpu->running = false;
	return ret < 0 ? error_context(error, ret, "vCPU %u", vcpu->index) : 0;
}

int vcpus_check_paused(const struct layerfs_vm *vm, struct layerfs_error *err)
{
	for (size_t i = 0; i < vm->vcpus.count; i++)
		if (vm->vcpus.items[i]->running)
			return error_set(err, -EBUSY, "vCPU %zu is running; pause it first", i);
	return 0;
}

/* Enters KVM but not the guest. Returns -EINTR once the instruction is done, 0 with a new exit. */
static int finish_exit(struct layerfs_vcpu *vcpu, struct layerfs_error *err)
{
	uint8_t asked = vcpu->run->immediate_exit;
	int ret;

	vcpu->run->immediate_exit = 1;
	ret = enter(vcpu, err);
	vcpu->run->immediate_exit = asked;
	return ret;
}

/* Leaves a further exit for the next layerfs_vcpu_run(). */
static int finish_handled_exit(struct layerfs_vcpu *vcpu, struct layerfs_error *err)
{
	struct layerfs_error cause;
	int ret = finish_exit(vcpu, &cause);

	if (ret == -EINTR)
		return 0;
	if (ret < 0)
		return error_set(err, ret, "%s", cause.message);
	ret = bad_page_check_exit(vcpu, err);
	vcpu->exit_unseen = ret == 0;
	return ret;
}

int vcpus_finish_exits(struct layerfs_vm *vm, struct layerfs_error *err)
{
	for (size_t i = 0; i < vm->vcpus.count; i++) {
		struct layerfs_vcpu *vcpu = vm->vcpus.items[i];
		int ret = 0;

		if (vcpu->exit_pending && !vcpu->exit_unseen)
			ret = finish_handled_exit(vcpu, err);
		if (ret < 0)
			return error_context(err, ret, "vCPU %zu", i);
		if (vcpu->exit_unseen)
			return error_set(err, -EAGAIN,
					 "vCPU %zu has a further exit for the VMM to handle", i);
	}
	return 0;
}

int vcpus_drop_exits(struct layerfs_vm *vm, struct layerfs_error *err)
{
	for (size_t i = 0; i < vm->vcpus.count; i++) {
		struct layerfs_vcpu *vcpu = vm->vcpus.items[i];

		vcpu->exit_unseen = false;
		for (int exits = 0; vcpu->exit_pending; exits++) {
			if (exits == MAX_EXITS_OF_INSTRUCTION)
				return error_set(err, -EIO,
						 "vCPU %zu does not finish its last exit", i);
			finish_exit(vcpu, NULL);
		}
	}
	return 0;
}
