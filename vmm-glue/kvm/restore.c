#include "vmm-glue/kvm/restore.h"

#include <string.h>
#include <sys/random.h>

#include "support/io.h"
#include "vmm-glue/kvm/arch.h"
#include "vmm-glue/kvm/regions.h"
#include "vmm-glue/kvm/vcpu.h"
#include "vmm-glue/memory/changes.h"
#include "vmm-glue/memory/reset.h"

static bool keeps_state(const struct layerfs_vm *vm)
{
	return !(vm->flags & LAYERFS_VM_OWN_STATE);
}

static int in_state_of(const struct layerfs_id *id, int ret, struct layerfs_error *err)
{
	if (ret == -ENOENT)
		return error_set(err, ret,
				 "snapshot %s has no file " LAYERFS_VM_STATE_FILE
				 "; it was not captured from a VM by layerfs_vm_capture()",
				 id_hex(id).text);
	if (ret < 0)
		return error_context(err, ret, "snapshot %s: " LAYERFS_VM_STATE_FILE,
				     id_hex(id).text);
	return 0;
}

static int read_state_file(int fd, struct vm_state **state, struct layerfs_error *err)
{
	CLEANUP(freep) void *bytes = NULL;
	off_t size = lseek(fd, 0, SEEK_END);
	int ret;

	if (size < 0)
		return error_errno(err, "cannot tell its size");
	if ((uint64_t)size > STATE_MAX_BYTES)
		return error_set(err, -EBADMSG, "%lld bytes; the limit is %zu", (long long)size,
				 STATE_MAX_BYTES);
	bytes = malloc((size_t)size + 1);
	if (!bytes)
		return error_no_memory(err);
	ret = pread_exact(fd, bytes, (size_t)size, 0);
	if (ret < 0)
		return error_cause(err, ret == -EIO ? -EBADMSG : ret, "cannot read it");
	return state_parse(bytes, (size_t)size, state, err);
}

static void keep_state(struct layerfs_vm *vm, struct vm_state *state, const struct layerfs_id *id,
		       bool accepted)
{
	state_free(vm->state);
	vm->state = state;
	vm->state_id = *id;
	vm->state_accepted = accepted;
}

/* Keyed by ID, since a commit on the memory makes another snapshot current without telling us. */
int restore_read_state(struct layerfs_vm *vm, struct layerfs_error *err)
{
	CLEANUP(closep) int fd = -1;
	struct vm_state *state = NULL;
	struct layerfs_id id;
	int ret = layerfs_memory_snapshot(vm->memory, &id, err);

	if (ret < 0 || (vm->state && id_equal(&id, &vm->state_id)))
		return ret;
	ret = layerfs_memory_open_file(vm->memory, LAYERFS_VM_STATE_FILE, &fd, err);
	if (ret == 0)
		ret = read_state_file(fd, &state, err);
	if (ret == 0)
		keep_state(vm, state, &id, false);
	return in_state_of(&id, ret, err);
}

static int accept_state(const struct layerfs_vm *vm, const struct vm_state *state,
			struct layerfs_error *err)
{
	int ret = regions_accept(vm, state, err);

	if (ret < 0)
		return ret;
	if (state_vcpu_count(state) != vm->vcpus.count)
		return error_set(err, -EINVAL, "the guest has %u vCPUs, and this VM %zu",
				 state_vcpu_count(state), vm->vcpus.count);
	return arch_accept(vm, state, err);
}

/* Before the state is read: a commit that ended after that would pair it with other memory. */
static int check_at_rest(struct layerfs_vm *vm, struct layerfs_error *err)
{
	int ret = vcpus_check_paused(vm, err);

	return ret < 0 ? ret : memory_check_idle(vm->memory, err);
}

static int accept_current(struct layerfs_vm *vm, struct layerfs_error *err)
{
	int ret = check_at_rest(vm, err);

	if (ret < 0 || !keeps_state(vm))
		return ret;
	ret = restore_read_state(vm, err);
	if (ret < 0 || vm->state_accepted)
		return ret;
	ret = accept_state(vm, vm->state, err);
	vm->state_accepted = ret == 0;
	return in_state_of(&vm->state_id, ret, err);
}

int restore_new_generation(struct layerfs_vm *vm, bool publish, struct layerfs_error *err)
{
	if (TEMP_FAILURE_RETRY(getrandom(vm->generation, sizeof(vm->generation), 0)) < 0)
		return error_errno(err, "cannot draw a generation ID");
	if (!publish || !vm->generation_address)
		return 0;
	return layerfs_vm_write(vm, vm->generation_address, vm->generation, sizeof(vm->generation),
				err);
}

