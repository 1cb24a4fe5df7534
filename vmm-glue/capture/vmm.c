#include "vmm-glue/capture/vmm.h"

#include "support/options.h"

static int take_regions(struct layerfs_vmm *vmm, const struct layerfs_vmm_options *options,
			struct layerfs_error *err)
{
	if (options->pid <= 0)
		return error_set(err, -ESRCH, "there is no process %d", options->pid);
	vmm->pid = options->pid;
	for (size_t i = 0; i < options->region_count; i++) {
		const struct layerfs_vmm_region *given = &options->regions[i];
		const uint64_t bits = given->address | given->offset | given->length;

		if (bits % PAGE_BYTES != 0 || bits > INT64_MAX || given->length == 0)
			return error_set(err, -EINVAL, "a region is one or more whole pages of %zu",
					 PAGE_BYTES);
		if (array_push(&vmm->given,
			       (struct region){ given->address, given->offset / PAGE_BYTES,
						given->length / PAGE_BYTES }) < 0)
			return error_no_memory(err);
	}
	return 0;
}

static int connect_driver(struct layerfs_vmm *vmm, const struct layerfs_vmm_options *options,
			  struct layerfs_error *err)
{
	int ret;

	if (!options->socket || options->pid || options->region_count)
		return error_set(err, -EINVAL, "%s takes a socket, and no process or regions",
				 vmm->driver->name);
	vmm->own = calloc(1, vmm->driver->own_size);
	ret = vmm->own ? vmm->driver->connect(vmm, options->socket, err) : error_no_memory(err);
	vmm->pid = vmm->monitor.pid;
	if (ret == 0 && vmm->pid == 0)
		return error_set(err, -ESRCH,
				 "%s: %s is outside of this PID namespace; reach it from the host, "
				 "or from its own container",
				 options->socket, vmm->driver->name);
	return ret;
}

int layerfs_vmm_open(const struct layerfs_vmm_options *options, struct layerfs_vmm **out,
		     struct layerfs_error *err)
{
	static const struct vmm_driver *const drivers[] = {
		[LAYERFS_VMM_QEMU] = &qemu_driver,
		[LAYERFS_VMM_FIRECRACKER] = &firecracker_driver,
	};
	struct layerfs_vmm *vmm;
	int ret = OPTIONS_CHECK(options, 0, err);

	if (ret < 0)
		return ret;
	if ((size_t)options->kind >= ARRAY_SIZE(drivers))
		return error_set(err, -EINVAL, "VMMs of kind %d need a newer layerfs",
				 options->kind);
	vmm = malloc(sizeof(*vmm));
	if (!vmm)
		return error_no_memory(err);
	*vmm = (struct layerfs_vmm){ .driver = drivers[options->kind], .monitor.fd = -1 };
	ret = vmm->driver ? connect_driver(vmm, options, err) : take_regions(vmm, options, err);
	if (ret < 0)
		layerfs_vmm_close(vmm);
	else
		*out = vmm;
	return ret;
}

void layerfs_vmm_close(struct layerfs_vmm *vmm)
{
	if (!vmm)
		return;
	guest_ram_free(&vmm->origin);
	monitor_close(&vmm->monitor);
	free(vmm->given.items);
	free(vmm->own);
	free(vmm);
}

int vmm_find_ram(struct layerfs_vmm *vmm, const char *store, struct guest_ram *ram,
		 struct layerfs_error *err)
{
	int ret = vmm->driver ? vmm->driver->list_ram(vmm, &ram->given, err) : 0;

	ram->pid = vmm->pid;
	ram->is_reported = vmm->driver;
	for (size_t i = 0; i < vmm->given.count; i++)
		if (array_push(&ram->given, vmm->given.items[i]) < 0)
			return error_no_memory(err);
	return ret ?: guest_ram_find(ram, store, err);
}

int layerfs_vmm_origin(struct layerfs_vmm *vmm, const char *likely_store,
		       struct layerfs_vmm_origin *origin, struct layerfs_error *err)
{
	struct guest_ram *ram = &vmm->origin;
	int ret;

	guest_ram_free(ram);
	*ram = (struct guest_ram){ 0 };
	ret = vmm_find_ram(vmm, likely_store, ram, err);
	if (ret == 0)
		*origin = (struct layerfs_vmm_origin){
			.file = ram->ranges.count ? ram->ranges.items[0].path : NULL,
			.store = ram->mount ? ram->mount->store : NULL,
			.mount = ram->mount ? ram->mount->path : NULL,
			.pid = vmm->pid,
		};
	return ret;
}
