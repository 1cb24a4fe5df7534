/* KVM does not tell which quirks a VM has turned off, so the linker shows us every ioctl. */
#include <stdarg.h>

#include "tests/kvm/rig.h"
#include "vmm-glue/kvm/vm.h"

#define QUIRK_SLOT_ZAP_ALL (1 << 7)

static uint64_t quirks_off;

int real_ioctl(int fd, unsigned long request, ...) __asm__("__real_ioctl");
int watch_ioctl(int fd, unsigned long request, ...) __asm__("__wrap_ioctl");

int watch_ioctl(int fd, unsigned long request, ...)
{
	const struct kvm_enable_cap *argument;
	va_list rest;
	int ret;

	va_start(rest, request);
	argument = va_arg(rest, void *);
	va_end(rest);
	ret = real_ioctl(fd, request, argument);
	if (ret == 0 && request == KVM_ENABLE_CAP && argument->cap == KVM_CAP_DISABLE_QUIRKS2)
		quirks_off |= argument->args[0];
	return ret;
}

static void slot_zap_all_is_off_unless_a_reset_needs_it(void **state)
{
	for (int fixed = 0; fixed < 2; fixed++) {
		const struct layerfs_vm_options options = {
			.flags = fixed ? LAYERFS_VM_FIXED_PAGE_TABLES : 0,
		};
		struct vmm vmm;
		int offered;

		quirks_off = 0;
		boot(&vmm, RAM_BYTES, 1, &options);
		offered = vm_capability(vmm.vm, KVM_CAP_DISABLE_QUIRKS2) & QUIRK_SLOT_ZAP_ALL;
		assert_int_equal(quirks_off, !fixed && vmm.vm->shadow_paging ? 0 : offered);
		vmm_stop(&vmm);
		if (!offered)
			skip_optional("this kernel cannot turn the quirk off");
	}
}

static int run_group(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(slot_zap_all_is_off_unless_a_reset_needs_it),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
	return rig_main(run_group);
}