void layerfs_vm_generation(const struct layerfs_vm *vm, uint8_t id[LAYERFS_GENERATION_BYTES])
{
	memcpy(id, vm->generation, sizeof(vm->generation));
}

/* A halt ends only where state is loaded, so for a VMM that keeps it, load what is there. */
static int end_halts(const struct layerfs_vm *vm, struct layerfs_error *err)
{
	CLEANUP(array_freep) state_writer writer = { 0 };
	CLEANUP(state_freep) struct vm_state *state = NULL;
	bool needed = false;
	int ret;

	for (size_t i = 0; i < vm->vcpus.count; i++)
		needed |= vcpu_may_be_halted(vm->vcpus.items[i]);
	if (!needed)
		return 0;
	if (state_start(&writer, (uint32_t)vm->vcpus.count) < 0)
		return error_no_memory(err);
	ret = regions_save(vm, &writer, err);
	if (ret == 0)
		ret = arch_save(vm, &writer, err);
	if (ret == 0)
		ret = state_parse(writer.items, writer.count, &state, err);
	return ret < 0 ? ret : arch_load(vm, state, err);
}

/* Until this is through, the vCPUs do not belong with the memory. */
static int load_state(struct layerfs_vm *vm, bool memory_changed, struct layerfs_error *err)
{
	struct layerfs_error cause;
	int ret = vcpus_drop_exits(vm, &cause);

	if (ret == 0 && memory_changed)
		ret = arch_forget_translations(vm, &cause);
	if (ret == 0)
		ret = keeps_state(vm) ? arch_load(vm, vm->state, &cause) : end_halts(vm, &cause);
	if (ret == 0)
		ret = restore_new_generation(vm, true, &cause);
	return ret < 0 ? vm_fail(vm, &cause, err) : 0;
}

int layerfs_vm_load(struct layerfs_vm *vm, struct layerfs_error *error)
{
	int ret = accept_current(vm, error);

	return ret < 0 ? ret : load_state(vm, false, error);
}

/* Takes @file, which is NULL for the current snapshot. */
static int replace_memory(struct layerfs_vm *vm, struct snapshot_file *file,
			  struct layerfs_error *err)
{
	struct layerfs_error cause;
	/* First, since an instruction may write to memory as it finishes. */
	int ret = vcpus_drop_exits(vm, &cause);

	if (ret < 0)
		snapshot_file_free(file);
	else if (file)
		ret = memory_restore_file(vm->memory, file, &cause);
	else
		ret = layerfs_memory_reset(vm->memory, &cause);
	if (ret < 0)
		return vm_fail(vm, &cause, err);
	vm->failed = false;
	return 0;
}

int layerfs_vm_reset(struct layerfs_vm *vm, struct layerfs_error *error)
{
	int ret = accept_current(vm, error);

	if (ret == 0)
		ret = replace_memory(vm, NULL, error);
	return ret < 0 ? ret : load_state(vm, true, error);
}

static int accept_other(struct layerfs_vm *vm, const struct snapshot_file *file,
			struct vm_state **state, struct layerfs_error *err)
{
	CLEANUP(closep) int fd = -1;
	int ret;

	if (file->length != layerfs_memory_size(vm->memory))
		return error_set(err, -EINVAL, "%s has %llu bytes, and this VM's memory %zu",
				 file->path, (unsigned long long)file->length,
				 layerfs_memory_size(vm->memory));
	if (!keeps_state(vm))
		return 0;
	fd = snapshot_file_open_beside(file, LAYERFS_VM_STATE_FILE, err);
	ret = fd < 0 ? fd : read_state_file(fd, state, err);
	if (ret == 0) {
		/* Accepting one state may undo what accepting another has set. */
		vm->state_accepted = false;
		ret = accept_state(vm, *state, err);
	}
	return in_state_of(&file->id, ret, err);
}

int layerfs_vm_restore(struct layerfs_vm *vm, const char *path, struct layerfs_error *error)
{
	CLEANUP(snapshot_file_freep) struct snapshot_file *file = NULL;
	CLEANUP(state_freep) struct vm_state *state = NULL;
	int ret = check_at_rest(vm, error);
	struct layerfs_id id;

	if (ret == 0)
		ret = snapshot_file_open(path, &file, error);
	if (ret == 0)
		ret = accept_other(vm, file, &state, error);
	if (ret != 0)
		return ret;
	id = file->id;
	ret = replace_memory(vm, TAKE_PTR(file), error);
	if (ret < 0)
		return ret;
	keep_state(vm, TAKE_PTR(state), &id, true);
	return load_state(vm, true, error);
}
