#include "vmm-glue/kvm/vm.h"

int vm_fail(struct layerfs_vm *vm, const struct layerfs_error *cause, struct layerfs_error *err)
{
	LOCK_SCOPE(&vm->lock);
	vm->failure = *cause;
	vm->failed = true;
	if (err)
		*err = *cause;
	return cause->code;
}

int vm_check_usable(struct layerfs_vm *vm, struct layerfs_error *err)
{
	if (!vm->failed)
		return 0;

	LOCK_SCOPE(&vm->lock);
	if (err)
		*err = vm->failure;
	return error_context(err, vm->failure.code, "the VM is stopped until it is reset");
}
